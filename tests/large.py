"""Small tensors that count as large, and a split model's warnings."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import shardwise
from shardwise._lowering import gather
from shardwise._lowering.dispatch import intercept_ops
from shardwise._sharding import guessing


@contextmanager
def large_from(count):
    """Programs that were made for another limit are dropped."""
    intercept_ops()
    try:
        with patch.object(guessing, "LARGE", count):
            yield
    finally:
        intercept_ops()


@contextmanager
def warned():
    """Gives a list that gets shardwise's warnings when the block ends."""
    found = []
    gather.WARNED.clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [w for w in seen if w.category in (shardwise.GatherWarning, shardwise.ScalingWarning)]
