"""How a branch or a loop appears in a compiled graph: as one ordered call, which runs the bodies at run time.

Torch allows no ordered effect inside its own `cond` and `while_loop`, and without them a rank with an empty piece
would drop or reorder collectives. So the graph hands the pieces to one op in the chain of effects, which makes
ShardTensors of them again. Backward is a second such call. Like torch's own, it first runs the path again.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from shardwise._comm.async_tensor import waited
from shardwise._comm.groups import MESHES
from shardwise._compile.control_flow import ControlFlow, describe_value, needs_gradient
from shardwise._graph.library import define_op, define_ordered_op, record_ordered
from shardwise._layout import Layout, Shape, StaticLayout
from shardwise._layout.sizes import dense_strides
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.local import piece, whole
from shardwise._tensor.spec import Order, dense_spec, order_of
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import make_apply
from shardwise._torch.higher_order import MutationTracker, as_top_level_code
from shardwise._torch.tracing import new_unbacked_symint, reproxied, shapes_only, unset_fake_temporarily


class _StaticMeta(NamedTuple):
    """What a graph knows of a tensor apart from its sizes. A plain tensor has no layout."""

    ndim: int
    order: Order
    dtype: torch.dtype
    device: torch.device
    layout: StaticLayout | None


class _TensorMeta(NamedTuple):
    """All but the data of an operand or a result. Its sizes may be symbolic."""

    static: _StaticMeta
    shape: Shape
    layout: Layout | None

    @staticmethod
    def of(x: Tensor) -> "_TensorMeta":
        shape, stride, layout = tuple(x.shape), x.stride(), x._spec.layout if type(x) is ShardTensor else None
        return _TensorMeta(
            _StaticMeta(x.ndim, order_of(shape, stride), x.dtype, x.device, layout and layout.static), shape, layout
        )

    @staticmethod
    def unflatten(static: _StaticMeta, flat_args: Iterator[int], traced: bool) -> "_TensorMeta":
        """Rebuild the metadata from its static part, and from the next of `flat_args`, which are its `flat_sizes`."""
        shape, layout = tuple(islice(flat_args, static.ndim)), static.layout
        return _TensorMeta(static, shape, layout and layout.unflatten(MESHES[layout.mesh], flat_args, traced))

    @property
    def flat_sizes(self) -> list[int]:
        return [*self.shape, *(self.layout.flat_sizes if self.layout else ())]

    @property
    def gradient(self) -> "_TensorMeta":
        """The metadata of this tensor's gradient, which is never a partial value."""
        return self._replace(layout=self.layout and self.layout.reduced)

    def empty_piece(self) -> Tensor:
        shape = self.layout.local_shape(self.shape) if self.layout else self.shape
        return torch.empty(shape, dtype=self.static.dtype, device=self.static.device)

    def piece_of(self, x: Tensor) -> Tensor:
        """Return this rank's piece of `x` in this layout."""
        return waited(piece(x, self.layout) if self.layout else whole(x))

    def from_piece(self, local: Tensor, traced: bool) -> Tensor:
        """Return the tensor that has this piece, with its dims in their recorded order in memory."""
        order = self.static.order
        if self.layout:
            spec = dense_spec(self.shape, order, local.dtype, self.layout, traced)
            return wrap(spec.conform(local), spec)
        if order is None:
            return local.contiguous()
        return local.new_empty_strided(self.shape, dense_strides(self.shape, order)).copy_(local)


@dataclass
class _StaticCall:
    """All that is static about one call of a branch or a loop.

    The rest is the op's `flat_args`: the integer operands, and then the sizes of each tensor operand and each result.
    """

    flow: ControlFlow
    operands: list[_StaticMeta | None]
    """The metadata of each operand. None stands for an integer."""
    results: list[_StaticMeta]
    integer_results: int
    trained: list[bool]
    """For each tensor operand, whether it needs a gradient."""
    autocast: dict[str, torch.dtype]

    def read(self, flat_args: Sequence[int], traced: bool) -> tuple[list[int], list[_TensorMeta], list[_TensorMeta]]:
        """Divide `flat_args` into the integer operands, and the metadata of the tensor operands and of the results."""
        rest = iter(flat_args)
        integers = list(islice(rest, self.operands.count(None)))
        operands = [_TensorMeta.unflatten(static, rest, traced) for static in self.operands if static]
        return integers, operands, [_TensorMeta.unflatten(static, rest, traced) for static in self.results]

    def run(self, tensors: list[Tensor], integers: list[int], path: int | None = None) -> tuple[list[Any], int]:
        sources = iter(tensors), iter(integers)
        with _autocasting(self.autocast):
            return self.flow.run([next(sources[static is None]) for static in self.operands], path)

    @property
    def generators(self) -> list[torch.device]:
        """The devices whose random state backward needs, to repeat the draws of forward."""
        devices = [torch.device("cpu"), *(static.device for static in (*self.operands, *self.results) if static)]
        return list(dict.fromkeys(devices)) if any(self.trained) else []


