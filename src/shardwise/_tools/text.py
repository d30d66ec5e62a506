"""Formats tables and amounts for the tools' output."""

from collections.abc import Collection, Sequence


def amount(count: float) -> str:
    """Return a number of bytes as text, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Lay `rows` out in columns. Those whose numbers are in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(c.rjust(n) if i in right else c.ljust(n) for i, (c, n) in enumerate(zip(row, widths))).rstrip()
        for row in rows
    )
