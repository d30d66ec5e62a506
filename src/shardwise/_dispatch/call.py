"""One call of an op as rules, lowerings and decompositions see it, with arguments by name and global shapes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from shardwise._comm.submeshes import equivalent_meshes
from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._layout.sizes import known
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import common_mesh, layout_on, redistributed
from shardwise._torch.dispatcher import (
    DisableAutocast,
    OpOverload,
    disable_current_modes,
    is_any_autocast_enabled,
    is_skipping_interception,
    tree_leaves,
)
from shardwise._torch.tracing import compilation_memo, detect_fake_mode, reproxied, symbolic_key, uncached_fake_mode


class ArgumentSlot(NamedTuple):
    """The place of one value among the arguments of a call."""

    key: int | str
    """The argument's position, or its name if it is passed by keyword."""
    item: int | None = None
    """The value's index within the argument, if that is a list."""

    def get(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = args[self.key] if isinstance(self.key, int) else kwargs[self.key]
        return value if self.item is None else value[self.item]

    def put(self, args: list[Any], kwargs: dict[str, Any], value: Any) -> None:
        """Put `value` in this place. `args` or `kwargs` is changed, but a list among them is copied first."""
        holder: Any = args if isinstance(self.key, int) else kwargs
        if self.item is not None:
            items = holder[self.key]
            value = [*items[: self.item], value, *items[self.item + 1 :]]
        holder[self.key] = value


class Operand(NamedTuple):
    """One tensor among the arguments of a call. The layout of a plain tensor is whole."""

    name: str
    slot: ArgumentSlot
    tensor: Tensor
    layout: Layout


class Geometry(NamedTuple):
    """The shape, strides, storage offset and dtype of a tensor, as one process would have it."""

    shape: Shape
    stride: Shape
    offset: int
    dtype: torch.dtype


class OpParameter(NamedTuple):
    """What an op's schema says about one of its parameters. `position` is None if it is keyword-only."""

    name: str
    position: int | None
    default: Any
    takes_tensors: bool
    written: bool


TensorArgument = tuple[OpParameter, ArgumentSlot, Tensor]
"""One tensor among a call's arguments. It is a bare tuple because every write makes some, and all users unpack it."""

RUNNING_STATISTICS = ("running_mean", "running_var")
"""Batch norm's kernels update these arguments, although their schemas do not say so."""

_FOREACH_PREFIXES = ("aten::_foreach_", "aten::_amp_foreach_", "aten::_fused_ada", "aten::_fused_sgd")
"""The ops whose names start so treat the items of their lists independently."""


@cache
def parameters_of(op: OpOverload) -> dict[str, OpParameter]:
    return {
        a.name: OpParameter(
            a.name,
            None if a.kwarg_only else i,
            a.default_value,
            "Tensor" in str(a.type),
            (a.alias_info is not None and a.alias_info.is_write) or a.name in RUNNING_STATISTICS,
        )
        for i, a in enumerate(op._schema.arguments)
    }


_TENSOR_PARAMETERS: dict[int, list[tuple[OpParameter, ArgumentSlot, ArgumentSlot]]] = {}
"""The parameters that take tensors, each with its slot by position and its slot by name.

The key is the op's id, which is quicker than its hash.
"""


def tensor_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[TensorArgument]:
    """Return all tensors among the arguments, also those inside lists, in the order of the op's schema."""
    if id(op) not in _TENSOR_PARAMETERS:
        wanted = [p for p in parameters_of(op).values() if p.takes_tensors]
        _TENSOR_PARAMETERS[id(op)] = [(p, ArgumentSlot(p.position or 0), ArgumentSlot(p.name)) for p in wanted]
    found = []
    for parameter, by_position, by_name in _TENSOR_PARAMETERS[id(op)]:
        position = parameter.position
        if position is not None and position < len(args):
            slot, value = by_position, args[position]
        else:
            slot, value = by_name, kwargs.get(parameter.name)
        if isinstance(value, Tensor):
            found.append((parameter, slot, value))
        elif isinstance(value, list | tuple):
            found += [(parameter, ArgumentSlot(slot.key, i), x) for i, x in enumerate(value) if isinstance(x, Tensor)]
    return found


class Arguments:
    """Looks up the arguments of a call by their names in the op's schema, as in `call["dim"]`, with their defaults."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        parameter = parameters_of(self.op)[name]
        if parameter.position is not None and parameter.position < len(self.args):
            return self.args[parameter.position]
        return self.kwargs.get(name, parameter.default)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the argument, or `default` if this overload has no such parameter."""
        return self[name] if name in parameters_of(self.op) else default

    def slot(self, name: str) -> ArgumentSlot:
        position = parameters_of(self.op)[name].position
        return ArgumentSlot(position if position is not None and position < len(self.args) else name)


class Call(Arguments):
    """One call of an op with at least one ShardTensor among its arguments.

    `call["dim"]` is an argument, and `call.operands` lists the tensors with their layouts. `call.x` and `call.layout`
    are those of the first. `call.outputs` has the shapes that one process would get, which are found on first use by
    running the op on tensors without data. A call holds its tensors, so a cached program must not refer to it.
    """

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        found = tensor_arguments(op, args, kwargs)
        lead: Any = found[0][2]
        if type(lead) is not ShardTensor:
            lead = next(tensor for _, _, tensor in found if type(tensor) is ShardTensor)
        self.mesh: MeshInfo = lead._spec.layout.mesh
        self.traced = lead._spec.traced
        self.spans_meshes = False
        """Whether operands on sub-meshes have been moved to the mesh that spans them all."""
        self.has_mixed_meshes = False
        """Whether the lists of a foreach op hold tensors of several meshes. The call then has no `operands`."""
        for _, _, x in found:
            if (
                not equivalent_meshes(x._spec.layout.mesh, self.mesh)
                if type(x) is ShardTensor
                else hasattr(x, "placements")
            ):
                self.has_mixed_meshes = op.name().startswith(_FOREACH_PREFIXES)
                found = [] if self.has_mixed_meshes else self._on_one_mesh(found)
                break
            if type(x) is ShardTensor and x._spec.layout.mesh.keeps_split:
                self.mesh = x._spec.layout.mesh
        self.operands = [Operand(p.name, slot, t, layout_on(self.mesh, t)) for p, slot, t in found]

    def _on_one_mesh(self, found: list[TensorArgument]) -> list[TensorArgument]:
        """Move operands on sub-meshes to the mesh that spans them. The target of a write stays where it is."""
        for _, _, x in found:
            if type(x) is not ShardTensor and hasattr(x, "placements"):
                raise refusal(
                    f"{self.op} got a {type(x).__name__} beside a ShardTensor. Convert one of them, with "
                    "ShardTensor.from_dtensor(d) or x.to_dtensor()."
                )
        self.mesh = reduce(common_mesh, [x._spec.layout.mesh for _, _, x in found if type(x) is ShardTensor])
        args, kwargs = list(self.args), dict(self.kwargs)
        for parameter, slot, x in found:
            if type(x) is ShardTensor and x._spec.layout.mesh is not self.mesh and not parameter.written:
                slot.put(args, kwargs, redistributed(x, layout_on(self.mesh, x), x._spec.keeps_partial))
        self.args, self.kwargs, self.spans_meshes = args, kwargs, True
        return tensor_arguments(self.op, args, kwargs)

    @property
    def name(self) -> str:
        """The op's name, without namespace or overload."""
        return self.op.overloadpacket.__name__

    @property
    def x(self) -> Tensor:
        """The first tensor among the arguments."""
        return self.operands[0].tensor

    @property
    def layout(self) -> Layout:
        """The layout of the first tensor among the arguments."""
        return self.operands[0].layout

    @property
    def keeps_split(self) -> bool:
        """Whether an operand comes from a split model, so that a large result must stay split."""
        return self.mesh.keeps_split

    @property
    def has_split_operand(self) -> bool:
        return any(operand.layout.splits for operand in self.operands)

    def map_operands(self, change: Callable[[Operand], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs` with each tensor replaced by `change` of its operand."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for operand in self.operands:
            operand.slot.put(args, kwargs, change(operand))
        return args, kwargs

    def check_not_empty(self) -> None:
        """Assert that no size which depends on data is 0, for ops that torch cannot trace without knowing so.

        The graph checks this as it runs, alike on all ranks.
        """
        for operand in self.operands:
            for size in operand.tensor.shape:
                if not known(size):
                    torch._check(size > 0)

    def fake_mode(self) -> Any:
        """Return the fake mode of the trace that this call belongs to, or None in eager code."""
        if not self.traced:
            return None
        return detect_fake_mode(o.tensor._local for o in self.operands if type(o.tensor) is ShardTensor)

    @cached_property
    def _shape_only_result(self) -> Any:
        """The op's result for meta or fake tensors, unseen by tracers. Bad arguments fail here, alike on all ranks."""
        mode, one_float = self.fake_mode(), is_any_autocast_enabled()

        def without_data(operand: Operand) -> Tensor:
            x = operand.tensor
            # Autocast skips these tensors, and would have made the dtypes agree.
            dtype = torch.float32 if one_float and x.is_floating_point() and not self.op.is_view else x.dtype
            # Fake tensors on the meta device get wrong shapes from some ops, such as `nll_loss`.
            return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=x.device if mode else "meta")

        def run() -> Any:
            with disable_current_modes(), mode or nullcontext(), DisableAutocast():
                args, kwargs = self.map_operands(without_data)
                unset = {"pin_memory": None, "generator": None} | ({} if mode else {"device": "meta"})
                return self.op(*args, **kwargs | {name: value for name, value in unset.items() if name in kwargs})

        if mode is None or any(operand.tensor.layout is not torch.strided for operand in self.operands):
            return run()
        # The guards of the first run hold for the whole compilation.
        memo = compilation_memo(mode)
        key = id(self.op), one_float, torch.get_default_dtype(), symbolic_key([self.args, *self.kwargs.items()])
        result = memo[key] if key in memo else run()
        if not has_free_unbacked_symbols([x for x in tree_leaves(result) if isinstance(x, Tensor | torch.SymInt)]):
            memo[key] = result
        return result

    @cached_property
    def outputs(self) -> list[Geometry | None]:
        """The geometry of each result, or of each item of a result that is a list. It is None for what is no tensor."""
        result = self._shape_only_result
        return [
            Geometry(tuple(map(reproxied, t.shape)), t.stride(), cast(int, t.storage_offset()), t.dtype)
            if isinstance(t, Tensor)
            else None
            for t in (result if isinstance(result, list | tuple) else [result])
        ]

    def validate(self) -> None:
        """Raise torch's own error for bad arguments, alike on all ranks. Reading `outputs` does so too."""
        _ = self.outputs

    @property
    def returns_one_tensor(self) -> bool:
        return isinstance(self._shape_only_result, Tensor)

    @cached_property
    def result_dtype(self) -> torch.dtype:
        """The dtype of the first result. Unlike that in `outputs`, it takes autocast into account."""
        if not is_any_autocast_enabled():
            return self.output.dtype
        mode = self.fake_mode() or uncached_fake_mode()
        with disable_current_modes(), mode:
            args, kwargs = self.map_operands(
                lambda o: torch.empty(o.tensor.shape, dtype=o.tensor.dtype, device=o.tensor.device)
            )
            result = self.op(*args, **kwargs)
        return result.dtype if isinstance(result, Tensor) else result[0].dtype

    @property
    def is_below_autograd(self) -> bool:
        """Whether autograd has already seen this call, so that the ops which are called now are not recorded."""
        return is_skipping_interception()

    @property
    def output(self) -> Geometry:
        """The geometry of the first result."""
        assert self.outputs[0] is not None
        return self.outputs[0]
