"""Matrix products."""

from shardwise._ops.forms import rule

rule("linear", "... inner, cols inner, cols? -> ... cols", summed="inner", added="bias")
rule("mm", "rows inner, inner cols -> rows cols", summed="inner")
rule("bmm", "batch rows inner, batch inner cols -> batch rows cols", summed="inner")
rule("mv", "rows inner, inner -> rows", summed="inner")
rule("dot vdot", "inner, inner ->", summed="inner")
rule("addmm", "rows? cols?, rows inner, inner cols -> rows cols", summed="inner", added="self")
rule("addmv", "rows?, rows inner, inner -> rows", summed="inner", added="self")
rule(
    "baddbmm",
    "batch? rows? cols?, batch rows inner, batch inner cols -> batch rows cols",
    summed="inner",
    added="self",
)
rule(
    "matmul",
    "... rows inner, ... inner cols -> ... rows cols | ... rows inner, inner -> ... rows"
    "| inner, ... inner cols -> ... cols | inner, inner ->",
    summed="inner",
)
