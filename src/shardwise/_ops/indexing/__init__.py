"""This package indexes split tensors by other tensors: look-ups, scatters, masks and reductions over segments.

Along whole dims the `rules` are enough. Along a split dim, only the rows that an index names travel:

- `lookups`, `embedding` and `scatters` register the ops. With `plan`, each brings its call into the form `x[indices]`
  and chooses which rank handles which indices.
- `remote_rows` has the two differentiable primitives that they all use, a gather and a scatter by global row numbers.
- `routing` works out which rows each rank must ask of which peer, and `index_cache` reuses that while the index stays
  the same.

`masks` (boolean masks) and `segments` (packed rows with offsets) move the cuts to suit the data, and then run torch's
own kernel on each piece.
"""
