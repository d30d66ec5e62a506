"""What holds while this thread runs inside a model that `shardwise.split` has wrapped."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise._layout import Layout


class _Scope(threading.local):
    read: Callable[[Tensor, str], Tensor] | None = None
    """Gathers a split tensor's values for a use such as `tolist()`. It is None outside a split model."""
    in_model: bool = False
    """Whether the model itself is running, and not a pipeline's own code, which may read values too."""
    like: Layout | None = None
    """The input's layout, which guides how deferred tensors are split. It is None if nothing is to be deferred."""
    deferring: str | None = None
    """The name of the torch function that the model is calling on plain tensors, if its result may be deferred."""
    generation: Any = None
    """The `Generation` whose own code is running. None inside the calls of the model that it makes."""
    attempt: Any = None
    """The `Attempt` of a user's autograd Function that is running on ShardTensors, inside a model or not."""
    weights: Any = None
    """The pieces that replace modules' weights while a kernel with a rule runs, inside a model or not."""
    is_decoding: bool = False
    """Whether the model has been called on a few new tokens, which are plain."""


SCOPE = _Scope()
