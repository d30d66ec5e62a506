"""Users' kernels on pieces: custom ops, autograd Functions, Python functions and modules.

A kernel is intercepted where it is called (`targets`, `functions`, `imports`). Its rule (`rules`) says which dims may
stay split, from which follows a plan for each call (`planning`). The kernel then runs as it is on plain pieces, and
its results are joined (`pieces`, `call`). Autograd sees the kernel itself, so no rule has a backward.

Without a rule it gets whole `copies`: at a Triton launch (`launches`), for a pass of an autograd Function that has
asked for memory (`unruled`, `attempts`), or for all of a call (`whole`).
"""
