"""What a dry run goes by where code asks for the values of a tensor that has none."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from shardwise._compat.dispatcher import Op
from shardwise._tools.sites import Site

_aten = torch.ops.aten


class Reads:
    """The numbers that Python reads from tensors, by the user's line.

    What follows from small inputs, such as token ids, is really computed, but its values are lost at the first
    collective. A rehearsal on one rank keeps them, and any rank of a split step would read the same.
    """

    def __init__(self, on_one_rank: "Reads | None" = None) -> None:
        self.values: dict[Any, list[Any]] = defaultdict(list)
        self._answers = on_one_rank.values if on_one_rank else {}
        self.lacked_one = False

    def note(self, site: Site, x: Tensor, value: Any) -> Any:
        """Returns `value`, or for None what one rank has read there, if anything."""
        key = site.place, x.dtype
        answers, count = self._answers.get(key, ()), len(self.values[key])
        if value is None and count < len(answers):
            value = answers[count]
        self.lacked_one |= value is None
        self.values[key].append(value)
        return value


def keeping_every_element(op: Op, args: Any) -> Tensor | None:
    """For an op that picks by boolean masks: its largest result, on the meta device."""
    x = args[0]
    if op is _aten.nonzero.default:
        return torch.empty(x.numel(), x.ndim, dtype=torch.int64, device="meta")
    if op is _aten.masked_select.default:
        return torch.empty(torch.broadcast_shapes(x.shape, args[1].shape).numel(), dtype=x.dtype, device="meta")
    if op is not _aten.index.Tensor:
        return None
    indices: list[Tensor | None] = []
    for index in args[1]:
        if index is not None and index.dtype is torch.bool:
            indices += [torch.empty(index.numel(), dtype=torch.int64, device="meta")] * index.ndim
        else:
            indices.append(None if index is None else torch.empty_like(index, device="meta"))
    return op(torch.empty_like(x, device="meta"), indices)
