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
from shardwise._compile.bodies import Flow, described, needs_gradient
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


class _Form(NamedTuple):
    """A tensor without its data and its sizes. A plain one has no outline."""

    ndim: int
    order: Order
    dtype: torch.dtype
    device: torch.device
    outline: StaticLayout | None


class _Slot(NamedTuple):
    """A form with its sizes, symbolic or real."""

    form: _Form
    shape: Shape
    layout: Layout | None

    @staticmethod
    def of(x: Tensor) -> "_Slot":
        shape, stride, layout = tuple(x.shape), x.stride(), x._spec.layout if type(x) is ShardTensor else None
        return _Slot(_Form(x.ndim, order_of(shape, stride), x.dtype, x.device, layout and layout.static), shape, layout)

    @staticmethod
    def filled(form: _Form, numbers: Iterator[int], traced: bool) -> "_Slot":
        shape, outline = tuple(islice(numbers, form.ndim)), form.outline
        return _Slot(form, shape, outline and outline.unflatten(MESHES[outline.mesh], numbers, traced))

    @property
    def numbers(self) -> list[int]:
        return [*self.shape, *(self.layout.flat_sizes if self.layout else ())]

    @property
    def gradient(self) -> "_Slot":
        return self._replace(layout=self.layout and self.layout.reduced)

    def empty_piece(self) -> Tensor:
        shape = self.layout.local_shape(self.shape) if self.layout else self.shape
        return torch.empty(shape, dtype=self.form.dtype, device=self.form.device)

    def piece_of(self, x: Tensor) -> Tensor:
        return waited(piece(x, self.layout) if self.layout else whole(x))

    def around(self, local: Tensor, traced: bool) -> Tensor:
        """The tensor that has this piece, with its dims in their order in memory."""
        order = self.form.order
        if self.layout:
            spec = dense_spec(self.shape, order, local.dtype, self.layout, traced)
            return wrap(spec.conform(local), spec)
        if order is None:
            return local.contiguous()
        return local.new_empty_strided(self.shape, dense_strides(self.shape, order)).copy_(local)


@dataclass
class _Plan:
    """All that is static about a call. Its numbers are the integer operands, and then the sizes of each slot."""

    flow: Flow
    operands: list[_Form | None]
    """None stands for an integer."""
    results: list[_Form]
    integer_results: int
    trained: list[bool]
    """For each tensor operand, whether it needs a gradient."""
    autocast: dict[str, torch.dtype]

    def read(self, numbers: Sequence[int], traced: bool) -> tuple[list[int], list[_Slot], list[_Slot]]:
        """The integer operands, and the slots of the other operands and of the results."""
        rest = iter(numbers)
        integers = list(islice(rest, self.operands.count(None)))
        operands = [_Slot.filled(form, rest, traced) for form in self.operands if form]
        return integers, operands, [_Slot.filled(form, rest, traced) for form in self.results]

    def run(self, tensors: list[Tensor], integers: list[int], path: int | None = None) -> tuple[list[Any], int]:
        sources = iter(tensors), iter(integers)
        with _autocasting(self.autocast):
            return self.flow.run([next(sources[form is None]) for form in self.operands], path)

    @property
    def generators(self) -> list[torch.device]:
        """The devices whose random state backward needs, to repeat the draws of forward."""
        devices = [torch.device("cpu"), *(form.device for form in (*self.operands, *self.results) if form)]
        return list(dict.fromkeys(devices)) if any(self.trained) else []


_PLANS: list[_Plan] = []
"""A graph names a plan by its position. AOTAutograd caches no graph with these ops, so each process fills this."""


