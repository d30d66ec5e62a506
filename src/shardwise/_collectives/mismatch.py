"""Why the ranks' pieces do not fit. Made from the reports alone, so that every rank says the same."""

from typing import NamedTuple

from shardwise._layout import Shape

Splits = tuple[tuple[int, tuple[int, ...]], ...]
"""Each dim whose size may differ between ranks, with the mesh axes along which it may."""


class Report(NamedTuple):
    """One rank's piece and arguments."""

    shape: Shape
    dtype: str
    device_type: str
    requires_grad: bool
    splits: Splits
    request: str
    global_shape: Shape
    """Empty if none was given."""
    complaint: str
    """What is wrong with this rank's own arguments."""
    refusal: str
    """Why this rank's graph did not compile. That may be no more than a result of pieces that do not fit."""

    @property
    def common(self) -> "Report":
        """What must be equal on all ranks."""
        free = dict(self.splits)
        return self._replace(shape=tuple(-1 if dim in free else n for dim, n in enumerate(self.shape)))


def explain(caller: str, reports: dict[int, Report], joined: Shape | None, mesh_dims: int) -> str:
    """`joined` is the shape that the pieces add up to, if they fit each other."""
    detail, fix = _cause(reports, joined, mesh_dims)
    pieces = [f"  rank {rank}: {r.shape} {detail.format_map(r._asdict())}".rstrip() for rank, r in reports.items()]
    return "\n".join([f"{caller} cannot join these pieces.", *pieces, fix])


def _cause(reports: dict[int, Report], joined: Shape | None, mesh_dims: int) -> tuple[str, str]:
    """A template for what to show beside each rank's shape, and the fix."""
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
