"""`shardwise.split`: a model whose inputs are split as they enter, and whose large tensors stay split."""
