"""A volume segmenter from MONAI, and a Fourier neural operator from neuraloperator."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.models.case import Case
from tests.models.cases.steps import regress

VOLUME = (64, 16, 8)


def _segmenter() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(spatial_dims=3, in_channels=1, out_channels=3, channels=(4, 8), strides=(2,), num_res_units=1)


def _segment(model: nn.Module, volume: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(volume)
    return logits, F.cross_entropy(logits, target)


def _fno() -> nn.Module:
    from neuralop.models import FNO

    return FNO(n_modes=(12, 8), in_channels=2, out_channels=1, hidden_channels=8, n_layers=1)


CASES = [
    Case(
        "unet3d",
        "MONAI's 3-D residual `UNet` with instance norms; one volume of 64 x 16 x 8",
        build=_segmenter,
        inputs=lambda: {"volume": torch.randn(1, 1, *VOLUME), "target": torch.randn(1, 3, *VOLUME).softmax(1)},
        dims={"volume": (2, 3), "target": (2, 3)},
        step=_segment,
        needs=("monai",),
    ),
    Case(
        "fno",
        "neuraloperator `FNO` with a grid embedding; 2 fields of 64 x 32",
        build=_fno,
        inputs=lambda: {"x": torch.randn(2, 2, 64, 32), "target": torch.randn(2, 1, 64, 32)},
        dims={"x": (2, 3), "target": (2, 3)},
        step=regress,
        needs=("neuralop.models",),
        float32_inside="The spectrum, and its inverse transform",
        gathers={"aten.copy_.default": "The model writes the modes that it keeps into a plain `torch.zeros`."},
    ),
]
