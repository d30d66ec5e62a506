"""Small tensors that count as large, and a split model's warnings."""

import warnings
from contextlib import contextmanager

import shardwise
from shardwise._dispatch import gather
from shardwise.testing._thresholds import thresholds


def large_from(count):
    return thresholds(LARGE=count)


@contextmanager
def warned():
    """Gives a list that gets shardwise's warnings when the block ends."""
    found = []
    gather.WARNED.clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [w for w in seen if w.category in (shardwise.GatherWarning, shardwise.ScalingWarning)]
