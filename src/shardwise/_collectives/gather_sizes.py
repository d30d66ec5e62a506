"""One small collective that tells every rank the size of every piece, and checks that the pieces fit."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwise._collectives.mismatch import Report, Splits, explain
from shardwise._comm.backend import all_to_all, gather_objects
from shardwise._comm.groups import communicator_of
from shardwise._comm.objects import device_for_counts
from shardwise._comm.observers import doing
from shardwise._comm.transfer import Transfer, finished
from shardwise._errors import ShardError
from shardwise._graph.collective_op import CollectiveOp, record
from shardwise._layout import MeshInfo, Shape, formulas
from shardwise._layout.formulas import KeyedSizes, Sizes, is_constant
from shardwise._layout.sizes import complete_sizes, independent_sizes
from shardwise._torch.dispatcher import is_traced, without_modes
from shardwise._torch.tracing import size_hint, untraced


@dataclass(frozen=True)
class SizeGather:
    caller: str
    mesh: MeshInfo
    axes: tuple[int, ...]
    """The mesh axes whose ranks take part."""
    splits: Splits
    request: str
    """The arguments that all ranks must agree on."""
    requires_grad: bool
    complaint: str = ""
    """What is wrong with this rank's own arguments. Every rank gets to hear it."""

    def take(self, x: Tensor, expected: Sequence[int] = ()) -> Tensor:
        """What `sizes` needs to know, as int64 on the CPU.

        `expected`, if given, is the shape that the pieces must add up to.
        """
        if not is_traced(x):
            with doing("sizes"):
                return self._run(x.dtype, x.device, tuple(x.shape), tuple(expected))
        count = sum(3 if self._is_tabled(axes) else self.mesh.count(axes) - 1 for _, axes in self.splits)
        stand_in = partial(self._stand_in, x.dtype, x.device, tuple(map(size_hint, x.shape)))
        return record("sizes", CollectiveOp(self._start, integers=True), x.detach(), expected, [count], stand_in)

    def sizes(self, shape: Sequence[int], others: Sequence[int], totals: Sequence[int] | None = None) -> list[Sizes]:
        """Each split's sizes, from what `take` found.

        In a graph this rank's size stays the local tensor's symbol, and the total is one symbol of its own.
        All ranks then know equally little about the global shape, and so decide alike.
        """
        rest = iter(others)
        found: list[Sizes] = []
        for dim, axes in self.splits:
            count, own = self.mesh.count(axes), self.mesh.index(axes)
            total = next(rest) if count > 1 else shape[dim]
            total = total if totals is None else totals[dim]
            if self._is_tabled(axes):
                tabled = KeyedSizes.seen_from(own, count, total, next(rest), next(rest), shape[dim])
                found.append(tabled.listed() if is_constant(tabled) else tabled)
            else:
                found.append(complete_sizes(rest, count, own, shape[dim], total))
        return found

    def _is_tabled(self, axes: tuple[int, ...]) -> bool:
        """Whether a graph learns a key in place of the peers' sizes. A permutation needs its sender's size."""
        return self.mesh.count(axes) > formulas.MOST_LISTED and self.caller != "permute"

    def _start(self, x: Tensor, expected: list[int]) -> Transfer:
        return finished(self._run(x.dtype, x.device, tuple(x.shape), tuple(expected)))

    def _stand_in(self, dtype: torch.dtype, device: torch.device, shape: Shape, refusal: str) -> None:
        with without_modes(), untraced():
            self._run(dtype, device, shape, (), refusal)

    def _run(
        self, dtype: torch.dtype, device: torch.device, shape: Shape, expected: Shape, refusal: str = ""
    ) -> Tensor:
        mesh, dims = self.mesh, [dim for dim, _ in self.splits]
        report = Report(
            shape,
            str(dtype),
            device.type,
            self.requires_grad,
            self.splits,
            self.request,
            expected,
            self.complaint,
            refusal,
        )
        device = device_for_counts(mesh, device)
        # The row has one length whatever the arguments are, so that even ranks that disagree can exchange it.
        checksum = -1 if self.complaint or refusal else zlib.crc32(repr(report.common).encode())
        row = [checksum, *(shape[dim] for dim in dims)]
        rows = self._gather(row + [0] * (1 + len(mesh.shape) - len(row)), device)

        fits = all(other[0] == checksum >= 0 for other in rows.values())
        tables: list[dict[int, int]] = [{} for _ in self.splits]
        for at, other in rows.items():
            for table, (_, axes), size in zip(tables, self.splits, other[1:], strict=False):
                fits = table.setdefault(mesh.index(axes, at), size) == size and fits
        totals = dict(zip(dims, (sum(table.values()) for table in tables), strict=True))
        joined = tuple(totals.get(dim, n) for dim, n in enumerate(shape))
        if not fits or expected not in ((), joined):
            reports = self._gather_reports(report, device)
            raise ShardError(explain(self.caller, reports, joined if fits else None, len(self.axes)))
        others = []
        for table, (dim, axes) in zip(tables, self.splits, strict=True):
            sizes, own = tuple(table[i] for i in sorted(table)), mesh.index(axes)
            if self._is_tabled(axes):
                tabled = KeyedSizes.holding(sizes, own)
                tabled.keep()
                others += [totals[dim], *tabled.params[:2]]
            elif len(sizes) > 1:
                others += [totals[dim], *independent_sizes(sizes, own)]
        return torch.tensor(others, dtype=torch.int64, device="cpu")

    def _gather(self, row: list[int], device: torch.device) -> dict[tuple[int, ...], list[int]]:
        comm = communicator_of(self.mesh, self.axes, device)
        sent = torch.tensor(row * len(comm.ranks), device=device)
        got, counts = torch.empty_like(sent), [len(row)] * len(comm.ranks)
        work = all_to_all(got, sent, counts, counts, comm, ("sizes", ""))
        rows = Transfer([work], lambda: got).wait().view(-1, len(row))
        by_rank = dict(zip(comm.ranks, rows.tolist(), strict=True))
        return {at: by_rank[self.mesh.rank_at(at)] for at in self.mesh.along(self.axes)}

    def _gather_reports(self, report: Report, device: torch.device) -> dict[int, Report]:
        comm = communicator_of(self.mesh, self.axes, device)
        return dict(sorted(zip(comm.ranks, gather_objects(report, comm), strict=True)))
