"""Shardwise's contact with torch's internals: its private names, the table of patches, and the backports.

Other packages reach a private name through this one, so that a new version of torch needs changes here only. Two kinds
are exempt. Names that torch's developers use every day, such as `_base` and `torch._check`, are used directly. And
`_graph/inductor.py` lowers our ops with Inductor's own classes. A name that is only passed on keeps torch's spelling,
without the underscore.

`patches.py` lists every change that shardwise makes to torch, and `backports.py` has the code of those that only older
versions need. Most other modules cover one part of torch each: the `dispatcher`, `tensors` and their storages,
`autograd`, its `functions`, activation `checkpoints`, the `transforms` of `torch.func`, `modules`, `attention`,
`distributed`, `fsdp`, `dynamo`, `tracing` by AOTAutograd, its `caches`, and `higher_order` ops. `state.py` and
`device_cache.py` keep shardwise's own data on torch's objects and devices.

A name that only one feature needs is read inside the function that uses it, so that on a torch without it only that
feature raises. `tests/internals/test_torch_internals.py` fails when torch drops a name, or when one is used outside
this package.
"""

from shardwise._torch.versions import refuse_old_torch

refuse_old_torch()
