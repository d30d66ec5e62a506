"""From a call of an op to its program: the registry, sharding propagation, the cache, and the gather as last resort."""

from shardwise._dispatch import dispatch, inplace_views  # noqa: F401  # they add methods to ShardTensor
