"""The autograd engine: where a backward pass starts and ends, and the hooks that it calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.compilations import is_our_compiled_node
from shardwise._torch.patches import replaces


def wrap_backward_passes(wrapper: Callable[..., Any]) -> None:
    """Have `backward()` and `autograd.grad` call `wrapper(run, *args, **kwargs)` in place of `run(*args, **kwargs)`."""
    replaces("backward", "backward by its own name")(wrapper)


def when_backward_ends(callback: Callable[[], None]) -> None:
    """The running pass keeps `callback` alive until then, and drops it uncalled if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether the running pass has `retain_graph`."""


runs_every_node: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""Whether the running pass adds to the `.grad` of all its leaves, unlike `autograd.grad` and `backward(inputs=...)`."""


def module_of(node: Any) -> str:
    """The module that defines what `node` runs. For a Function that `applier` has seen, that is the Function's.

    The backward of a compiled graph with shardwise counts as ours.
    """
    return __name__ if is_our_compiled_node(node) else getattr(node, "apply", type(node)).__module__


def accumulating_leaf() -> Tensor | None:
    """The leaf whose hooks or whose `.grad` the running pass is at."""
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
    """Whether a hook that is not shardwise's own sees the gradient of `leaf`, before or after it is accumulated."""
    if not leaf._backward_hooks:
        return bool(leaf._post_accumulate_grad_hooks)
    ours = (str(getattr(hook, "__module__", "")).startswith("shardwise.") for hook in leaf_hooks(leaf))
    return bool(leaf._post_accumulate_grad_hooks) or not all(ours)


def has_backward_hooks(model: torch.nn.Module) -> bool:
    """Whether a backward hook runs for `model` or for any module in it."""
    of_all = torch.nn.modules.module._global_backward_hooks or torch.nn.modules.module._global_backward_pre_hooks
    return bool(of_all) or any(map(_has_own_backward_hooks, model.modules()))


def _has_own_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_batched_gradient(grad: Any) -> bool:
    """Whether `grad` stands for a batch of gradients, as under `is_grads_batched=True`."""
    return isinstance(grad, Tensor) and torch._C._functorch.is_legacy_batchedtensor(grad)


def rows_of_batch(grad: Tensor) -> Sequence[Tensor]:
    return torch._remove_batch_dim(grad, _batch_level(), 1, 0).unbind()


def batch_of_rows(rows: Sequence[Tensor]) -> Tensor:
    return torch._add_batch_dim(torch.stack(list(rows)), 0, _batch_level())


def _batch_level() -> int:
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()
