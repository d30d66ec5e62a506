"""Deferred tensors: large plain tensors inside a split model, which are computed only once their use is known.

A deferred tensor has a shape and a *record* of the calls that give its values. When it meets a split operand, this rank
computes the rows that it reads, and no others. Any other use computes it whole. Either way the work is local, so a
deferred tensor is a plain tensor in all that a program can see.

`nodes` are the record, `ranges` says what a part of a result reads, and `evaluation` computes. `aliases` keeps track of
views and writes, `tensor` is the class that programs hold, and `recording` is where ops arrive.

`strips` computes with bounded memory. `bounds` and `intervals` tell attention which blocks of a mask are hidden, and
`vectors` says which split operands are gathered so that a mask stays deferred.
`flattening` takes a record into a compiled graph.
"""
