"""Summing the gradients of plain weights over the ranks that split the input.

Every rank has the whole of a plain weight, but uses it on its own piece. So backward gives each rank a partial sum of
the gradient, called its *part* here. An all-reduce for each would be correct but slow. Instead the parts travel in
buckets while backward goes on, as under DDP, or stay on their rank if a later step will sum them anyway.

- `uses` has the autograd nodes that each use of a weight passes, which decide where its part goes.
- `buckets` fills and sends the buckets, and `deadlines` says by when each must have arrived. `graph_buckets` does both
  for a compiled graph.
- `accumulation` keeps parts on their rank inside `no_sync`, and `fsdp` leaves them for FSDP2 to reduce.
- `grad_reads` lets those modules step in before the program reads a `.grad` that is not complete yet.
"""
