"""This package has the arithmetic ops: elementwise ops, reductions, products, sorting, transforms and losses.

Most need only a rule, since they treat the split dims independently or sum over them. For an op that works along a
split dim, the module next to its rule does one of three things:

- It combines small partial results (`reductions`, `extremes`, `softmax`, `losses`, `linear_loss`, `selection`).
- It moves the split to another dim, and runs torch's kernel (`fourier`, `ctc`).
- It runs a distributed algorithm (`sorting`, `long_fourier`, `distances`, `sparse`).

`elementwise`, `contractions` and `linear_algebra` are mostly rules, and `foreach` has the ops of optimizers.
"""
