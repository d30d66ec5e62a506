"""Warns of a deferred tensor of which every rank must compute a large part whole, in order to read its own rows."""

import weakref

from torch import Tensor, UntypedStorage

from shardwise._dispatch.deferred.nodes import OpNode, RecordNode
from shardwise._dispatch.deferred.ranges import Box
from shardwise._dispatch.origins import advice_to_split, describe_origins, origins_by_storage
from shardwise._dispatch.scaling import is_significant, warn_of_scaling
from shardwise._layout import Layout
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.tracing import active_fake_mode

_ORIGINS: "weakref.WeakKeyDictionary[RecordNode, weakref.ref[UntypedStorage]]" = weakref.WeakKeyDictionary()


def with_origin(source: RecordNode, x: Tensor) -> RecordNode:
    """Note that `source` is a snapshot of `x`, so that a warning can find the name of `x`. Return `source`."""
    _ORIGINS[source] = weakref.ref(x.untyped_storage())
    return source


def warn_if_computed_whole(root: RecordNode, layout: Layout) -> None:
    """Warn if computing the pieces of `root` in `layout` needs a large tensor whole.

    All ranks must come to the same verdict, so each follows one row from the middle in place of its own.
    """
    if not (root.is_heavy and layout.splits) or len(layout.mesh.ranks) == 1:
        return
    if (
        current_autograd_node() is not None or active_fake_mode() is not None
    ):  # forward has told, and a graph would gain guards
        return
    large = {x for x in root.record() if not x.is_view and is_significant(x.nbytes)}
    box = tuple((n // 2, n // 2 + 1) if layout.on(dim) else None for dim, n in enumerate(root.shape))
    if not large or (found := _first_whole(root, box, large)) is None:
        return
    cause, whole = found

    def problem() -> str:
        origins = origins_by_storage([_ORIGINS[x]() for x in whole.record() if x in _ORIGINS], False)
        remedy = (
            advice_to_split(origins, root, layout.split_dims[0])
            or "Split another dim, which that op treats independently."
        )
        return (
            f"uses only a piece of a plain tensor, but {cause} cannot compute those rows alone. So a tensor "
            f"{tuple(whole.shape)}, {whole.nbytes:,} bytes, is whole on every rank. {describe_origins(origins)}{remedy}"
        )

    warn_of_scaling("whole", "The op", problem, elements=whole.nbytes // whole.dtype.itemsize)


def _first_whole(root: RecordNode, box: Box, large: set[RecordNode]) -> tuple[object, RecordNode] | None:
    """Find a node of `large` that `box` of `root` needs whole. Return the op that needs it, and the node."""
    left: list[tuple[RecordNode, Box, object]] = [(root, box, None)]
    seen: set[tuple[RecordNode, bool]] = set()
    while left:
        node, box, cause = left.pop()
        if (node, any(box)) in seen or (node.keeps_whole and not node.operands):  # the program has read it whole
            continue
        seen.add((node, any(box)))
        given, reads, _ = node.plan(box)
        if any(box):
            cause = node.step.op if isinstance(node, OpNode) else "a write"
        if node in large and not any(given):
            return cause, node
        left += [(operand, read, cause) for operand, read in zip(node.operands, reads, strict=True)]
    return None
