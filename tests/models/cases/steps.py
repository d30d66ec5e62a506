"""Steps that several cases share."""

import torch.nn.functional as F
from torch import Tensor, nn


def regress(model: nn.Module, target: Tensor, **inputs: Tensor) -> tuple[Tensor, Tensor]:
    output = model(*inputs.values())
    return output, F.mse_loss(output, target)


def classify(model: nn.Module, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(x)
    return logits, F.cross_entropy(logits, labels)
