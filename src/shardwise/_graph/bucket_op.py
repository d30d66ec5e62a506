"""The all-reduce of a bucket of weight gradients as a call of a compiled graph: the op `shardwise::bucket`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from shardwise._comm.transfer import Transfer
from shardwise._graph.descriptors import descriptor_of, work_of
from shardwise._graph.library import StartAndWait, define_op, define_ordered_op, record_ordered
from shardwise._layout import MeshInfo
from shardwise._torch.dynamo import never_compile

Start = Callable[[list[Tensor], list[Tensor], MeshInfo, tuple[int, ...]], Transfer]
"""A function that starts to sum this rank's parts of some weights' gradients. The sums arrive in one new vector."""


def record_bucket(
    start: Start, parts: Sequence[Tensor], weights: Sequence[Tensor], mesh: MeshInfo, axes: tuple[int, ...]
) -> Tensor:
    """Put the sums of `parts` over the ranks along `axes` into the graph, and return them joined in one vector."""
    length, name = sum(part.numel() for part in parts), descriptor_of("bucket", (start, mesh, axes))
    return record_ordered(_bucket_op, list(parts), name, length, list(weights))


@never_compile
def _start(parts: list[Tensor], name: str, length: int, weights: list[Tensor]) -> Tensor:
    """Start the sums. This copies the parts, so a compiler may reuse their memory at once."""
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
_start_op = define_op(f"start_bucket({_CALL}) -> Tensor", _start, lambda xs, *_: xs[0].new_empty(0))
_wait_op = define_op("wait_bucket(Tensor handle, SymInt length) -> Tensor", _wait, lambda x, n: x.new_empty(n))
_HALVES = StartAndWait(_start_op, _wait_op, lambda parts, name, length, weights: (length,))
_bucket_op = define_ordered_op(f"bucket({_CALL}) -> Tensor", _bucket, lambda xs, _, n, ws: xs[0].new_empty(n), _HALVES)
