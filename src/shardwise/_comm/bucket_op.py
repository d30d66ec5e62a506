"""A bucket of weight gradients, as one call of a compiled graph, in the chain of effects of `collective_op.py`."""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from shardwise._comm.collective_op import define_op, prepare
from shardwise._comm.descriptors import descriptor_of, work_of
from shardwise._comm.reduce import start_sum
from shardwise._comm.refusal import if_refused
from shardwise._compat.dispatcher import copy_all, never_compile, unflattened
from shardwise._compat.nodes import never_recomputed
from shardwise._sharding import MeshInfo


def summed_together(terms: Sequence[Tensor], mesh: MeshInfo, axes: tuple[int, ...]) -> Tensor:
    """The sums of traced `terms` over the ranks along `axes`, one after the other in a vector."""
    length = sum(term.numel() for term in terms)
    prepare_buckets()
    if_refused(None)
    with never_recomputed():
        return _bucket_op(list(terms), descriptor_of("bucket", (mesh, axes)), length)  # type: ignore[no-any-return]


@cache
def prepare_buckets() -> None:
    from shardwise._compat.inductor import split_in_two

    prepare()
    split_in_two(_bucket_op, {_start_op: _start, _wait_op: _wait}, lambda terms, name, length: (length,))


@never_compile
def _start(terms: list[Tensor], name: str, length: int) -> Tensor:
    """It copies the terms, so a compiler may reuse their memory at once."""
    flat, handle = terms[0].new_empty(length), terms[0].new_empty(0)
    copy_all(unflattened(flat, terms), terms)
    mesh, axes = work_of(name)
    vars(handle)["transfer"] = start_sum(flat, mesh, axes, ("bucket", f"sum of {length}"))
    return handle


@never_compile
def _wait(handle: Tensor, length: int) -> Tensor:
    return vars(handle).pop("transfer").wait()  # type: ignore[no-any-return]


@never_compile
def _bucket(terms: list[Tensor], name: str, length: int) -> Tensor:
    return _wait(_start(terms, name, length), length)  # type: ignore[no-any-return]


_CALL = "Tensor[] terms, str name, SymInt length"
_bucket_op = define_op(f"bucket({_CALL}) -> Tensor", _bucket, lambda xs, _, n: xs[0].new_empty(n), ordered=True)
_start_op = define_op(f"start_bucket({_CALL}) -> Tensor", _start, lambda xs, *_: xs[0].new_empty(0))
_wait_op = define_op("wait_bucket(Tensor handle, SymInt length) -> Tensor", _wait, lambda x, n: x.new_empty(n))
