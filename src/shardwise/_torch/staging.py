"""The copy that `torch.distributed.checkpoint.async_save` takes before it returns."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise._torch.patches import replaces


def stage_by_piece(kind: type, piece_of: Callable[[Any], Tensor], staged: Callable[[Any, Tensor], Tensor]) -> None:
    """Have the stagers copy `piece_of(x)` for an `x` of this kind, and keep `staged(x, copy)`."""

    @replaces("stager")
    def offload_tensor(offload: Any, stager: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not kind:
            return offload(stager, x, *args, **kwargs)
        memo, *rest = args
        options = dict(zip(["non_blocking"], rest), **kwargs)
        return staged(x, stager.deepcopy_with_tensor_offload(piece_of(x), memo, **options))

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

    @replaces("blocking stager")
    def stage_pieces(stage: Any, stager: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        pieces = mapped(lambda x, _: piece_of(x), state_dict, state_dict)
        return mapped(staged, state_dict, stage(stager, pieces, *args, **kwargs))
