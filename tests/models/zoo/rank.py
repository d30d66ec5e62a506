"""What runs on the ranks: one training step of an architecture, in one process or split."""

import gc
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwise
from shardwise._comm.observers import OBSERVERS, Collective, Observer
from shardwise._dispatch.gather import WARNED
from shardwise._stack import place_of
from shardwise._torch.autograd import current_autograd_node
from tests.helpers.activations import activation_peak
from tests.models.sites import short
from tests.models.zoo.architecture import FLOAT64_TOLERANCE, Architecture, Inputs
from tests.models.zoo.results import BACKWARD, Result

CANCELLED = 1e-3
"""A gradient counts as no smaller than this share of the largest, since some are zero but for rounding."""


class Step(NamedTuple):
    tensors: dict[str, Tensor]
    """The loss, the output and the weights' gradients."""
    peak: int


def _seed() -> None:
    torch.manual_seed(0)
    np.random.seed(0)  # SpecAugment and BigBird draw from NumPy


def _prepared(architecture: Architecture, dtype: torch.dtype) -> tuple[nn.Module, Inputs]:
    gc.collect()  # what the last model left would otherwise be freed during the step, and lower its peak
    gc.freeze()  # the next collection need not visit the libraries' objects again
    _seed()
    model = architecture.build().train(architecture.training)
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
    for weight in model.parameters():
        if weight.numel() and weight.min() == weight.max():  # a gate that starts at zero would hide its layers
            weight.detach().add_(0.1 * torch.rand_like(weight))
    inputs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, architecture.inputs())
    return model.double() if dtype is torch.float64 else model, inputs


def _output_and_loss(result: Any) -> tuple[Tensor, Tensor]:
    """The first output with the model's own loss, or else with its mean square."""
    parts = dict(result) if isinstance(result, Mapping) else {"output": result}
    loss = parts.pop("loss", None)
    output = next(x for x in tree_leaves(parts) if isinstance(x, Tensor) and x.is_floating_point())
    return output, output.square().mean() if loss is None else loss.mean()


def _step(model: nn.Module, inputs: Inputs) -> Step:
    weights = dict(model.named_parameters())
    gradients: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in weights.values()}
    tensors: dict[str, Tensor] = {}

    def step() -> None:
        output, loss = _output_and_loss(model(**inputs))
        tensors.update(loss=loss.detach(), output=output.detach())
        loss.backward()

    _seed()
    peak = activation_peak(step, weights.values(), gradients)
    return Step(tensors | {f"gradient of {name}": gradients[weight] for name, weight in weights.items()}, peak)


def write_reference(architecture: Architecture, dtype: torch.dtype, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        step = _step(*_prepared(architecture, dtype))
    if unusable := [name for name, x in step.tensors.items() if not x.isfinite().all()]:
        raise ValueError(f"The {unusable[0]} is not finite in one process, so it proves nothing.")
    if not any(x.any() for name, x in step.tensors.items() if name.startswith("gradient")):
        raise ValueError("All gradients are zero in one process, so they prove nothing.")
    torch.save(tuple(step), path)


def run_split(architecture: Architecture, dtype: torch.dtype, reference: Path) -> Result:
    model, inputs = _prepared(architecture, dtype)
    shardwise.split(model, architecture.dim)
    WARNED.clear()  # models share lines, and each line warns once
    began = time.process_time()
    with warnings.catch_warnings(record=True, action="always") as caught, _listening() as listener:
        found = _step(model, inputs)
    seconds = time.process_time() - began

    expected = Step(*torch.load(reference, mmap=True))
    errors = _errors({name: shardwise.full(x) for name, x in found.tensors.items()}, expected.tensors)
    allowed = architecture.tolerance if dtype is torch.float32 else FLOAT64_TOLERANCE
    faults = [f"{name} is off by {error:.1e}" for name, error in errors.items() if not error <= allowed]
    ours = shardwise.GatherWarning, shardwise.ScalingWarning
    return Result(
        "WRONG" if faults else "right",
        message=f"{len(faults)} of {len(errors)} tensors, first: {faults[0]}" if faults else "",
        details="\n".join(faults),
        peak=found.peak / expected.peak,
        warnings=[str(w.message).replace(w.filename, short(w.filename)) for w in caught if w.category in ours],
        gathers=listener.gathers,
        collectives=listener.collectives,
        error=max(errors.values()),
        seconds=seconds,
    )


def _errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    norms = {name: float(x.double().norm()) for name, x in expected.items()}
    floor = CANCELLED * max(norm for name, norm in norms.items() if name.startswith("gradient"))

    def error(name: str) -> float:
        if found[name].shape != expected[name].shape:
            return torch.inf
        scale = max(norms[name], floor) if name.startswith("gradient") else norms[name]
        return float((found[name] - expected[name]).double().norm() / scale)

    return {name: error(name) for name in expected}


class _Listener(Observer):
    def __init__(self) -> None:
        self.collectives = 0
        self.gathers: dict[str, int] = {}
        """The most bytes that this rank sent for an all-gather, by its line and the op that needed it, if any."""
        self._announced: list[str] = []

    def on_gathers(self, op: str, count: int) -> None:
        self._announced = [op] * count

    def on_collective(self, call: Collective) -> None:
        self.collectives += 1
        if call.kind == "all-gather":
            op = self._announced.pop() if self._announced else "a gather"
            site = f"{op} {BACKWARD}" if current_autograd_node() else f"{op} at {short(place_of(sys._getframe(1)))}"
            self.gathers[site] = max(self.gathers.get(site, 0), call.bytes)


@contextmanager
def _listening() -> Iterator[_Listener]:
    OBSERVERS.append(listener := _Listener())
    try:
        yield listener
    finally:
        OBSERVERS.remove(listener)