_CALLS: list[_StaticCall] = []
"""The calls, which a graph names by position.

AOTAutograd caches no graph with these ops, so each process fills this.
"""


def record_flow(flow: ControlFlow, operands: Sequence[Any]) -> list[Any]:
    """Put a branch or a loop into the graph being traced, and return its traced results."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    integers = [x for x in operands if not isinstance(x, Tensor)]
    metas = [_TensorMeta.of(x) for x in tensors]
    flat_args = [*integers, *(n for meta in metas for n in meta.flat_sizes)]
    results = _fake_results(flow, operands)
    result_metas = [_TensorMeta.of(x) for x in results if isinstance(x, Tensor)]
    result_sizes = [n for meta in result_metas for n in meta.flat_sizes]
    if free_unbacked_symbols(result_sizes) - free_unbacked_symbols(flat_args):
        raise refusal(
            f"{flow.name} on {', '.join(map(describe_value, tensors))} gives a tensor whose sizes depend on the data. "
            "Return one of a fixed size, such as a mask, or use Python's own `if` or `while`."
        )
    statics, kinds = (meta.static for meta in metas), {"cpu", *(x.device.type for x in tensors)}
    call = _StaticCall(
        flow,
        [next(statics) if isinstance(x, Tensor) else None for x in operands],
        [meta.static for meta in result_metas],
        sum(isinstance(x, torch.SymInt) for x in results),
        [needs_gradient(x) for x in tensors],
        {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)},
    )
    _CALLS.append(call)
    *made, table = _apply_control_flow(len(_CALLS) - 1, [*flat_args, *result_sizes], *tensors)
    found = iter(made), iter([_integer_op(table, 1 + i) for i in range(call.integer_results)])
    return [None if x is None else next(found[not isinstance(x, Tensor)]) for x in results]


def _fake_results(flow: ControlFlow, operands: Sequence[Any]) -> list[Any]:
    """Return fake results from a run of the bodies that the graph does not see, and refuse a write to an operand."""
    metas = [_TensorMeta.of(x) if isinstance(x, Tensor) else None for x in operands]
    with shapes_only(x._local if type(x) is ShardTensor else x for x in operands):
        fakes = [
            meta.from_piece(meta.empty_piece(), True) if meta else n for meta, n in zip(metas, operands, strict=True)
        ]
        with MutationTracker() as watch:
            results = flow.infer_results(fakes)
    for x in fakes:
        if isinstance(x, Tensor) and (watch.wrote_to(x) or (type(x) is ShardTensor and watch.wrote_to(x._local))):
            raise refusal(
                f"A body of {flow.name} writes to {describe_value(x)} that comes from outside it, which is not "
                "supported beside ShardTensors. Return the new value instead, or use Python's own `if` or `while`."
            )
    return results


class _ControlFlow(Function):
    """The Function that records the forward and backward ops.

    Its last result is a table of the path that was taken and of the integer results.
    """

    @staticmethod
    def forward(ctx: Any, key: int, flat_args: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        call, flat_args = _CALLS[key], [reproxied(n) for n in flat_args]
        _, operands, results = call.read(flat_args, True)
        pieces = [meta.piece_of(x) for meta, x in zip(operands, tensors, strict=True)]
        made = record_ordered(_forward_op, pieces, key, flat_args)
        table, *states = made[len(results) :]
        ctx.key, ctx.flat_args = key, flat_args
        ctx.save_for_backward(*pieces, table, *states)
        ctx.set_materialize_grads(False)  # the zeros would have the global size
        return *(meta.from_piece(local, True) for meta, local in zip(results, made, strict=False)), table

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        call, flat_args = _CALLS[ctx.key], [reproxied(n) for n in ctx.flat_args]
        _, operands, results = call.read(flat_args, True)
        used = [i for i, grad in enumerate(grads[:-1]) if grad is not None]
        pieces = [results[i].gradient.piece_of(grads[i]) for i in used]
        made = iter(record_ordered(_backward_op, [*ctx.saved_tensors, *pieces], ctx.key, flat_args, used))
        pairs = zip(operands, call.trained, strict=True)
        return None, None, *(meta.gradient.from_piece(next(made), True) if trained else None for meta, trained in pairs)


_apply_control_flow = make_apply(_ControlFlow)


@never_compile
def _forward(pieces: list[Tensor], key: int, flat_args: list[int]) -> list[Tensor]:
    """Run the bodies, and return the results' pieces, the table, and the random states from before the run."""
    call = _CALLS[key]
    integers, operands, results = call.read(flat_args, False)
    with as_top_level_code(), torch.no_grad():
        states = [_random_state(device) for device in call.generators]
        found, path = call.run(_rebuilt(operands, pieces), integers)
        table = torch.tensor([path, *(n for n in found if isinstance(n, int))], device="cpu")
        return [*_new_pieces(results, [x for x in found if isinstance(x, Tensor)]), table, *states]


