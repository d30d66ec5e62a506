"""The operator page lists each operator once, under what it does."""

from tests.opinfo import results, table


def summary(independent, working, verdict="right"):
    return {"verdict": verdict, "independent": independent, "working": working}


def test_operators_are_grouped_worst_first():
    summaries = {
        "sin": summary("local", None),
        "T": summary("local", None),
        "mode": summary("local", "gathers"),
        "unique": summary(None, "gathers", "refused"),
        "arange": summary(None, None, verdict=None),
    }
    assert table.operator_lists(summaries).split("\n\n") == [
        "### Gathers",
        "**Local along an independent dim:** `mode`",
        "**With no independent dim:** `unique` (refuses some cases)",
        "### Works on no dim",
        "**Local along an independent dim:** `sin`, `T`",
    ]


def test_the_page_has_words_for_every_behaviour():
    assert tuple(table.ENTRIES) == results.BEHAVIOURS
