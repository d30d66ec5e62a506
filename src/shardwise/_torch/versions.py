"""The range of supported versions of torch. `docs/versions.md` tells users what differs between them."""

import torch

SUPPORTED = "torch>=2.11,<2.17"


def before(version: str) -> bool:
    """Return whether torch is older than a release such as "2.13", whose nightly and vendor builds count as it."""
    own, other = (tuple(map(int, text.split(".")[:2])) for text in (torch.__version__, version))
    return own < other


def refuse_old_torch() -> None:
    """Raise ImportError on a torch that is too old.

    A newer torch than we know is let in. `patches.py` refuses the features whose private names it has dropped.
    """
    if before("2.11"):
        raise ImportError(
            f'shardwise does not run on torch {torch.__version__}. Install a newer one: pip install "{SUPPORTED}"',
            name="shardwise",
        )
