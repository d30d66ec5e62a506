"""This package runs kernels that are not torch's on pieces: custom ops, autograd Functions, functions and modules.

A user describes a kernel with `shardwise.rule`, and a library's table does so with the functions in `table`. Both make
a `KernelRule` (`rules`), which says which dims may stay split. `intercept` catches the kernel's calls, and `call` finds
the rule for each. `planning` works out the layouts, and `pieces` takes the pieces and joins the results. In between,
the kernel runs as it is on plain tensors. Autograd sees the kernel itself, so no rule has a backward.

Without a rule that fits, the kernel gets whole `copies` of its arguments: for a call or a Triton launch (`fallback`),
or for a pass of an autograd Function that has asked for memory (`autograd_functions`).

The other modules serve kinds of kernel that labels alone cannot describe: `attention`, `paddings`, recurrences
(`scans`), look-up tables of rows (`bands`) and sliding-window inference (`windows`).
"""
