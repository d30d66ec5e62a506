"""A ShardTensor as `torch.distributed.checkpoint` sees it: boxes of the whole tensor, each a view of the piece.

Ranks with equal copies name the same boxes, of which torch writes one.
"""

from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardwise._layout import Layout, Shape
from shardwise._layout.held import runs_held
from shardwise._refusal import refusal
from shardwise._tensor.core import IMPL, ShardTensor
from shardwise._tensor.materialized import note_write
from shardwise._torch.dispatcher import disabled_torch_function_impl
from shardwise._torch.distributed import stage_by_piece


class Boxes(NamedTuple):
    """The boxes of the whole tensor that this rank's piece consists of: the product of its runs along each dim."""

    shape: Shape
    runs: tuple[dict[int, slice], ...]
    """For each dim, the piece's runs of consecutive rows, by where they start in the whole tensor."""

    def chunks(self) -> list[ChunkStorageMetadata]:
        return [
            ChunkStorageMetadata(Size(offsets), Size(run.stop - run.start for run in self.slices(offsets)))
            for offsets in product(*self.runs)
        ]

    def slices(self, offsets: Any) -> tuple[slice, ...]:
        """Where in the piece the box lies that starts at `offsets` in the whole tensor."""
        return tuple(runs[offset] for runs, offset in zip(self.runs, offsets, strict=True))

    def write_items(self, name: str, piece: Tensor) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(piece)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, Size(self.shape)),
            )
            for chunk in self.chunks()
        ]


def boxes_of(x: ShardTensor) -> Boxes:
    return _boxes(x._spec.shape, x._spec.layout)


@lru_cache(maxsize=64)
def _boxes(shape: Shape, layout: Layout) -> Boxes:
    # An empty piece has no box: it would start where its neighbour's does, and torch would keep either one.
    # A tensor without elements still needs one, to have an entry.
    if 0 in shape:
        return Boxes(shape, tuple({0: slice(0, n)} for n in shape))
    return Boxes(shape, tuple(runs_held(layout, dim, n) for dim, n in enumerate(shape)))


def piece_to_save(x: ShardTensor) -> Tensor:
    """The piece of `x`. Every rank calls this, so a piece in flight arrives here and not in a writer's thread."""
    _refuse_partial(x, "hold")
    return x._local


def items_to_save(x: ShardTensor, name: str) -> list[WriteItem]:
    return boxes_of(x).write_items(name, piece_to_save(x))


def chunks_to_load(x: ShardTensor) -> list[ChunkStorageMetadata]:
    """The boxes to load into `x`. This also counts the write, since all ranks call it but only some write."""
    _refuse_partial(x, "be loaded into")
    if x._materialized is not None:
        raise refusal(
            f"A checkpoint cannot be loaded into {x!r}, which is a view across the cuts of a split tensor. "
            "Load into a clone, and copy_() that to the view."
        )
    note_write(x)
    torch.autograd.graph.increment_version(x)
    return boxes_of(x).chunks()


def box_at(x: ShardTensor, index: MetadataIndex) -> Tensor:
    """The view of the piece that holds the box at `index`."""
    if 0 in x.shape:
        return x._local.new_empty(x.shape)
    return x._local[boxes_of(x).slices(index.offset)]


def _refuse_partial(x: ShardTensor, verb: str) -> None:
    if x._spec.layout.partials:
        raise refusal(
            f"A checkpoint cannot {verb} {x!r}, whose pieces are the partial values of a reduction. "
            "Redistribute it to Replicate() or Shard(dim) first."
        )


class StagedPiece(Tensor):
    """The copy that `async_save` writes from. It needs no mesh, so it can go to another thread or process.

    It is a tensor because torch pickles a list that has none as one value.
    """

    __torch_function__ = disabled_torch_function_impl  # type: ignore[assignment]
    boxes: Boxes

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        return self.boxes.write_items(name, self)

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        if 0 in self.boxes.shape:
            return self.new_empty(self.boxes.shape)
        return self.detach()[self.boxes.slices(index.offset)]


def _as_staged(x: ShardTensor, copy: Tensor) -> StagedPiece:
    staged = copy.as_subclass(StagedPiece)
    staged.boxes = boxes_of(x)
    return staged


stage_by_piece(ShardTensor, piece_to_save, _as_staged)
IMPL.items_to_save, IMPL.chunks_to_load, IMPL.box_at = items_to_save, chunks_to_load, box_at
