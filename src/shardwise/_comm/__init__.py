"""Communication between ranks, on plain tensors. It has no autograd, and knows nothing of ShardTensor.

A collective is started by one call, which returns a `Transfer`, and is completed by `Transfer.wait()`. The modules
build on each other in this order:

- `groups`, `own_groups` and `submeshes` turn a mesh and some of its axes into a process group.
- `backend` makes every call of torch.distributed that moves data, and tells `observers` of it.
- `exchange`, `reshard` and `reduce` are the algorithms: an uneven all-to-all, a change of layout, and reductions.
- `transfer`, `async_tensor` and `in_flight` look after a collective from its start to its end.

The other modules make sure that ranks which diverge raise an error and do not hang. Each call goes into a `call_log`.
The `watchdog` compares the ranks' logs through the job's `store`, `diagnosis` finds the cause, and `threads` frees a
thread that is stuck in a wait.
"""
