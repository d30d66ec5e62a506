"""This module has `check_rule`, which compares a kernel under its rule with the same kernel on whole tensors."""

import pickle
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.planning import plans_made
from shardwise._dispatch.gather import no_gather
from shardwise._errors import ShardError
from shardwise._ops.spatial.custom_padding import paddings_planned
from shardwise._runtime.start import mesh_for
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise.testing._checking import SPLITS, as_call, raise_first_difference, run
from shardwise.testing._recording import Recording, first_difference
from shardwise.testing._splits import split
from shardwise.testing._worker import pickled_by_value, without_tf32

TensorDim = tuple[int, int]
"""This is the number of a tensor among the inputs, and one of its dims."""


def check_rule(
    kernel: Callable[..., Any],
    inputs: Any,
    *,
    ranks: int = 3,
    tolerance: float | None = None,
    timeout: float | None = 300,
) -> list[TensorDim]:
    """Raise AssertionError unless a kernel that has a rule gives one process's values, writes and gradients.

    `kernel` is what was given to `rule`, a module of such a class, or any function that calls one. Each dim of each
    tensor in `inputs` is split in turn: evenly, unevenly, and with an empty piece. The other arguments are as for
    `check`.

    The result lists the splits that ran without a gather, each as a tensor's position in `inputs` and a dim. The check
    also fails if there is none.
    """
    kernel = kernel.apply if isinstance(kernel, type) and issubclass(kernel, torch.autograd.Function) else kernel
    # A rank unpickles this after `init`, since an alias of `apply` from before the first mesh may miss its rule.
    found = run(_on_rank, pickled_by_value((kernel, inputs)), tolerance, ranks=ranks, timeout=timeout)
    raise_first_difference([difference for difference, _, _ in found])
    _, places, refusals = found[0]
    if not places:
        cause = refusals[0] if refusals else "No kernel with a rule was called on a split tensor."
        raise AssertionError(f"No split of the inputs runs by a rule. {cause}")
    return places


def _on_rank(job: bytes, tolerance: float | None) -> tuple[str, list[TensorDim], list[str]]:
    """Return the first difference, the splits that ran on pieces, and the reasons why the others did not."""
    without_tf32()
    kernel, inputs = pickle.loads(job)
    mesh = mesh_for("check_rule", None)
    kernel = kernel.to(mesh.device_type) if isinstance(kernel, torch.nn.Module) else kernel
    inputs = map_leaves(lambda x, _: x.detach().to(mesh.device_type), inputs)
    tensors = leaves_of(inputs)

    def record(place: TensorDim | None, kind: str, with_gradients: bool) -> Recording:
        def leaf(x: Tensor, _: Any) -> Tensor:
            x = split(x, mesh, place[1], kind) if place and x is tensors[place[0]] else x.clone()
            return x.requires_grad_(with_gradients and (x.is_floating_point() or x.is_complex()))

        torch.manual_seed(0)
        return Recording.of(kernel, *as_call(map_leaves(leaf, inputs)), needs_result=False)

    try:
        want, with_gradients = record(None, "", True), True
    except RuntimeError:  # the kernel has no backward
        want, with_gradients = record(None, "", False), False
    differences, places, refusals = [], [], []
    candidates = [(i, dim) for i, x in enumerate(tensors) for dim, size in enumerate(x.shape) if size > 1]
    for place, (name, kind) in product(candidates, SPLITS.items()):
        before = plans_made() + paddings_planned()
        try:
            with no_gather():
                difference = first_difference(record(place, kind, with_gradients), want, tolerance)
        except ShardError as error:
            if not str(error).startswith("Inside no_gather(): "):
                raise
            refusals.append(str(error).removeprefix("Inside no_gather(): "))
            continue
        if difference:
            differences.append(f"With {name} pieces along dim {place[1]} of tensor {place[0]}, {difference}")
        if plans_made() + paddings_planned() > before and place not in places:
            places.append(place)
    return differences[0] if differences else "", places, refusals
