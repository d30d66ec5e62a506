"""Every private torch name that shardwise uses, and every patch. Nothing else touches torch's internals.

A name that only one feature needs is read inside the function that uses it, so that on a torch without it only
that feature raises. `tests/internals/test_torch_internals.py` fails when a name changes, or is used outside
this package.
"""

from shardwise._torch.versions import refuse_old_torch

refuse_old_torch()
