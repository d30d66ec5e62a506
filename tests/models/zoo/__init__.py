"""A sweep of stock architectures, each of which gets `shardwise.split` and nothing else."""
