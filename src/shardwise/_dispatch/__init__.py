"""Turns a call of an op on ShardTensors into a *program*: a function that runs the op on this rank's pieces.

An op arrives in `dispatch`, which looks its program up by the shapes and layouts of the arguments. On a miss, the
arguments become a `Call` (`call`), and the program is planned from what `registry` knows of the op. Most ops have only
a rule, written in the notation of `pattern`, from which `propagation` derives the layouts.

Three modules build programs: `functional` for ops that return new tensors, `views` for views, and `writes` for ops that
work in place. `element_writes`, `inplace_views` and `distributed` cover special kinds of ops, and `padding` serves
ranks whose piece is empty. If nothing else fits, `gather` runs the op on whole tensors, and warns. `scaling` warns of
other calls that do not scale, and `origins` tells those warnings what to point at. The subpackage `deferred` postpones
ops on large plain tensors inside a split model.

The rules themselves are in `shardwise._ops`. docs/adding-an-op.md shows how to write one.
"""

from shardwise._dispatch import dispatch, inplace_views  # noqa: F401  # they implement ShardTensor's methods
