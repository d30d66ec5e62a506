"""The autograd engine: backward passes, the hooks of tensors, and the graph's nodes and their sequence numbers."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.traceback as fx_traceback
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardwise._torch.dynamo import is_our_compiled_node, never_compile
from shardwise._torch.functions import make_apply
from shardwise._torch.patches import STAGES, needed_for, replaces
from shardwise._torch.versions import before

current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node


def wrap_backward_passes(wrapper: Callable[..., Any]) -> None:
    """Have `backward()` and `autograd.grad` call `wrapper(run, *args, **kwargs)` in place of `run(*args, **kwargs)`."""
    replaces("backward", "backward by its own name")(wrapper)


def queue_callback(callback: Callable[[], None]) -> None:
    """Have `callback` called when the running backward pass ends. A pass that fails drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


get_current_graph_task_keep_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether the running backward pass has `retain_graph`."""


runs_every_node: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""Whether the running pass adds to the `.grad` of all its leaves, unlike `autograd.grad` and `backward(inputs=...)`."""


def defining_module(node: Any) -> str:
    """Return the name of the module that defines what `node` runs.

    For a Function that has been through `make_apply`, that is the Function's own module. The backward of a compiled
    graph with shardwise counts as ours.
    """
    return __name__ if is_our_compiled_node(node) else getattr(node, "apply", type(node)).__module__


def accumulating_leaf() -> Tensor | None:
    """Return the leaf whose hooks or whose `.grad` the running backward pass is at, or None."""
    node: Any = torch._C._current_autograd_node()
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def reset_leaf_hooks(leaf: Tensor, is_stale: Callable[[Any], bool]) -> None:
    """Remove the stale hooks of `leaf`, and make sure that the others, and those yet to come, are called.

    `swap_tensors`, which `Module.to` uses, leaves a tensor its table of hooks but does not tell autograd of it.
    """
    hooks: Any = leaf._backward_hooks
    if hooks is not None:
        for key in [key for key, hook in hooks.items() if is_stale(hook)]:
            del hooks[key]
        leaf._backward_hooks = hooks


def leaf_hooks(leaf: Tensor) -> list[Any]:
    return list((leaf._backward_hooks or {}).values())


def has_users_hooks(leaf: Tensor) -> bool:
    """Return whether a hook that is not ours sees the gradient of `leaf`, before or after it is accumulated."""
    if not leaf._backward_hooks:
        return bool(leaf._post_accumulate_grad_hooks)
    ours = (str(getattr(hook, "__module__", "")).startswith("shardwise.") for hook in leaf_hooks(leaf))
    return bool(leaf._post_accumulate_grad_hooks) or not all(ours)


@never_compile
def is_compiled_autograd_enabled() -> bool:
    return torch._dynamo.compiled_autograd.compiled_autograd_enabled


@never_compile
def disable_compiled_autograd() -> AbstractContextManager[None]:
    return torch._dynamo.compiled_autograd._disable()


_GRAD = inspect.getattr_static(Tensor, "grad")
stored_grad: Callable[[torch.Tensor], Any] = _GRAD.__get__
"""Read a tensor's `.grad` as autograd has it, bypassing any property of that name on its class."""
store_grad: Callable[[torch.Tensor, Any], None] = _GRAD.__set__


def is_starting_gradient() -> bool:
    """Return whether backward is at a leaf that has no `.grad` yet: in its hooks, or giving it one."""
    node = torch._C._current_autograd_node()
    return type(node) is torch._C._functions.AccumulateGrad and stored_grad(node.variable) is None


BACKWARD_CODE = None
"""The code object of the function in which a thread starts a backward pass, by which a stack can be searched."""
with needed_for(STAGES["mesh"]):
    BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__


def set_sequence_nr(node: Any, number: int) -> None:
    """Set when `node` runs: of the nodes that are ready, backward runs the one with the highest number.

    Call this before `node` is ready.
    """
    node._set_sequence_nr(number)


