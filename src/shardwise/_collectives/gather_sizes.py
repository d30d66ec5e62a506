"""One small collective that tells every rank the size of every piece, and checks that the pieces fit."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.backend import all_to_all, gather_objects
from shardwise._comm.groups import communicator_of, device_for_counts
from shardwise._comm.observers import activity
from shardwise._comm.transfer import Transfer, finished
from shardwise._errors import ShardError
from shardwise._graph.collective_op import CollectiveOp, record_collective
from shardwise._layout import MeshInfo, Shape, formulas
from shardwise._layout.formulas import KeyedSizes, Sizes, is_constant
from shardwise._layout.sizes import complete_sizes, independent_sizes
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.tracing import is_traced, size_hint, unset_fake_temporarily

Splits = tuple[tuple[int, tuple[int, ...]], ...]
"""Each item is a dim whose size may differ between ranks, with the mesh axes along which it may."""


class PieceReport(NamedTuple):
    """One rank's piece and arguments. The ranks exchange these only to explain a mismatch."""

    shape: Shape
    dtype: str
    device_type: str
    requires_grad: bool
    splits: Splits
    request: str
    global_shape: Shape
    """The shape that the pieces must add up to, which is empty if none was given."""
    complaint: str
    """What is wrong with this rank's own arguments."""
    refusal: str
    """Why this rank's graph did not compile. That may be no more than a result of pieces that do not fit."""

    @property
    def common(self) -> "PieceReport":
        """The part of the report that must be equal on all ranks."""
        free = dict(self.splits)
        return self._replace(shape=tuple(-1 if dim in free else n for dim, n in enumerate(self.shape)))


@dataclass(frozen=True)
class SizeGather:
    """One gather of sizes. `take` communicates, and `sizes` decodes its result.

    They are two steps because a compiled graph turns the result into symbolic integers in between.
    """

    caller: str
    mesh: MeshInfo
    axes: tuple[int, ...]
    """The mesh axes whose ranks take part."""
    splits: Splits
    request: str
    """The arguments that all ranks must agree on, in words."""
    requires_grad: bool
    complaint: str = ""
    """What is wrong with this rank's own arguments. Every rank gets to hear it."""

    def take(self, x: Tensor, expected: Sequence[int] = ()) -> Tensor:
        """Exchange the sizes of the ranks' `x`, and return what `sizes` needs, as int64 on the CPU.

        `expected`, if given, is the shape that the pieces must add up to. If they do not fit, every rank raises.
        """
        if not is_traced(x):
            with activity("sizes"):
                return self._run(x.dtype, x.device, tuple(x.shape), tuple(expected))
        count = sum(3 if self._is_tabled(axes) else self.mesh.count(axes) - 1 for _, axes in self.splits)
        fallback = partial(self._run_after_refusal, x.dtype, x.device, tuple(map(size_hint, x.shape)))
        return record_collective(
            "sizes", CollectiveOp(self._start, integers=True), x.detach(), expected, [count], fallback
        )

    def sizes(self, shape: Sequence[int], others: Sequence[int], totals: Sequence[int] | None = None) -> list[Sizes]:
        """Return each split's sizes. `shape` is that of this rank's piece, and `others` is the result of `take`.

        In a graph this rank's size stays the local tensor's symbol, and the total is one symbol of its own. All ranks
        then know equally little about the global shape, and so decide alike.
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

    def _run_after_refusal(self, dtype: torch.dtype, device: torch.device, shape: Shape, refusal: str) -> None:
        """Take part eagerly when this rank's graph is refused, so that the peers hear why and do not wait."""
        with disable_current_modes(), unset_fake_temporarily():
            self._run(dtype, device, shape, (), refusal)

    def _run(
        self, dtype: torch.dtype, device: torch.device, shape: Shape, expected: Shape, refusal: str = ""
    ) -> Tensor:
        mesh, dims = self.mesh, [dim for dim, _ in self.splits]
        report = PieceReport(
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
            raise ShardError(_explain(self.caller, reports, joined if fits else None, len(self.axes)))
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

    def _gather_reports(self, report: PieceReport, device: torch.device) -> dict[int, PieceReport]:
        comm = communicator_of(self.mesh, self.axes, device)
        return dict(sorted(zip(comm.ranks, gather_objects(report, comm), strict=True)))


def _explain(caller: str, reports: dict[int, PieceReport], joined: Shape | None, mesh_dims: int) -> str:
    """Return the message for pieces that do not fit. It follows from the reports alone, so all ranks say the same.

    `joined` is the shape that the pieces add up to, if they fit each other.
    """
    detail, fix = _cause(reports, joined, mesh_dims)
    pieces = [f"  rank {rank}: {r.shape} {detail.format_map(r._asdict())}".rstrip() for rank, r in reports.items()]
    return "\n".join([f"{caller} cannot join these pieces.", *pieces, fix])


def _cause(reports: dict[int, PieceReport], joined: Shape | None, mesh_dims: int) -> tuple[str, str]:
    """Return a template for what to show beside each rank's shape, and the fix."""
    common = [report.common for report in reports.values()]
    first = common[0]

    def differ(field: str) -> bool:
        return len({getattr(report, field) for report in common}) > 1

    def quoted(field: str) -> str:
        rank, text = next((rank, getattr(r, field)) for rank, r in reports.items() if getattr(r, field))
        return f"On rank {rank}: {text}" if differ(field) else text

    if any(len(report.shape) != len(first.shape) for report in common):
        return "", "Give all pieces the same number of dims. An empty piece has size 0 in the split dim only."
    if differ("dtype"):
        return "{dtype}", "Cast all pieces to one dtype."
    if differ("device_type"):
        return "on {device_type}", "Move all pieces to one kind of device, empty ones too."
    if differ("requires_grad"):
        fix = "Set requires_grad alike on all pieces, empty ones too: every rank takes part in backward."
        return "requires_grad={requires_grad}", fix
    if any(report.complaint for report in common):
        return "", quoted("complaint")
    if differ("request"):
        return "{request}", "Pass the same arguments on all ranks."
    if differ("shape"):
        return "", _rule_for_sizes(first.splits, mesh_dims)
    if any(report.refusal for report in common):
        return "", quoted("refusal")
    if differ("global_shape"):
        return "global_shape={global_shape}", "Pass the same arguments on all ranks."
    if joined is not None:
        return "", f"They add up to {joined}, not {first.global_shape}. Correct global_shape, or leave it out."
    return "", _rule_for_sizes(first.splits, mesh_dims)


def _rule_for_sizes(splits: Splits, mesh_dims: int) -> str:
    if not splits:
        return "No dim is split, so give all pieces the same shape."
    if len(splits[0][1]) == mesh_dims:
        return f"Only dim {splits[0][0]} may differ between ranks. Make the other dims equal."
    allowed = " and ".join(f"dim {dim} along mesh dims {list(axes)}" for dim, axes in splits)
    return f"Sizes may differ only in {allowed}. Make the rest equal, so that the pieces form a grid."
