"""Collectives on plain tensors that autograd can differentiate and the compiler can trace.

Each one starts a `Transfer` of `_comm` in eager code, and records a custom op of `_graph` while a graph is traced. That
op starts the same transfer at run time, so both modes communicate alike.

- `move` takes a piece from one layout to another, and `rows` exchanges rows by counts. `adjoint` adds their backward.
- `halo` fetches the rows that a sliding window reads beyond a piece, and `margins` is its form in a compiled graph.
- `send_plan` sends blocks of tokens for attention.
- `gather_sizes` tells all ranks the sizes of the pieces, and `agreement` checks that they were given the same input.
- `calls` and `arguments` implement the public `shardwise.collectives`.
"""
