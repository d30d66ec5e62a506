"""Deferred tensors: large plain tensors inside a split model, which are computed only once their use is known.

A deferred tensor has a shape and a *record*, which is the graph of the calls that give its values. When it meets a
split operand, this rank computes the rows that it reads, and no others. Such a part, with one range along each dim, is
a *box*. Any other use computes the tensor whole. Either way the work is local, so a deferred tensor is a plain tensor
in all that a program can see. The class itself is `Deferred`, in `shardwise._tensor`.

Ops arrive in `recording`, or in `split_operands` if they also have a split operand. `inference` finds the shapes of
their results, and `nodes` are the record. `ranges` says what a box of a result reads, `evaluation` computes a box, and
`strips` does so with bounded memory. `aliases` and `views` keep track of views and writes, `gradients` has the autograd
nodes, and `warning` reports a record that must be computed whole.

For attention, `bounds` and `intervals` find the blocks of a mask that are hidden, and `flattening` takes a record into
a compiled graph.
"""
