"""Who holds what, and what must move: arithmetic on ints or SymInts, with no tensors and no traffic."""

from shardwise._layout.layout import Layout, MeshInfo, Shape, Split, StaticLayout

__all__ = ["Layout", "MeshInfo", "Shape", "Split", "StaticLayout"]