will_engine_execute_node: Callable[[Any], bool] = torch._C._will_engine_execute_node
"""Whether the running backward pass includes a node."""
current_graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the running backward pass, or -1. A reentrant checkpoint starts one of its own."""


get_sequence_nr: Callable[[], int] = torch.autograd._get_sequence_nr
"""The sequence number that this thread's next node will get."""


class _Nothing(torch.autograd.Function):
    """A Function whose call uses up a sequence number, but records nothing and runs no op that a mode could see."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


_take_number = make_apply(_Nothing, direct=True)


def reserve_sequence_nrs(count: int) -> int:
    """Return the first of `count` consecutive sequence numbers that no node of this thread's graphs will have."""
    for _ in range(count):
        _take_number()
    return get_sequence_nr() - count


def current_sequence_nr() -> int | None:
    """Return the sequence number of the node that backward is running, or None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def has_grad_observers(x: torch.Tensor) -> bool:
    """Return whether a hook or `retain_grad` will show the user the gradient of `x`, which is no leaf."""
    return x.retains_grad or bool(x._backward_hooks)


class GradObservers:
    """An object that is true whenever `has_grad_observers(x)` is, and does not keep `x` alive.

    It holds the hooks of `x`, which outlive the tensor.
    """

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
    """Return the leaf of which `x` is a copy in another dtype, such as autocast makes of a weight, or None."""
    node: Any = x.grad_fn
    if type(node) is not _CAST_NODE:
        return None
    leaf = _input_before(x) if type(x) is FunctionalTensor else getattr(node.next_functions[0][0], "variable", None)
    is_cast = leaf is not None and leaf.dtype is not x.dtype and leaf.device == x.device and not x.is_complex()
    return leaf if is_cast else None


def _input_before(x: FunctionalTensor) -> Any:
    """Return the input of the traced graph from which one op has made `x`, or None.

    The autograd node of such an input does not lead to it, so this asks the tracer.
    """
    mode: Any = get_proxy_mode()
    slots = mode.tracer.tensor_tracker if mode else {}
    slot = slots.get(torch._from_functional_tensor(x.elem))
    source = slot.proxy.node.args[0] if slot and slot.proxy.node.args else None
    if getattr(source, "op", None) != "placeholder":
        return None
    found = next((fake for fake, slot in slots.items() if slot.proxy.node is source), None)
    return None if found is None else FunctionalTensor.to_functional(found)


_KEY = "traceback_" if before("2.14") else "shardwise: note"


class _Stack(list[str]):
    """What anomaly mode keeps in a node's metadata: the lines of a traceback, and here a note too."""

    note: object = None


def noting_new_nodes(make: Callable[[], object]) -> AbstractContextManager[object]:
    """Return a context in which each new node gets a note, which `make` returns while the node is being made."""
    if before("2.14"):
        return _by_anomaly_mode(make)

    @never_compile
    def hook(node: Any) -> None:
        stack = node.metadata[_KEY] = _Stack()
        stack.note = make()

    return torch.autograd.graph.node_creation_hook(hook)


def note_of(node: Any) -> Any:
    """Return the note that `noting_new_nodes` has given `node`, or None."""
    return getattr(node.metadata.get(_KEY), "note", None)


@contextmanager
def _by_anomaly_mode(make: Callable[[], object]) -> Iterator[None]:
    """Give nodes their notes on a torch without `node_creation_hook`.

    Anomaly mode calls `format_stack` for each new node. Its checks for NaN stay off, unless the user has them on.
    """
    original, wanted = fx_traceback.format_stack, torch.is_anomaly_enabled()

    @never_compile
    def format_stack() -> list[str]:
        note = make()
        is_read = wanted or torch.is_anomaly_check_nan_enabled() or fx_traceback.has_preserved_node_meta()
        stack = _Stack(original() if is_read else [f"  {note}\n"])
        stack.note = note
        return stack

    check_nan = wanted and torch.is_anomaly_check_nan_enabled()
    with patch.object(fx_traceback, "format_stack", format_stack), torch.autograd.set_detect_anomaly(True, check_nan):
        yield
