"""A bucket of weight gradients, as one call of a compiled graph, in the chain of effects of `collective_op.py`."""

from collections.abc import Callable, Sequence
from functools import cache

from torch import Tensor

from shardwise._comm.transfer import Transfer
from shardwise._graph.collective_op import prepare
from shardwise._graph.descriptors import descriptor_of, work_of
from shardwise._graph.library import define_op
from shardwise._layout import MeshInfo
from shardwise._refusal import note_traced_collective
from shardwise._torch.checkpoints import never_recomputed
from shardwise._torch.dynamo import never_compile

Start = Callable[[list[Tensor], list[Tensor], MeshInfo, tuple[int, ...]], Transfer]
"""From this rank's parts of some gradients, and their weights, it starts the sums. They come in one new vector."""


def record_bucket(
    start: Start, parts: Sequence[Tensor], weights: Sequence[Tensor], mesh: MeshInfo, axes: tuple[int, ...]
) -> Tensor:
    """The sums of traced `parts` over the ranks along `axes`, one after the other in a vector."""
    length, name = sum(part.numel() for part in parts), descriptor_of("bucket", (start, mesh, axes))
    prepare_buckets()
    note_traced_collective(None)
    with never_recomputed():
        return _bucket_op(list(parts), name, length, list(weights))


@cache
def prepare_buckets() -> None:
    from shardwise._torch.inductor import split_in_two

    prepare()
    split_in_two(_bucket_op, {_start_op: _start, _wait_op: _wait}, lambda parts, name, length, weights: (length,))


@never_compile
def _start(parts: list[Tensor], name: str, length: int, weights: list[Tensor]) -> Tensor:
    """It copies the parts, so a compiler may reuse their memory at once."""
    (start, mesh, axes), handle = work_of(name), parts[0].new_empty(0)
    vars(handle)["transfer"] = start(parts, weights, mesh, axes)
    return handle


@never_compile
def _wait(handle: Tensor, length: int) -> Tensor:
    return vars(handle).pop("transfer").wait()


@never_compile
def _bucket(parts: list[Tensor], name: str, length: int, weights: list[Tensor]) -> Tensor:
    return _wait(_start(parts, name, length, weights), length)


_CALL = "Tensor[] parts, str name, SymInt length, Tensor[] weights"
_bucket_op = define_op(f"bucket({_CALL}) -> Tensor", _bucket, lambda xs, _, n, ws: xs[0].new_empty(n), ordered=True)
_start_op = define_op(f"start_bucket({_CALL}) -> Tensor", _start, lambda xs, *_: xs[0].new_empty(0))
_wait_op = define_op("wait_bucket(Tensor handle, SymInt length) -> Tensor", _wait, lambda x, n: x.new_empty(n))
