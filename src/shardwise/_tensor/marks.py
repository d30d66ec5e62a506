"""Which parameters may get their gradients late, out of buckets: those of the models that `sync` has seen.

A mark is an attribute of the parameter, since `Module.to` cannot swap a tensor that has weak references. A conversion
or a load may leave a model with parameters that lack it, so the models are asked again about each one that is new.
"""

from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from shardwise._torch.distributed import fsdp_stand_ins

_MARK = "_shardwise_bucketed"
"""True or False, or None from `sync` until the first use."""
_MODULES: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_DEPTH = 4
"""How many casts and views may lie between a parameter and its use."""
_any_marked = False


def mark(model: nn.Module) -> None:
    global _any_marked
    _any_marked = True
    _MODULES.update({id(module): module for module in model.modules()})
    for parameter in filter(_is_plain_parameter, model.parameters()):
        vars(parameter)[_MARK] = None


def is_marked(x: Tensor) -> bool:
    """Whether `x` is a marked parameter, or a cast or view of one."""
    if not _any_marked:
        return False
    node: Any = x.grad_fn
    if node is None:
        return _may_be_late(x)
    for _ in range(_DEPTH):
        if node is None or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
        if hasattr(node, "variable"):
            return _may_be_late(node.variable)
    return False


def _may_be_late(leaf: Any) -> bool:
    late: bool | None = getattr(leaf, _MARK, None)
    if late is not None or not _is_plain_parameter(leaf):
        return bool(late)
    # FSDP2 puts plain parameters into a module while it is unsharded, and reads their gradients early.
    early = fsdp_stand_ins()
    modules = [module for ref in _MODULES.valuerefs() if (module := ref()) is not None]
    synced = [parameter for module in modules for parameter in module.parameters(recurse=False)]
    if _MARK in vars(leaf):  # it may have outlived its module
        synced.append(leaf)
    for parameter in filter(_is_plain_parameter, synced):
        if vars(parameter).get(_MARK) is None:
            vars(parameter)[_MARK] = id(parameter) not in early
    return bool(vars(leaf).setdefault(_MARK, False))


def _is_plain_parameter(x: Tensor) -> bool:
    """`isinstance` would also say so of a ShardTensor or DTensor that serves as a parameter."""
    return issubclass(type(x), nn.Parameter)