def _fake_forward(pieces: list[Tensor], key: int, flat_args: list[int]) -> list[Tensor]:
    call = _CALLS[key]
    with unset_fake_temporarily():
        state_sizes = [_random_state(device).numel() for device in call.generators]
    table = torch.empty(1 + call.integer_results, dtype=torch.int64, device="cpu")
    states = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in state_sizes]
    return [*(meta.empty_piece() for meta in call.read(flat_args, True)[2]), table, *states]


@never_compile
def _backward(tensors: list[Tensor], key: int, flat_args: list[int], used: list[int]) -> list[Tensor]:
    """Run the recorded path again, and return the pieces of the operands' gradients.

    `tensors` are the operands' pieces, the table, the random states, and the gradients of the `used` results.
    """
    call, rest = _CALLS[key], iter(tensors)
    integers, operands, results = call.read(flat_args, False)
    with as_top_level_code():
        inputs, path = _rebuilt(operands, list(islice(rest, len(operands)))), int(next(rest)[0])
        leaves = [x.requires_grad_() for x, trained in zip(inputs, call.trained, strict=True) if trained]
        with _with_random_states({device: next(rest) for device in call.generators}):
            found = [x for x in call.run(inputs, integers, path)[0] if isinstance(x, Tensor)]
        given = _rebuilt([results[i].gradient for i in used], list(rest))
        # A plain result takes its gradient as it comes, since a backward pass starts by making that plain.
        pairs = [(found[i], grad) for i, grad in zip(used, given, strict=True) if found[i].requires_grad]
        outputs, seeds = [x for x, _ in pairs], [grad for _, grad in pairs]
        grads = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if pairs else [None] * len(leaves)
        return _new_pieces(_gradient_metas(call, operands), grads)


def _fake_backward(tensors: list[Tensor], key: int, flat_args: list[int], used: list[int]) -> list[Tensor]:
    call = _CALLS[key]
    return [meta.empty_piece() for meta in _gradient_metas(call, call.read(flat_args, True)[1])]


def _gradient_metas(call: _StaticCall, operands: list[_TensorMeta]) -> list[_TensorMeta]:
    return [meta.gradient for meta, trained in zip(operands, call.trained, strict=True) if trained]


def _rebuilt(metas: list[_TensorMeta], pieces: list[Tensor]) -> list[Tensor]:
    return [meta.from_piece(waited(local).detach(), False) for meta, local in zip(metas, pieces, strict=True)]


def _new_pieces(metas: list[_TensorMeta], values: Sequence[Tensor | None]) -> list[Tensor]:
    """Return copies of the values' pieces, which the graph may overwrite. None stands for zeros."""
    return [
        meta.empty_piece().zero_() if x is None else meta.empty_piece().copy_(meta.piece_of(x))
        for meta, x in zip(metas, values, strict=True)
    ]


@contextmanager
def _autocasting(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def _with_random_states(states: dict[torch.device, Tensor]) -> Iterator[None]:
    def restore(states: dict[torch.device, Tensor]) -> None:
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state.clone())  # it must start at the start of its storage
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    before = {device: _random_state(device) for device in states}
    restore(states)
    try:
        yield
    finally:
        restore(before)


_ARGUMENTS = "Tensor[] tensors, int key, SymInt[] flat_args"
_forward_op = define_ordered_op(f"control_flow({_ARGUMENTS}) -> Tensor[]", _forward, _fake_forward)
_backward_op = define_ordered_op(
    f"control_flow_backward({_ARGUMENTS}, int[] used) -> Tensor[]", _backward, _fake_backward
)
_integer_op = define_op(
    "signed_integer(Tensor table, int index) -> SymInt", lambda t, i: int(t[i]), lambda *_: new_unbacked_symint()
)
