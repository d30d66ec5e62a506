"""This package holds the functions that scripts call on tensors and models.

`split` wraps a model, `batches` splits and gathers data, `factories` makes split tensors, and `ordering` renumbers a
graph for splitting. `local_map`, `rule` and `tiling` run a user's own code on pieces, and `kernels` is the machinery
behind `rule`.
"""
