"""What happens to tensors as they enter a split model, and while it runs.

`shardwise._api.split` wraps a model's methods, and calls this package in each call of one. `entering` splits the
arguments, and `arguments` carries the model's writes to them back to the caller. While the model runs, its ops on large
plain tensors are deferred (see `shardwise._dispatch.deferred`). `eager` picks those calls with a function mode, and
`graphs` picks them in a compiled graph. `deferred_inputs` lets a tensor that eager code has deferred enter a graph.
"""
