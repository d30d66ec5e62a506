"""FSDP2's weights: where it keeps their gradients, and when and over which ranks it reduces them."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping

from shardwise._torch.autograd import stored_grad
from shardwise._torch.patches import changes, check_use, install, replaces
from shardwise._torch.versions import before


class FSDPWeight:
    """A parameter that FSDP2 manages and has unsharded at least once. This object does not keep its model alive."""

    def __init__(self, group: Any, param: Any) -> None:
        self._group: Any = weakref.ref(group)
        self._param = weakref.proxy(param)
        self.meets_float16 = torch.float16 in (param.orig_dtype, param.param_dtype, param.reduce_dtype)
        """Whether its gradient is ever stored or sent in float16."""

    @property
    def group(self) -> Any:
        """FSDP2's object for the parameters that it reduces together."""
        return self._group()

    @property
    def unsharded(self) -> Tensor:
        """The plain parameter that FSDP2 puts into the module while that runs."""
        return self._param._unsharded_param

    @property
    def is_reduced(self) -> bool:
        """Whether FSDP2 reduces its gradient in this pass, as it does unless `set_requires_gradient_sync` says no."""
        return self._group().reduce_grads

    def neighbours(self) -> list[Tensor]:
        """Return the unsharded parameters of this weight's group, itself included."""
        return [param._unsharded_param for param in _unsharded_once(self.group)]

    def reducing_ranks(self) -> set[int]:
        """Return the ranks whose gradients FSDP2 adds to this rank's, by reduce-scatter or by HSDP's all-reduce."""
        info = self.group.mesh_info
        dims, mesh = (info.shard_mesh_dim, info.replicate_mesh_dim), info.mesh
        own = tuple(slice(None) if dim in dims else at for dim, at in enumerate(mesh.get_coordinate()))
        return set(mesh.mesh[own].flatten().tolist())

    def accumulated(self) -> Tensor | None:
        """Return the one tensor that holds all of the gradient that FSDP2 has yet to reduce.

        Older versions move that to an attribute after each pass if they reduce in another dtype. In newer ones, the
        same name is a property that gives `.grad`.
        """
        grad, moved = stored_grad(self.unsharded), vars(self._param).get("unsharded_accumulated_grad")
        if moved is not None and grad is not None:
            moved.add_(grad)
            grad.zero_()
        return grad if moved is None else moved


def uses_fsdp() -> bool:
    """Return whether any module may be under FSDP2."""
    return bool(_module_state_mapping)


def is_fsdp_code(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp.")


def fsdp_weights() -> dict[int, tuple[Any, Any]]:
    """Return the arguments of an `FSDPWeight` for each of FSDP2's unsharded parameters, by that parameter's id."""
    if not uses_fsdp():
        return {}
    install("FSDP2")
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    states = [state() for state in list(_module_state_mapping.values())]
    groups = [group for state in states if isinstance(state, FSDPState) for group in _param_groups(state)]
    return {id(param._unsharded_param): (group, param) for group in groups for param in _unsharded_once(group)}


def _unsharded_once(group: Any) -> list[Any]:
    return [param for param in group.fsdp_params if hasattr(param, "_unsharded_param")]


def before_fsdp_shards(check: Callable[[str, Tensor], None]) -> None:
    """Have `fully_shard` call `check(name, parameter)` for each parameter that it is to manage, before it takes any."""

    @replaces("FSDP2's parameters")
    def verify(original: Any, name: str, parameter: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        check(name, parameter)
        return original(name, parameter, *args, **kwargs)


@changes("FSDP2's forward")
def _check_fsdp(pre_forward: Any) -> Any:
    """Check that FSDP2 still keeps its parameters where we look, and leave its class as it is.

    Parameters that were not recognised as FSDP2's would get their gradients too late.
    """
    check_use("torch.distributed.fsdp._fully_shard._fsdp_param", "_unsharded_param = ")
    return pre_forward


def after_fsdp_pre_forward(group: Any, hook: Callable[[], None]) -> None:
    """Call `hook` whenever the group has made the node at which backward will read its gradients.

    A module's own hooks would miss the methods given to `register_fsdp_forward_method`.
    """
    pre_forward = group.pre_forward

    def hooked(*args: Any, **kwargs: Any) -> Any:
        inputs = pre_forward(*args, **kwargs)
        hook()
        return inputs

    group.pre_forward = hooked


def _param_groups(state: Any) -> list[Any]:
    if before("2.12"):
        return [state._fsdp_param_group] if state._fsdp_param_group else []
    return state._fsdp_param_groups
