"""One training step of a case, whole or split, and the tensors that it leaves."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import shardwise
from shardwise.testing._worker import rank_device, without_tf32
from tests.models.case import Case


def model_of(case: Case, double: bool = True) -> nn.Module:
    """Like the inputs, it is drawn on the CPU, so that ranks with and without GPUs get the same."""
    without_tf32()
    torch.manual_seed(0)
    model = case.build().train(case.training).to(rank_device())
    if double:
        for weight in model.double().parameters():
            if weight.is_complex():  # `double()` passes these by
                weight.data = weight.data.to(torch.complex128)
    return model


def inputs_of(case: Case, double: bool = True) -> dict[str, Tensor]:
    torch.manual_seed(1)
    inputs = {name: x.to(rank_device()) for name, x in case.inputs().items()}
    return {
        name: (x.double() if double else x).requires_grad_() if x.is_floating_point() else x
        for name, x in inputs.items()
    }


def step_of(case: Case, mode: str) -> Callable[..., tuple[Tensor, Tensor]]:
    if mode == "eager":
        return case.step
    options: dict[str, Any] | None = {"cpp.simdlen": 1} if mode == "inductor" and not case.vector_kernels else None
    return torch.compile(case.step, fullgraph=True, backend=mode, options=options)


def outcome(model: nn.Module, inputs: Mapping[str, Tensor], output: Tensor, loss: Tensor) -> dict[str, Tensor]:
    """All that is compared, after backward. Only the output and the inputs' gradients may be split."""

    def gradient(x: Tensor) -> Tensor:
        return torch.zeros_like(x) if x.grad is None else x.grad

    found = {
        "output": shardwise.full(output),
        "loss": loss,
        **{f"gradient of input {name}": shardwise.full(gradient(x)) for name, x in inputs.items() if x.requires_grad},
        **{f"gradient of {name}": gradient(p) for name, p in model.named_parameters()},
        **{f"buffer {name}": buffer for name, buffer in model.named_buffers()},
    }
    return {name: x.detach().cpu() for name, x in found.items()}
