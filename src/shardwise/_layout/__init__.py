"""Which rank holds which elements, and what must move: arithmetic on ints or SymInts, without tensors or traffic.

A `Layout` says how a tensor lies on a mesh. Each `Split` cuts one dim into pieces of any sizes, and every rank knows
the sizes of all pieces. So all ranks can plan a move, or refuse an op, alike and without asking each other.

- `layout` has those types, and `held` says which rows they give to a rank.
- `sizes` is arithmetic that is safe on symbols. `formulas` and `cuts` keep the sizes of many pieces as a few symbols.
- `arranging`, `reshape`, `strides` and `guessing` derive the layouts of ops' results.
- `route` and `halo` plan the two kinds of exchange, which `_comm` and `_collectives` then run.
"""

from shardwise._layout.layout import Layout, MeshInfo, Shape, Split, StaticLayout

__all__ = ["Layout", "MeshInfo", "Shape", "Split", "StaticLayout"]
