"""Higher-order ops, such as `torch.cond`, whose arguments are graphs. They have a dispatcher of their own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import or_
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Interpreter
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise._torch.dispatcher import _KEY, tree_leaves
from shardwise._torch.dynamo import Unsupported, is_marked_compilation, never_compile
from shardwise._torch.patches import replaces
from shardwise._torch.tensors import storage_id

__all__ = ["triton_kernel_wrapper_mutation"]


Handler = Callable[[str, Sequence[Any], dict[str, Any]], Any]


def intercept_higher_order_ops(handler: Handler, is_ours: Callable[[GraphModule], bool]) -> None:
    """Send a call to `handler(name, args, kwargs)` if it has an intercepted tensor, or a graph that `is_ours`.

    These ops know no fallback, so a kernel for each would miss those that are defined later. The ones that only wrap
    their graph, as activation checkpoints do, never dispatch.
    """

    @never_compile
    @replaces("higher-order ops")
    def dispatch(original: Any, op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        bodies = args[1] if op.name() == "switch" else args
        if key == _KEY or any(isinstance(body, GraphModule) and is_ours(body) for body in bodies):
            try:
                return handler(op.name(), args, kwargs)
            except Unsupported as error:
                vars(error).setdefault("_hop_name", op.name())  # see `keep_type_in_bodies`
                raise
        return original(op, key, *args, **kwargs)


@replaces("regions")
def _trace_regions_again(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep Dynamo from reusing the trace of a nested compile region in a marked compilation.

    Dynamo files such a trace under its function's code. It still keeps one graph for traces that are equal.
    """
    return None if is_marked_compilation() else original(*args, **kwargs)


def is_higher_order(target: object) -> TypeGuard[HigherOrderOperator]:
    return isinstance(target, HigherOrderOperator)


TRITON_LAUNCH = triton_kernel_wrapper_mutation.name()
"""The name of the op with which Dynamo records the launch of a user's Triton kernel."""


def triton_kernel_at(options: dict[str, Any]) -> Any:
    """Return the kernel that a `TRITON_LAUNCH` op launches, given the op's keyword arguments."""
    return kernel_side_table.get_kernel(options["kernel_idx"])


def indexing_by_tensors() -> AbstractContextManager[Any]:
    """Return a context in which `table[i]` works for a 0-d tensor `i` under `vmap`, as flex attention's mods need."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def keep_type_in_bodies(error: Exception, frame: Any) -> None:
    """Keep Dynamo from wrapping an error from inside a `cond` or the like in one of its own.

    It leaves an error alone that already names such an op.
    """
    tracer = frame.output.current_tracer
    if tracer.parent is not None:
        vars(error)["_hop_name"] = str(tracer.source_target)


def run_inline(graph: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Call a graph so that, while tracing, its nodes keep their lines of source and their checkpoint tags."""
    if isinstance(graph, GraphModule) and torch.fx.traceback.has_preserved_node_meta():
        return Interpreter(graph).run(*operands)
    return graph(*operands)


class MutationTracker(TorchDispatchMode):
    """A dispatch mode that notes which storages the ops write to."""

    supports_higher_order_operators = unseen = True

    def __init__(self) -> None:
        super().__init__()
        self._written: list[Tensor] = []

    def wrote_to(self, x: Tensor) -> bool:
        return storage_id(x) in map(storage_id, self._written)

    @never_compile
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, HigherOrderOperator):
            parameters = op._schema.arguments
            given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
            names = [p.name for p in parameters if p.is_write]
            if given.get("training") or given.get("use_input_stats"):  # the norms' schemas do not declare these
                names += ["running_mean", "running_var"]
            self._written += [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]
        return op(*args, **kwargs)


def _keys(names: Iterable[str]) -> Any:
    return reduce(or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names))


@contextmanager
def as_top_level_code() -> Iterator[None]:
    """Inside an op's kernel, turn on again the keys that the dispatcher has passed, such as autograd's.

    Autocast stays off.
    """
    autocast = _keys(name for name in dir(torch._C.DispatchKey) if name.startswith("Autocast") and name != "Autocast")
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), autocast),
        torch.inference_mode(False),
    ):
        yield
