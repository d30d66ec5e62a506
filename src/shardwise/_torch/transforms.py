"""The transforms of `torch.func`, which wrap a tensor in one of type Tensor, whatever it is inside."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch._functorch import eager_transforms, pyfunctorch

in_transform = torch._C._are_functorch_transforms_active


def in_jvp() -> bool:
    """Whether forward-mode AD is that of `torch.func`, whose tangents lie on its wrappers and never reach our ops."""
    return eager_transforms.JVP_NESTING > 0


def only_in_vmap() -> bool:
    """Whether each active transform, if there is any, is a `vmap`."""
    return all(level.key() == TransformType.Vmap for level in pyfunctorch.retrieve_all_functorch_interpreters())


def is_transformed(x: Tensor) -> bool:
    """Whether a transform may know more of `x` than the tensor inside does: a batch dim, a derivative or a write."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        if not torch._C._functorch.is_gradtrackingtensor(x) or x.requires_grad or in_jvp():
            return True
        x = torch._C._functorch.get_unwrapped(x)
    return False


def outside_transforms() -> AbstractContextManager[Any]:
    """Inside some transforms every new tensor is wrapped, and one that outlives them breaks ops on ShardTensors."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


def innermost(x: Tensor) -> Tensor:
    """`x` without the wrappers of any transforms."""
    return torch.func.debug_unwrap(x)
