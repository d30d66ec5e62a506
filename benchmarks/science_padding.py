"""PhysicsNeMo's DLWP-HEALPix, which pads each of its twelve faces with the rims of others before every convolution."""

from typing import Any

import torch
from torch import Tensor

from .science import Case

_LAYERS = "physicsnemo.models.dlwp_healpix.layers"


def dlwp_healpix(quick: bool, channels_last: bool = False) -> tuple[Any, list[Tensor]]:
    """The recurrent U-Net, with ConvNeXt blocks at three levels. It forecasts two times from two, after a warm-up."""
    from omegaconf import DictConfig
    from physicsnemo.models.dlwp_healpix import HEALPixRecUNet

    side, channels = (16, [4, 4, 4]) if quick else (64, [16, 32, 48])

    def layer(name: str, **settings: Any) -> dict[str, Any]:
        return {"_target_": f"{_LAYERS}.{name}", **settings}

    gelu = {"_target_": "torch.nn.GELU"}
    both = {"conv_block": layer("ConvNeXtBlock", activation=gelu), "_recursive_": False}
    encoder = layer("UNetEncoder", down_sampling_block=layer("HEALPixAvgPool"), n_channels=channels, **both)
    decoder = layer(
        "UNetDecoder",
        up_sampling_block=layer("TransposedConvUpsample", activation=gelu),
        recurrent_block=layer("ConvGRUBlock"),
        output_layer=layer("BasicConvBlock", kernel_size=1),
        n_channels=channels[::-1],
        **both,
    )
    model = HEALPixRecUNet(
        DictConfig({**encoder, "dilations": [1, 2, 4]}),
        DictConfig({**decoder, "dilations": [4, 2, 1]}),
        input_channels=3,
        output_channels=3,
        n_constants=2,
        decoder_input_channels=1,
        input_time_dim=2,
        output_time_dim=2,
        enable_nhwc=channels_last,
    )
    return model, [torch.randn(*dims, side, side) for dims in ((1, 12, 4, 3), (1, 12, 4, 1), (12, 2))]


def _loss(model: Any, *inputs: Tensor) -> Tensor:
    return model(list(inputs)).square().mean()


CASES = [
    Case("DLWP-HEALPix, by rows", "physicsnemo", dlwp_healpix, dim=-2, run=_loss),
    Case("DLWP-HEALPix, by faces", "physicsnemo", dlwp_healpix, dim=1, run=_loss),
]
