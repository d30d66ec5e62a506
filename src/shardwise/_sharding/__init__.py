"""Who holds what, and what must move: arithmetic on ints or SymInts, with no tensors and no traffic."""

from shardwise._sharding.layout import Grid, Layout, Outline, Shape, Split

__all__ = ["Grid", "Layout", "Outline", "Shape", "Split"]
