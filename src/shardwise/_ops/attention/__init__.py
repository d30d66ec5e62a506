"""This package computes attention over a split sequence, by a Ulysses exchange of heads, by ring attention, or by both.

The entry points are `sdpa`, `flex`, `varlen`, `decoding`, `transformer` and `external_kernels`. `strategy` chooses the
layouts in which the work is done, and `operands` reshards q, k and v to them. If each rank then has all the keys of its
heads, an ordinary kernel runs on the pieces. Otherwise the op in `blockwise` does these steps at run time:

1. A mask pattern (`masks`, `deferred_masks`) marks each block of scores as empty, partial or full (`blocks`).

2. `balance` decides which rank computes each block of queries, and `schedule` turns that into stages of traffic.

3. `passes` runs the stages. `tiles` computes each tile, by a fused kernel (`kernels`, `flash_attn`) if one takes it,
and merges the results by the online softmax of flash attention.

`ring_matmul` covers attention that a model writes out as matrix products.

Throughout, a *row* is one query of the score matrix, and a *place* is a slice or a vector of global indices. A
pattern's *extras* are the tensors that it needs beside q, k and v, and its *numbers* are the sizes that may be symbolic
in a graph.
"""
