"""Binds the wrapped methods of a split module anew when it is copied or pickled.

A split module keeps its class, so its wrapped methods are attributes that are bound to it. A shallow copy would get
those as they are, and run the original. Python and `nn.DataParallel` look up the methods that copy a module on the
instance, so each split module gets its own. Pickles name the functions here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from shardwise._torch.modules import REPLICATE

SETTINGS = "_shardwise_split"
"""The attribute of a split module that has, by name, how each method is split."""
_REDUCE = "__reduce_ex__"

Rebind = Callable[[nn.Module, nn.Module], None]
"""Rebinds the attributes of a copy, given the module that they are still bound to.

It calls `follow_copies` on the copy.
"""


def follow_copies(module: nn.Module, rebind: Rebind) -> None:
    """Have `rebind` called on each copy of `module`."""
    vars(module).update({_REDUCE: partial(_reduce, module, rebind), REPLICATE: partial(_replicate, module, rebind)})


def stop_following_copies(module: nn.Module) -> None:
    if vars(module).pop(SETTINGS, None) is not None:
        del vars(module)[_REDUCE], vars(module)[REPLICATE]


def _reduce(module: nn.Module, rebind: Rebind, protocol: int) -> Any:
    """Do what `__reduce_ex__` does, and have the copy rebound.

    The settings go beside the state, which a compiled module lacks. In a deep copy, `module` becomes that copy.
    """
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    create, args, *rest = reduced
    return _created, (create, args), (rest[0] if rest else None, module, vars(module)[SETTINGS], rebind), *rest[1:]


def _created(create: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    """Create the copy, with a `__setstate__` that serves once."""
    copy = create(*args)
    vars(copy)["__setstate__"] = partial(_set_state, copy)
    return copy


def _set_state(copy: nn.Module, reduced: tuple[Any, nn.Module, Any, Rebind]) -> None:
    state, source, settings, rebind = reduced
    del vars(copy)["__setstate__"]
    if state is not None:
        copy.__setstate__(state)
    vars(copy)[SETTINGS] = settings
    rebind(copy, source)


def _replicate(module: nn.Module, rebind: Rebind) -> nn.Module:
    copy: nn.Module = getattr(type(module), REPLICATE)(module)
    rebind(copy, module)
    return copy
