"""Differentiable collectives on plain tensors, for eager and compiled code.

A `group` is a DeviceMesh (all of its ranks, in row-major order), a `(mesh, dim)` pair, a ProcessGroup, or
the world ranks of an existing group. Ranks in other arguments count from 0 within the group.

An eager call returns at once, and its result waits for the data at first use. The input may be
overwritten right away. Finding sizes that are left to be inferred waits for the peers, and so may a group's first call.
Backward is the adjoint: each rank's result is its own variable.
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardwise._collectives import calls as _calls
from shardwise._collectives.rows import as_rows as _as_rows
from shardwise._comm.groups import require_alive as _require_alive
from shardwise._graph.collective_op import traceable_tolist as _integers_of
from shardwise._torch.dynamo import never_compile as _never_compile

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "permute", "reduce_scatter"]

_Group = DeviceMesh | tuple[DeviceMesh, int | str] | ProcessGroup | Sequence[int]
_Op = Literal["sum", "avg", "min", "max"]
_Sizes = Literal["infer", "equal"] | Sequence[int]


@_never_compile
def all_reduce(x: Tensor, op: _Op, group: _Group) -> Tensor:
    """Return the elementwise reduction of all ranks' `x`, which must have the same shape and dtype.

    `op` is "sum", "avg", "min" or "max". Backward all-reduces the gradients.
    """
    return _calls.all_reduce(x, op, _resolve(group))


@_never_compile
def all_gather(x: Tensor, dim: int, group: _Group, *, sizes: _Sizes = "infer") -> Tensor:
    """Return all ranks' `x`, joined along `dim`.

    `sizes` lists each rank's size along `dim`. The default, "infer", finds those by waiting for the peers, and "equal"
    says that all are the same.
    """
    members = _resolve(group)
    return _calls.all_gather(x, dim, members, sizes, _others("all_gather", x, dim, members, sizes))


@_never_compile
def reduce_scatter(x: Tensor, op: _Op, dim: int, group: _Group, *, sizes: Sequence[int] | None = None) -> Tensor:
    """Reduce all ranks' `x` by `op`, and return this rank's piece of the result along `dim`.

    `sizes` lists the sizes of the pieces, by default `torch.chunk`'s.
    """
    return _calls.reduce_scatter(x, op, dim, _resolve(group), sizes)


@_never_compile
def all_to_all(
    x: Tensor,
    group: _Group,
    *,
    send_sizes: Sequence[int] | None = None,
    recv_sizes: Sequence[int] | None = None,
) -> Tensor:
    """Send the next `send_sizes[i]` rows of `x` to rank i, and join the `recv_sizes[i]` rows that come from each.

    Without either list, all ranks must have the same shape, and send equal parts. With `send_sizes` alone, `recv_sizes`
    is inferred, which waits for the peers.
    """
    members = _resolve(group)
    if send_sizes is not None and recv_sizes is None:
        recv_sizes = _integers_of(_calls.rows_coming(x, members, send_sizes, _needs_grad(x)))
    return _calls.all_to_all(x, members, send_sizes, recv_sizes)


@_never_compile
def broadcast(x: Tensor, src: int, group: _Group) -> Tensor:
    """Return rank `src`'s `x`. The other ranks pass a tensor of the same shape and dtype, whose values are ignored."""
    return _calls.broadcast(x, src, _resolve(group))


@_never_compile
def permute(x: Tensor, destinations: Sequence[int], group: _Group, *, sizes: _Sizes = "infer") -> Tensor:
    """Send rank i's `x` to rank `destinations[i]`, and return the tensor that this rank receives.

    `sizes` lists each rank's size along dim 0. The default, "infer", finds those by waiting for the peers, and "equal"
    says that all are the same.
    """
    members = _resolve(group)
    return _calls.permute(x, destinations, members, sizes, _others("permute", _as_rows(x), 0, members, sizes))


def _resolve(group: Any) -> _calls.Members:
    """Turn any form of group into `Members`. Dynamo inlines this, so the group becomes a guarded constant."""
    if isinstance(group, ProcessGroup):
        if not torch.compiler.is_compiling():
            _require_alive(group)  # its name may have passed to a new one
        return _calls.members_of_group(group.group_name)
    if isinstance(group, tuple | list) and len(group) == 2 and isinstance(group[0], DeviceMesh):
        return _calls.members_of_mesh(group[0], _constant(group[1]))
    if isinstance(group, DeviceMesh):
        return _calls.members_of_mesh(group, None)
    return _calls.members_of_ranks(
        tuple([_constant(r) for r in group]) if isinstance(group, tuple | list | range) else group
    )


def _constant(value: Any) -> Any:
    """Make Dynamo specialise on an int or a str, which it leaves symbolic until something needs the value."""
    if isinstance(value, int):
        return operator.index(value)
    return "".join(list(value)) if isinstance(value, str) else value


def _others(caller: str, x: Tensor, dim: int, members: _calls.Members, sizes: _Sizes) -> list[int]:
    """Gather the other ranks' sizes if they are to be inferred."""
    if isinstance(sizes, str) and sizes == "infer":
        return _integers_of(_calls.other_sizes(caller, x, dim, members, _needs_grad(x)))
    return []


def _needs_grad(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
