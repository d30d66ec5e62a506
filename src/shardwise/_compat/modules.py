"""The insides of `nn.Module`."""

from typing import Any

import torch


def weights_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of parameters. A plain tensor that is put there stands in for one.

    `torch.func.functional_call` does the same for one module, but can only call its `forward`.
    """
    return module._parameters