def record_flow(flow: Flow, operands: Sequence[Any]) -> list[Any]:
    """Put a call into the graph being traced."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    integers = [x for x in operands if not isinstance(x, Tensor)]
    slots = [_Slot.of(x) for x in tensors]
    numbers = [*integers, *(n for slot in slots for n in slot.numbers)]
    results = _stand_ins(flow, operands)
    result_slots = [_Slot.of(x) for x in results if isinstance(x, Tensor)]
    result_numbers = [n for slot in result_slots for n in slot.numbers]
    if free_unbacked_symbols(result_numbers) - free_unbacked_symbols(numbers):
        raise refusal(
            f"{flow.name} on {', '.join(map(described, tensors))} gives a tensor whose sizes depend on the data. "
            "Return one of a fixed size, such as a mask, or use Python's own `if` or `while`."
        )
    forms, kinds = (slot.form for slot in slots), {"cpu", *(x.device.type for x in tensors)}
    plan = _Plan(
        flow,
        [next(forms) if isinstance(x, Tensor) else None for x in operands],
        [slot.form for slot in result_slots],
        sum(isinstance(x, torch.SymInt) for x in results),
        [needs_gradient(x) for x in tensors],
        {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)},
    )
    _PLANS.append(plan)
    *made, table = _recorded(len(_PLANS) - 1, [*numbers, *result_numbers], *tensors)
    found = iter(made), iter([_integer_op(table, 1 + i) for i in range(plan.integer_results)])
    return [None if x is None else next(found[not isinstance(x, Tensor)]) for x in results]


def _stand_ins(flow: Flow, operands: Sequence[Any]) -> list[Any]:
    """Fake results, from a run of the bodies that the graph does not see."""
    slots = [_Slot.of(x) if isinstance(x, Tensor) else None for x in operands]
    with shapes_only(x._local if type(x) is ShardTensor else x for x in operands):
        fakes = [slot.around(slot.empty_piece(), True) if slot else n for slot, n in zip(slots, operands, strict=True)]
        with MutationTracker() as watch:
            results = flow.settle(fakes)
    for x in fakes:
        if isinstance(x, Tensor) and (watch.wrote_to(x) or (type(x) is ShardTensor and watch.wrote_to(x._local))):
            raise refusal(
                f"A body of {flow.name} writes to {described(x)} that comes from outside it, which is not supported "
                "beside ShardTensors. Return the new value instead, or use Python's own `if` or `while`."
            )
    return results


class _Recorded(Function):
    """Its last result is a table of the path and of the integer results."""

    @staticmethod
    def forward(ctx: Any, key: int, numbers: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, numbers = _PLANS[key], [reproxied(n) for n in numbers]
        _, operands, results = plan.read(numbers, True)
        pieces = [slot.piece_of(x) for slot, x in zip(operands, tensors, strict=True)]
        made = record_ordered(_forward_op, pieces, key, numbers)
        table, *states = made[len(results) :]
        ctx.key, ctx.numbers = key, numbers
        ctx.save_for_backward(*pieces, table, *states)
        ctx.set_materialize_grads(False)  # the zeros would have the global size
        return *(slot.around(local, True) for slot, local in zip(results, made, strict=False)), table

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        plan, numbers = _PLANS[ctx.key], [reproxied(n) for n in ctx.numbers]
        _, operands, results = plan.read(numbers, True)
        used = [i for i, grad in enumerate(grads[:-1]) if grad is not None]
        pieces = [results[i].gradient.piece_of(grads[i]) for i in used]
        made = iter(record_ordered(_backward_op, [*ctx.saved_tensors, *pieces], ctx.key, numbers, used))
        pairs = zip(operands, plan.trained, strict=True)
        return None, None, *(slot.gradient.around(next(made), True) if trained else None for slot, trained in pairs)


_recorded = make_apply(_Recorded)


@never_compile
def _forward(pieces: list[Tensor], key: int, numbers: list[int]) -> list[Tensor]:
    plan = _PLANS[key]
    integers, operands, results = plan.read(numbers, False)
    with as_top_level_code(), torch.no_grad():
        states = [_random_state(device) for device in plan.generators]
        found, path = plan.run(_rebuilt(operands, pieces), integers)
        table = torch.tensor([path, *(n for n in found if isinstance(n, int))], device="cpu")
        return [*_new_pieces(results, [x for x in found if isinstance(x, Tensor)]), table, *states]


def _fake_forward(pieces: list[Tensor], key: int, numbers: list[int]) -> list[Tensor]:
    plan = _PLANS[key]
    with unset_fake_temporarily():
        sizes = [_random_state(device).numel() for device in plan.generators]
    table = torch.empty(1 + plan.integer_results, dtype=torch.int64, device="cpu")
    states = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
    return [*(slot.empty_piece() for slot in plan.read(numbers, True)[2]), table, *states]


@never_compile
def _backward(tensors: list[Tensor], key: int, numbers: list[int], used: list[int]) -> list[Tensor]:
    """`tensors` are the operands' pieces, the table, the random states, and the gradients of the `used` results."""
    plan, rest = _PLANS[key], iter(tensors)
    integers, operands, results = plan.read(numbers, False)
    with as_top_level_code():
        inputs, path = _rebuilt(operands, list(islice(rest, len(operands)))), int(next(rest)[0])
        leaves = [x.requires_grad_() for x, trained in zip(inputs, plan.trained, strict=True) if trained]
        with _drawing_from({device: next(rest) for device in plan.generators}):
            found = [x for x in plan.run(inputs, integers, path)[0] if isinstance(x, Tensor)]
        given = _rebuilt([results[i].gradient for i in used], list(rest))
        # A plain result takes its gradient as it comes, since a backward pass starts by making that plain.
        pairs = [(found[i], grad) for i, grad in zip(used, given, strict=True) if found[i].requires_grad]
        outputs, seeds = [x for x, _ in pairs], [grad for _, grad in pairs]
        grads = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if pairs else [None] * len(leaves)
        return _new_pieces(_gradient_slots(plan, operands), grads)


def _fake_backward(tensors: list[Tensor], key: int, numbers: list[int], used: list[int]) -> list[Tensor]:
    plan = _PLANS[key]
    return [slot.empty_piece() for slot in _gradient_slots(plan, plan.read(numbers, True)[1])]


def _gradient_slots(plan: _Plan, operands: list[_Slot]) -> list[_Slot]:
    return [slot.gradient for slot, trained in zip(operands, plan.trained, strict=True) if trained]


def _rebuilt(slots: list[_Slot], pieces: list[Tensor]) -> list[Tensor]:
    return [slot.around(waited(local).detach(), False) for slot, local in zip(slots, pieces, strict=True)]


def _new_pieces(slots: list[_Slot], values: Sequence[Tensor | None]) -> list[Tensor]:
    """Copies, which the graph may overwrite. None stands for zeros."""
    return [
        slot.empty_piece().zero_() if x is None else slot.empty_piece().copy_(slot.piece_of(x))
        for slot, x in zip(slots, values, strict=True)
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
def _drawing_from(states: dict[torch.device, Tensor]) -> Iterator[None]:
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


_CALL = "Tensor[] tensors, int key, SymInt[] numbers"
_forward_op = define_ordered_op(f"control_flow({_CALL}) -> Tensor[]", _forward, _fake_forward)
_backward_op = define_ordered_op(f"control_flow_backward({_CALL}, int[] used) -> Tensor[]", _backward, _fake_backward)
_integer_op = define_op(
    "signed_integer(Tensor table, int index) -> SymInt", lambda t, i: int(t[i]), lambda *_: new_unbacked_symint()
)
