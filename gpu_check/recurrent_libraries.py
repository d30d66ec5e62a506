"""The layers of flash-linear-attention and mamba_ssm on their real kernels, wherever those are installed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardwise
from gpu_check.compare import Function, _outcome, _rms, autocast
from shardwise.testing._splits import split

WIDTH, DOCUMENTS = 256, (0, 70, 71, 300, 517)
BOUNDS = {"float32": 1e-2, "bfloat16": 5e-2}
"""Of each tensor's size. The kernels take no float64 to measure their own error by, and multiply in TF32."""


def against_one_process(
    build: Callable[[], nn.Module], shape: tuple[int, ...], dim: int, mesh: DeviceMesh, precision: str
) -> float:
    """Compare a step on an input that is split along `dim` with the same kernels in one process."""

    def model() -> nn.Module:
        torch.manual_seed(0)
        return build().to(mesh.device_type)

    whole = model()
    x, mixed = torch.randn(shape, device=mesh.device_type), autocast(mesh, precision)
    want, errors = _outcome(whole, [x], mixed), dict[str, float]()
    for pieces in ("empty", "filled"):
        with shardwise.no_gather():
            got = _outcome(shardwise.sync(model()), [split(x, mesh, dim, pieces)], mixed)
        errors |= {f"with {pieces} pieces, {k}": _rms(got[k] - y) / (_rms(y) or 1.0) for k, y in want.items()}
    for where, error in errors.items():
        assert error <= BOUNDS[precision], f"{where} is off by {error:.1e} of its size"
    return max(errors.values()) / BOUNDS[precision]


@dataclass(frozen=True)
class Layer:
    """A check of one forward and backward pass of a library's layer, against the same kernels in one process."""

    name: str
    options: Mapping[str, Any]
    packed_by: str = ""
    """The argument that tells the layer where documents start, if it is given any."""

    def __call__(self, mesh: DeviceMesh, precision: str) -> float:
        module, _, kind = self.name.rpartition(".")
        needed = ["mamba_ssm", "causal_conv1d"] if module == "mamba_ssm" else ["fla"]
        if mesh.device_type != "cuda" or not all(map(find_spec, needed)):
            raise SkipTest(f"it needs a GPU and {' and '.join(needed)}")
        if kind == "DeltaNet" and precision == "float32":
            raise SkipTest("its kernel takes half precision only")
        build, shape = partial(getattr(import_module(module), kind), **self.options), (1, DOCUMENTS[-1], WIDTH)
        return against_one_process(lambda: Function(self._run, build()), shape, 1, mesh, precision)

    def _run(self, layer: nn.Module, x: Tensor) -> Tensor:
        bounds = torch.tensor(DOCUMENTS, dtype=torch.int32, device=x.device)
        documents = {"cu_seqlens": bounds, "seq_idx": torch.repeat_interleave(bounds.diff())[None].int()}
        result = layer(x, **{name: value for name, value in documents.items() if name == self.packed_by})
        return result[0] if isinstance(result, tuple) else result


_FLA = {"hidden_size": WIDTH, "num_heads": 4}
_DELTA = {**_FLA, "head_dim": 64, "expand_v": 1}
_MAMBA2 = {"d_model": WIDTH, "d_state": 64, "chunk_size": 64}

RECURRENT_LIBRARIES = {
    "fla Gated DeltaNet": Layer("fla.layers.GatedDeltaNet", {**_DELTA, "num_v_heads": 8}),
    "fla Gated DeltaNet, packed": Layer("fla.layers.GatedDeltaNet", _DELTA, "cu_seqlens"),
    "fla KDA": Layer("fla.layers.KimiDeltaAttention", _DELTA),
    "fla DeltaNet": Layer("fla.layers.DeltaNet", _FLA),
    "fla GLA": Layer("fla.layers.GatedLinearAttention", _FLA),
    "fla retention, packed": Layer("fla.layers.MultiScaleRetention", _FLA, "cu_seqlens"),
    "mamba_ssm Mamba": Layer("mamba_ssm.Mamba", {"d_model": WIDTH}),
    "mamba_ssm Mamba2": Layer("mamba_ssm.Mamba2", _MAMBA2),
    "mamba_ssm Mamba2, packed": Layer("mamba_ssm.Mamba2", {**_MAMBA2, "ngroups": 2}, "seq_idx"),
}
