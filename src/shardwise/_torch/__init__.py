"""Every private torch name that shardwise uses, and every patch. Nothing else touches torch's internals.

`tests/test_torch_internals.py` fails when one of them changes, or when one is used outside this package.
"""

from shardwise._torch.required import check_torch

check_torch()
