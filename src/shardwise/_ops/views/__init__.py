"""This package has the views, and the ops that only rearrange elements.

A view along whole dims has a rule, and is the same view of each piece. Along a split dim it has a lowering that returns
a `ViewPlan`, which may first move the data: `shapes` has those that keep every element, and `slicing` those that take a
part. `joining` has the ops that copy, such as `cat` and `roll`, and `appending` a cheaper `cat` for a KV cache.
`composed` spells the rest in these.
"""
