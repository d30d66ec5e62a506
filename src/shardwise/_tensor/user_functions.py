"""Plain inputs of a user's autograd Function get plain gradients, although its backward may compute split ones."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._tensor.bridge import whole
from shardwise._tensor.core import ShardTensor

_HOOKED = WeakTensorKeyDictionary()


def function_inputs() -> list[Any]:
    """Inside a Function's forward, its inputs. Autograd does not tell which one runs, so they come from the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward":
            found = inspect.getargvalues(frame)
            inputs = [
                *(found.locals.get(name) for name in found.args),
                *found.locals.get(found.varargs or "", ()),
            ]
            if inputs and not isinstance(inputs[0], nn.Module):
                return inputs
        frame = frame.f_back
    return []


def keep_gradients_plain(inputs: Iterable[Any]) -> None:
    for x in inputs:
        if isinstance(x, Tensor) and type(x) is not ShardTensor and x.requires_grad and x not in _HOOKED:
            _HOOKED[x] = x.register_hook(_join)


@unserializable_hook
def _join(grad: Tensor) -> Tensor:
    return whole(grad)
