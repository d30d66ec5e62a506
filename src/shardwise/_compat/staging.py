"""The copy that `torch.distributed.checkpoint.async_save` takes before it returns."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from shardwise._compat.versions import patching


@patching("async_save")
def stage_by_piece(kind: type, piece_of: Callable[[Any], Tensor], staged: Callable[[Any, Tensor], Tensor]) -> None:
    """Have the stagers copy `piece_of(x)` for an `x` of this kind, and keep `staged(x, copy)`.

    A patch, since they have no hook: they ask a tensor for its address, and then copy its storage or attributes.
    """
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager
    from torch.distributed.checkpoint.staging import BlockingAsyncStager

    offload, stage = StateDictStager._offload_tensor, BlockingAsyncStager.stage

    @wraps(offload)
    def offload_tensor(self: Any, x: Any, memo: Any, non_blocking: bool = False) -> Any:
        if type(x) is not kind:
            return offload(self, x, memo, non_blocking)
        return staged(x, self.deepcopy_with_tensor_offload(piece_of(x), memo, non_blocking=non_blocking))

    def has_any(value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return type(value) is kind or any(map(has_any, items))

    def mapped(change: Callable[[Any, Any], Tensor], value: Any, other: Any) -> Any:
        """`other`, which has the structure of `value`, changed wherever that has a tensor of the kind."""
        if not has_any(value):
            return other
        if isinstance(value, dict):
            return {key: mapped(change, item, other[key]) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [mapped(change, *pair) for pair in zip(value, other, strict=True)]
            return items if isinstance(value, list) else tuple(items)
        return change(value, other)

    @wraps(stage)
    def stage_pieces(self: Any, state_dict: Any) -> Any:
        return mapped(staged, state_dict, stage(self, mapped(lambda x, _: piece_of(x), state_dict, state_dict)))

    StateDictStager._offload_tensor = offload_tensor  # type: ignore[method-assign]
    BlockingAsyncStager.stage = stage_pieces  # type: ignore[method-assign]
