"""What this rank has worked out from the values of index tensors, kept until those change or are freed."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise._torch.checkpoints import outside_checkpoints

T = TypeVar("T")

KEPT = 16
"""The number of results for each storage. The oldest makes room."""
_UNSEEN_WRITE = (
    "Offsets or a sparse matrix's indices have changed since they were used, by a write that torch does not count, "
    "such as one through `.data`. Write to the tensor itself, as in offsets.copy_(new), or use a new tensor."
)


class _Kept(NamedTuple):
    values: list[Tensor]
    state: list[Any] | None
    """The tensors' storages and counts of writes. Inference tensors have no counts."""
    result: Any


_RESULTS: weakref.WeakKeyDictionary[Any, dict[Hashable, _Kept]] = weakref.WeakKeyDictionary()


@outside_checkpoints()
def remembered(tensors: Sequence[Tensor], key: Hashable, make: Callable[[], T], owners: Sequence[Tensor] = ()) -> T:
    """`make()`, which must depend only on `key` and on the values of `tensors`, and hold no view of those.

    The values are compared in each call. That waits for a device only after a write to `tensors` or to their `owners`.
    """
    results = _RESULTS.setdefault(tensors[0].untyped_storage(), {})
    key = key, *[(x.storage_offset(), x.shape, x.stride(), x.dtype) for x in tensors]
    kept, counted, state = results.pop(key, None), [*tensors, *owners], None
    if not any(x.is_inference() for x in counted):
        state = [*(x._version for x in counted), *(weakref.ref(x.untyped_storage()) for x in tensors)]
    if kept and state and kept.state == state and not tensors[0].is_cpu:
        for x, old in zip(tensors, kept.values, strict=True):
            torch._assert_async((x == old).all(), _UNSEEN_WRITE)
    elif not (kept and all(map(torch.equal, tensors, kept.values))):
        with torch.inference_mode(False), torch.no_grad():
            kept = _Kept([x.clone() for x in tensors], state, make())
    if len(results) >= KEPT:
        del results[next(iter(results))]
    results[key] = kept._replace(state=state)
    return kept.result
