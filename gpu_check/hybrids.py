"""Transformers' hybrid models. On a GPU they call flash-linear-attention, mamba_ssm and causal-conv1d if installed."""

import copy
from functools import partial
from importlib.util import find_spec
from unittest import SkipTest

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardwise
from benchmarks.hybrid_models import VOCABULARY, build
from gpu_check.compare import autocast
from shardwise.testing._thresholds import thresholds

TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}
"""Relative to the norm of all gradients. The libraries' Triton kernels multiply float32 as TF32."""
METHODS = {"exchanging heads": 2**40, "passing states": 0}


def _gradients(model: nn.Module, tokens: Tensor, mesh: DeviceMesh, precision: str) -> Tensor:
    with autocast(mesh, precision):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def _check(name: str, threshold: int, mesh: DeviceMesh, precision: str) -> float:
    if not find_spec("transformers"):
        raise SkipTest("Transformers is not installed")
    model = build(name).to(mesh.device_type)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # a slow decay, so that the state that enters a piece matters
            weight.detach().fill_(-4)
    tokens = torch.randint(3, VOCABULARY, (2, 150)).to(mesh.device_type)
    with thresholds(PASSING_FROM=threshold), shardwise.no_gather():
        found = _gradients(shardwise.split(copy.deepcopy(model), 1, mesh), tokens, mesh, precision)
    want = _gradients(model, tokens, mesh, precision)
    share = float((found - want).norm() / want.norm()) / TOLERANCE[precision]
    assert share <= 1, f"the gradients are off by {share * TOLERANCE[precision]:.1e} of their norm"
    return share


HYBRIDS = {
    f"{name}, {method}": partial(_check, name, threshold)
    for name in ("Qwen3_5", "KimiLinear", "Mamba2")
    for method, threshold in METHODS.items()
} | {"Jamba, exchanging channels": partial(_check, "Jamba", 0)}
