"""One small collective that tells every rank the size of every piece, and checks that the pieces fit."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.exchange import all_to_all
from shardwise._comm.graph import Errand, record
from shardwise._comm.groups import team_of
from shardwise._comm.transfer import Transfer, finished
from shardwise._errors import ShardError
from shardwise._layout import Grid, Shape
from shardwise._layout.sizes import completed, essential
from shardwise._torch.dispatcher import is_traced, without_modes
from shardwise._torch.tracing import likely, untraced


class _Report(NamedTuple):
    shape: Shape
    dtype: str
    requires_grad: bool
    request: str
    complaint: str


@dataclass(frozen=True)
class Census:
    caller: str
    grid: Grid
    axes: tuple[int, ...]
    """The mesh axes whose ranks take part."""
    splits: tuple[tuple[int, tuple[int, ...]], ...]
    """Each dim whose size may differ, with the axes along which it may."""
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
            return self._run(x.dtype, x.device, tuple(x.shape), tuple(expected))
        count = sum(self.grid.count(axes) - 1 for _, axes in self.splits)
        errand = Errand(lambda x, n: finished(self._run(x.dtype, x.device, tuple(x.shape), tuple(n))), True)
        name = f"census {self.grid.key} {zlib.crc32(repr(self).encode()):08x}"
        stand_in = partial(self._stand_in, x.dtype, x.device, tuple(map(likely, x.shape)))
        return record(name, errand, x.detach(), expected, [count], stand_in)

    def sizes(
        self, shape: Sequence[int], others: Sequence[int], totals: Sequence[int] | None = None
    ) -> list[tuple[int, ...]]:
        """Each split's sizes, from what `take` found.

        In a graph this rank's size stays the local tensor's symbol, and the total is one symbol of its own.
        All ranks then know equally little about the global shape, and so decide alike.
        """
        rest, found = iter(others), []
        for dim, axes in self.splits:
            count = self.grid.count(axes)
            total = next(rest) if count > 1 else shape[dim]
            total = total if totals is None else totals[dim]
            found.append(completed(rest, count, self.grid.index(axes), shape[dim], total))
        return found

    def _stand_in(self, dtype: torch.dtype, device: torch.device, shape: Shape, complaint: str) -> None:
        with without_modes(), untraced():
            self._run(dtype, device, shape, (), complaint)

    def _run(
        self, dtype: torch.dtype, device: torch.device, shape: Shape, expected: Shape, complaint: str = ""
    ) -> Tensor:
        grid, dims = self.grid, [dim for dim, _ in self.splits]
        request = f"{self.request}, global_shape={expected}" if expected else self.request
        report = _Report(shape, str(dtype), self.requires_grad, request, self.complaint or complaint)
        fixed = report._replace(shape=tuple(-1 if d in dims else n for d, n in enumerate(shape)))
        # The row has one length whatever the arguments are, so that even ranks that disagree can exchange it.
        row = [-1 if report.complaint else zlib.crc32(repr(fixed).encode()), *(shape[dim] for dim in dims)]
        rows = self._gather(row + [0] * (1 + len(grid.shape) - len(row)), device)

        fits = all(other[0] == row[0] >= 0 for other in rows.values())
        tables: list[dict[int, int]] = [{} for _ in self.splits]
        for at, other in rows.items():
            for table, (_, axes), size in zip(tables, self.splits, other[1:], strict=False):
                fits = table.setdefault(grid.index(axes, at), size) == size and fits
        totals = dict(zip(dims, (sum(table.values()) for table in tables), strict=True))
        joined = tuple(totals.get(dim, n) for dim, n in enumerate(shape))
        if not fits or expected not in ((), joined):
            raise ShardError(self._explain(self._gather_reports(report, device), joined if fits else None))
        others = []
        for table, (dim, axes) in zip(tables, self.splits, strict=True):
            if len(table) > 1:
                others += [totals[dim], *essential([table[i] for i in sorted(table)], grid.index(axes))]
        return torch.tensor(others, dtype=torch.int64, device="cpu")

    def _gather(self, row: list[int], device: torch.device) -> dict[tuple[int, ...], list[int]]:
        team = team_of(self.grid, self.axes, device)
        sent = torch.tensor(row * len(team.ranks), device=device)
        got, counts = torch.empty_like(sent), [len(row)] * len(team.ranks)
        rows = Transfer([all_to_all(got, sent, counts, counts, team)], lambda: got).wait().view(-1, len(row))
        by_rank = dict(zip(team.ranks, rows.tolist(), strict=True))
        return {at: by_rank[self.grid.rank_at(at)] for at in self.grid.along(self.axes)}

    def _gather_reports(self, report: _Report, device: torch.device) -> dict[int, _Report]:
        team = team_of(self.grid, self.axes, device)
        reports = [report] * len(team.ranks)
        dist.all_gather_object(reports, report, team.group)
        return dict(sorted(zip(team.ranks, reports, strict=True)))

    def _explain(self, reports: dict[int, _Report], joined: Shape | None) -> str:
        """Made from the reports alone where they differ, so that every rank says the same."""

        def differ(field: Callable[[_Report], object]) -> bool:
            return len(set(map(field, reports.values()))) > 1

        complaints = [(rank, report.complaint) for rank, report in reports.items() if report.complaint]
        detail: Callable[[_Report], str] = lambda report: ""  # noqa: E731
        if differ(lambda report: len(report.shape)):
            fix = "Give all pieces the same number of dims. An empty piece has size 0 in the split dim only."
        elif differ(lambda report: report.dtype):
            detail, fix = (lambda report: f" {report.dtype}"), "Cast all pieces to one dtype."
        elif differ(lambda report: report.requires_grad):
            detail = lambda report: f" requires_grad={report.requires_grad}"  # noqa: E731
            fix = "Set requires_grad alike on all pieces, empty ones too: every rank takes part in backward."
        elif complaints and not differ(lambda report: report.complaint):
            fix = complaints[0][1]
        elif complaints and not self._sizes_differ(reports):
            fix = f"On rank {complaints[0][0]}: {complaints[0][1]}"
        elif differ(lambda report: report.request.partition(", global_shape")[0]):
            detail, fix = (lambda report: f" {report.request}"), "Pass the same arguments on all ranks."
        elif joined is not None:
            fix = f"They add up to {joined}, but were given with {next(iter(reports.values())).request}. "
            fix += "Correct global_shape, or leave it out."
        elif not self._sizes_differ(reports) and differ(lambda report: report.request):
            detail, fix = (lambda report: f" {report.request}"), "Pass the same arguments on all ranks."
        else:
            fix = self._rule_for_sizes()
        pieces = "\n".join(f"  rank {rank}: {report.shape}{detail(report)}" for rank, report in reports.items())
        return f"{self.caller} cannot join these pieces.\n{pieces}\n{fix}"

    def _sizes_differ(self, reports: dict[int, _Report]) -> bool:
        """Whether ranks with the same request differ in a dim that it does not split."""
        requests = {report.request.partition(", global_shape")[0] for report in reports.values()}
        if len(requests) > 1 or self.complaint:
            return False
        dims = {dim for dim, _ in self.splits}
        return len({tuple(n for d, n in enumerate(r.shape) if d not in dims) for r in reports.values()}) > 1

    def _rule_for_sizes(self) -> str:
        if not self.splits:
            return "No dim is split, so give all pieces the same shape."
        if len(self.axes) == 1:
            return f"Only dim {self.splits[0][0]} may differ between ranks. Make the other dims equal."
        allowed = " and ".join(f"dim {dim} along mesh dims {list(axes)}" for dim, axes in self.splits)
        return f"Sizes may differ only in {allowed}. Make the rest equal, so that the pieces form a grid."
