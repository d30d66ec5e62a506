"""Running a function on new local ranks, and comparing a split run with one process."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise._api.batches import shard
from shardwise._api.dims import Dim, placements_for
from shardwise._api.nests import leaves_of, mapped
from shardwise._api.start import init, mesh_for
from shardwise._ops.random.keys import exact_random
from shardwise._tensor.core import ShardTensor

from .pool import RankPool
from .recording import Recording, first_difference
from .splits import sizes_for
from .worker import pickled_by_value, without_tf32

Result = TypeVar("Result")
SPLITS = {"even": "chunk", "ragged": "filled", "empty": "empty"}


def run(
    function: Callable[..., Result], *args: Any, ranks: int | Sequence[int] = 2, timeout: float | None = 120
) -> list[Result]:
    """Call `function(*args)` on new local ranks, after `init(ranks)`, and return the results in rank order.

    If a rank raises, dies or is still busy after `timeout` seconds, `RankError` has every rank's traceback or stack.
    """
    with RankPool(ranks if isinstance(ranks, int) else math.prod(ranks)) as pool:
        return pool.run(_after_init, ranks, function, args, timeout=timeout)


def _after_init(ranks: int | Sequence[int], function: Callable[..., Result], args: Sequence[Any]) -> Result:
    init(ranks)
    return function(*args)


def check(
    model: Callable[..., Any],
    inputs: Any,
    dim: Dim,
    *,
    ranks: int | Sequence[int] = 3,
    tolerance: float | None = None,
    timeout: float | None = 300,
) -> None:
    """Raise AssertionError unless a module or function gives one process's values, gradients and buffers.

    `inputs` is a tensor, a tuple of arguments or a dict of keyword arguments, split as `shard` would along `dim`:
    evenly, raggedly, and with an empty piece. `tolerance` is relative to each tensor's largest value.
    """
    if not leaves_of(inputs):
        raise ValueError(f"check found no tensor to split in a {type(inputs).__name__}.")
    found = run(_compare, pickled_by_value((model, inputs)), dim, tolerance, ranks=ranks, timeout=timeout)
    for rank, difference in enumerate(found):
        if difference:
            raise AssertionError(f"{difference}\n(as rank {rank} saw it)")


def _compare(job: bytes, dim: Dim, tolerance: float | None) -> str:
    """Every rank goes through all splits, since the others may have found nothing yet."""
    without_tf32()
    want, differences = _record(job, dim, None), []
    for name, kind in SPLITS.items():
        if difference := first_difference(_record(job, dim, kind), want, tolerance):
            differences.append(f"With {name} pieces, {difference}")
    return differences[0] if differences else ""


def _record(job: bytes, dim: Dim, kind: str | None) -> Recording:
    """On fresh copies, which are split unless `kind` is None."""
    mesh, (model, inputs) = mesh_for("check", None), pickle.loads(job)
    alone = isinstance(inputs, Tensor)

    def leaf(x: Tensor, dim: Dim) -> Tensor:
        x = x.detach().to(mesh.device_type)
        dims = [getattr(placement, "dim", None) for placement in placements_for(dim, mesh)]
        if kind and (alone or all(d is None or -x.ndim <= d < x.ndim for d in dims)):
            dims = [d if d is None or not -x.ndim <= d < 0 else d + x.ndim for d in dims]
            axes = {d: [axis for axis, same in enumerate(dims) if same == d] for d in dims if d is not None}
            sizes = {on[0]: sizes_for(x.shape[d], math.prod(map(mesh.size, on)), kind) for d, on in axes.items()}
            x = shard(x, tuple(dims), sizes=sizes)  # type: ignore[arg-type]
        return x.requires_grad_(x.is_floating_point() or x.is_complex())

    inputs = mapped(leaf, inputs, dim)
    if kind and not leaves_of(inputs, ShardTensor):
        raise ValueError(f"check has nothing to compare, since dim={dim!r} splits none of the inputs.")
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else ((inputs,) if alone else inputs, {})
    model = model.to(mesh.device_type) if isinstance(model, torch.nn.Module) else model
    torch.manual_seed(0)
    with exact_random() if kind else nullcontext():
        return Recording.of(model, args, kwargs)
