"""The nodes of autograd's graph, and of the graph being traced."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from shardwise._torch.aliasing import storage_id
from shardwise._torch.dispatcher import applier
from shardwise._torch.patches import STAGES, needed_for

_PARAMETERS = "_shardwise_parameters"
stored_grad: Callable[[torch.Tensor], Any] = torch.Tensor.grad.__get__  # type: ignore[union-attr]
"""A tensor's `.grad` as autograd has it, whatever property of that name its class has."""
store_grad: Callable[[torch.Tensor, Any], None] = torch.Tensor.grad.__set__  # type: ignore[union-attr]


@contextmanager
def _new_nodes() -> Iterator[list[torch.fx.Node]]:
    """Once the block has ended, the nodes that it has put into the graph."""
    mode = get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else []
    before, added = len(nodes), list[torch.fx.Node]()
    yield added
    added += islice(reversed(nodes), len(nodes) - before)


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Trace as if outside any checkpoint. Inside one, the partitioner runs even an effect again in backward."""
    with _new_nodes() as nodes:
        yield
    for node in nodes:
        node.meta.pop("recompute", None)


@contextmanager
def always_recomputed() -> Iterator[None]:
    """Backward does not keep the block's results, but makes them again."""
    with _new_nodes() as nodes:
        yield
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.setdefault("ac_graph_id", 0)


def is_starting_gradient() -> bool:
    """Whether backward is at a leaf that has no `.grad` yet: in its hooks, or giving it one."""
    node = torch._C._current_autograd_node()
    return type(node) is torch._C._functions.AccumulateGrad and stored_grad(node.variable) is None


BACKWARD_CODE = None
"""The frame in which a thread starts a backward pass."""
with needed_for(STAGES["mesh"]):
    BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__
MODULE_CODE = torch.nn.Module._call_impl.__code__
"""The frame in which a module, its `self`, runs with its hooks."""


def running_module() -> torch.nn.Module | None:
    """The innermost module that this thread is calling."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not MODULE_CODE:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def renumber(node: Any, number: int) -> None:
    """Of the nodes that are ready, backward runs the one with the highest number. Call this before `node` is ready."""
    node._set_sequence_nr(number)


will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
"""Whether the backward pass that is running includes a node."""
running_task: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that is running, or -1. A reentrant checkpoint starts one of its own."""


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


class _Nothing(torch.autograd.Function):
    """A call takes a number, although it records nothing and runs no op that a dispatch mode could see."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


_take_number = applier(_Nothing, direct=True)


def reserve_node_numbers(count: int) -> int:
    """The first of `count` consecutive numbers that no node of this thread's graphs will have."""
    for _ in range(count):
        _take_number()
    return next_node_number() - count


def running_node_number() -> int | None:
    """The number of the node that backward is running, or None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_traced_parameter(x: torch.Tensor | None) -> bool:
    """Whether `x`, in the graph that AOTAutograd is tracing, has the memory of an `nn.Parameter` among its inputs."""
    if type(x) is not FunctionalTensor:
        return False
    fake: Any = torch._from_functional_tensor(x.elem)
    known = vars(fake.fake_mode)
    if _PARAMETERS not in known:  # the traced inputs are detached from those that the fake mode has converted
        inputs = fake.fake_mode.fake_tensor_converter.tensor_memo.values()
        dense = (t for t in inputs if t.layout is torch.strided)
        known[_PARAMETERS] = {storage_id(t) for t in dense if isinstance(t, torch.nn.Parameter)}
    return fake.layout is torch.strided and storage_id(fake) in known[_PARAMETERS]


def is_observed(x: torch.Tensor) -> bool:
    """Whether the user will be shown the gradient of `x`, which is no leaf."""
    return x.retains_grad or bool(x._backward_hooks)


class Observation:
    """Tells later whether `is_observed(x)`, without keeping `x` alive. Its hooks outlive it."""

    __slots__ = "_hooks", "_tensor"

    def __init__(self, x: Any) -> None:
        if x._backward_hooks is None:  # as the first `register_hook` does
            x._backward_hooks = OrderedDict()
            x.grad_fn._register_hook_dict(x)
        self._hooks, self._tensor = x._backward_hooks, weakref.ref(x)

    def __bool__(self) -> bool:
        return bool(self._hooks) or getattr(self._tensor(), "retains_grad", False)


_CAST_NODE = torch._C._functions.ToCopyBackward0  # type: ignore[attr-defined]


def leaf_of_cast(x: torch.Tensor) -> torch.Tensor | None:
    """The leaf of which `x` is a copy in another dtype, such as autocast makes of a convolution's weight."""
    node: Any = x.grad_fn
    if type(node) is not _CAST_NODE:
        return None
    leaf = _input_before(x) if type(x) is FunctionalTensor else getattr(node.next_functions[0][0], "variable", None)
    is_cast = leaf is not None and leaf.dtype is not x.dtype and leaf.device == x.device and not x.is_complex()
    return leaf if is_cast else None


def _input_before(x: FunctionalTensor) -> Any:
    """The input of the graph being traced from which one op has made `x`. An input's node does not lead to it."""
    mode: Any = get_proxy_mode()
    slots = mode.tracer.tensor_tracker if mode else {}
    slot = slots.get(torch._from_functional_tensor(x.elem))
    source = slot.proxy.node.args[0] if slot and slot.proxy.node.args else None
    if getattr(source, "op", None) != "placeholder":
        return None
    found = next((fake for fake, slot in slots.items() if slot.proxy.node is source), None)
    return None if found is None else FunctionalTensor.to_functional(found)
