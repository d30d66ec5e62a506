"""What differs between the supported versions of torch. `docs/versions.md` has the table for users."""

import torch

SUPPORTED = "torch>=2.11,<2.17"


def before(version: str) -> bool:
    """Whether torch is older than a release such as "2.13". Its nightly and vendor builds count as that release."""
    own, other = (tuple(map(int, text.split(".")[:2])) for text in (torch.__version__, version))
    return own < other


def refuse_old_torch() -> None:
    """A newer torch than we know is let in. `patches.py` refuses the features whose private names it has dropped."""
    if before("2.11"):
        raise ImportError(
            f'shardwise does not run on torch {torch.__version__}. Install a newer one: pip install "{SUPPORTED}"',
            name="shardwise",
        )
