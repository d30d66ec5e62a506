"""The tools that show, trace, check and plan a split program. None costs anything while it is off.

`show` draws a tensor's layout. `trace` lists collectives, and `debug` compares the ranks before each op. Both listen as
a `_comm.observers.Observer`, and find the user's line and module with `sites`.

The other modules serve `plan`, which runs a step once for each of a few ranks, on a fake process group:

- `dry_run` is the dispatch mode that runs ops on tensors without memory. `memory_tracker` counts their bytes,
  `workspace` adds the kernels' temporaries, and `data_parallel` adds what DDP and FSDP2 would.
- `assumptions` and `bytecode` guess the values that the model reads. `substitutes` does so for shardwise's own code.
- `snapshot` and `caches` put back all that the step has changed.
- `estimate` is the result, and `recommend` searches for a split that fits.
"""
