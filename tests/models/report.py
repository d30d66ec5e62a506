"""Results as lines for the terminal."""

from collections.abc import Sequence

from tests.models.case import Case
from tests.models.results import Result


def megabytes(sizes: Sequence[int]) -> str:
    return " + ".join(f"{size / 1e6:.{3 if size < 1e5 else 2 if size < 1e7 else 0}f}" for size in sizes)


def lines(case: Case, mode: str, split: str, result: Result, verbose: bool) -> list[str]:
    parts = []
    if result.sent_forward:
        parts += [f"{result.seconds:.1f} s", f"{result.bound_used:.1g} of the bound"]
        parts += [f"sent {megabytes(result.sent_forward)} MB forward, {megabytes(result.sent_backward)} back"]
    if result.saved:
        parts += [f"saved {result.saved_ratio:.2f}x"]
    found = [f"{case.name:16} {mode:9} {split:7} {result.verdict:10} {'; '.join(parts)}".rstrip()]
    if result.message:
        found += [f"    {result.message}"]
    for gather in result.gathers:
        remark = " (declared)" if gather.op in case.gathers else ""
        found += [f"    gathers {gather.bytes:,} bytes in {gather.op} at {gather.site}{remark}"]
    return found + ([result.details] if verbose and result.details else [])
