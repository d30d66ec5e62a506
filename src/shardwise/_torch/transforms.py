"""The transforms of `torch.func`, forward-mode AD, and batched gradients.

A transform wraps a tensor in one of type Tensor, whatever the type of the tensor inside is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch._functorch import eager_transforms, pyfunctorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

# Inside some transforms every new tensor is wrapped, and one that outlives them breaks ops on ShardTensors. So a
# tensor that is kept must be made under `temporarily_clear_interpreter_stack`.
__all__ = ["temporarily_clear_interpreter_stack"]


are_functorch_transforms_active = torch._C._are_functorch_transforms_active


def in_jvp() -> bool:
    """Return whether forward-mode AD is that of `torch.func`, whose tangents never reach our ops.

    They lie on the transform's wrappers.
    """
    return eager_transforms.JVP_NESTING > 0


def only_in_vmap() -> bool:
    """Return whether each active transform, if there is any, is a `vmap`."""
    return all(level.key() == TransformType.Vmap for level in pyfunctorch.retrieve_all_functorch_interpreters())


def is_transformed(x: Tensor) -> bool:
    """Return whether a transform may know more of `x` than the tensor inside: a batch dim, a derivative or a write."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        if not torch._C._functorch.is_gradtrackingtensor(x) or x.requires_grad or in_jvp():
            return True
        x = torch._C._functorch.get_unwrapped(x)
    return False


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_batched_gradient(grad: Any) -> bool:
    """Return whether `grad` stands for a batch of gradients, as under `is_grads_batched=True`."""
    return isinstance(grad, Tensor) and torch._C._functorch.is_legacy_batchedtensor(grad)


def unbatch_gradient(grad: Tensor) -> Sequence[Tensor]:
    """Return the single gradients for which a batched one stands."""
    return torch._remove_batch_dim(grad, _batch_level(), 1, 0).unbind()


def batch_gradients(rows: Sequence[Tensor]) -> Tensor:
    """Return one batched gradient that stands for all of `rows`."""
    return torch._add_batch_dim(torch.stack(list(rows)), 0, _batch_level())


def _batch_level() -> int:
    """Return the level of the legacy `vmap` that is running, which torch tells only as the level changes."""
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()
