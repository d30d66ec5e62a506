"""How communication appears in a compiled graph: as calls of a few custom ops, which plan their messages at run time.

A graph therefore holds no tensor and no guard per peer, whatever the sizes. The calls form one chain of ordered
effects, so ranks whose graphs differ, as one with an empty piece does, still make the same calls in the same order.

`library.py` defines and records such ops. `collective_op.py` has the op for one collective on one tensor,
`bucket_op.py` that for a bucket of weight gradients, and `multi_step_op.py` those for longer work. A call names its
work by a string from `descriptors.py`. `inductor.py` lowers a collective to a start and a wait, and `schedule.py` moves
those as far apart as the data and the memory allow.
"""
