"""This package has a table of rules for each library whose kernels shardwise runs on pieces.

A Triton or CUDA kernel bypasses torch's dispatcher, so shardwise must be told which of its dims may be split. Each
module here does that for one library. It names the kernels by strings and does not import the library; an entry takes
effect when the program imports a matching module.

To add a library, create a module with its name here. The loop below imports it, so it needs no other registration. Give
each kernel an entry with its name, its parameters, and labels for its dims as for `shardwise.rule`:

    from shardwise._api.kernels.table import register_rule

    register_rule("some_library.ops:rms_norm", "x weight eps", "x: ... _, weight: _ -> ... _")

If a call needs code, such as a choice between rules or a division by a global count, use `register_handler`, as
`cut_cross_entropy.py` does. For a recurrence along the split dim use `register_scan`, as `mamba_ssm.py` does.
`_api/kernels/table.py` explains names and signatures. Then test the entry in `tests/kernels`, where
`shardwise.testing.check_rule` can compare it with the kernel on whole tensors, and list the library in
`docs/kernels.md`.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
