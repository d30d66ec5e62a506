"""Traffic between ranks, on plain tensors: eager or traced, without autograd. Knows nothing of ShardTensor."""
