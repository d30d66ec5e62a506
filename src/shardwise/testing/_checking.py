"""This module has `run`, which calls a function on new local ranks, and `check`, which compares with one process."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise._api.batches import shard
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.local_map import NO_SPLIT_ARGUMENT
from shardwise._api.rule import RULE_CALLS, add_rule
from shardwise._api.split.models import is_split
from shardwise._dispatch.gather import without_gather_warnings
from shardwise._errors import ShardError
from shardwise._ops.random.keys import exact_random
from shardwise._runtime.start import init, mesh_for
from shardwise._runtime.sync import sync
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.placements import Dim, placements_for
from shardwise._tensor.scope import SCOPE
from shardwise.testing._costs import Measured, Report, measure
from shardwise.testing._pool import RankPool
from shardwise.testing._recording import Recording, first_difference
from shardwise.testing._splits import Kind, sizes_for
from shardwise.testing._thresholds import as_at_real_sizes, thresholds
from shardwise.testing._worker import pickled_by_value, without_tf32

Result = TypeVar("Result")
SPLITS = {"even": "chunk", "ragged": "filled", "empty": "empty"}
"""This has the name in messages of each way to cut the inputs, with its kind for `sizes_for`."""


def run(
    function: Callable[..., Result], *args: Any, ranks: int | Sequence[int] = 2, timeout: float | None = 120
) -> list[Result]:
    """Call `function(*args)` on new local ranks, after `init(ranks)`, and return the results in rank order.

    If a rank raises, dies or is still busy after `timeout` seconds, `RankError` has every rank's traceback or stack.
    """
    with RankPool(ranks if isinstance(ranks, int) else math.prod(ranks)) as pool:
        return pool.run(_after_init, ranks, function, args, _picklable_rules(), timeout=timeout)


def _picklable_rules() -> list[tuple[Any, KernelRule | None]]:
    """Return the user's rules that can be sent to the ranks.

    A kernel that cannot be pickled is no part of the job either, unless the ranks import it, and with it its rule.
    """
    found = []
    for given in RULE_CALLS:
        with suppress(pickle.PicklingError, TypeError, RuntimeError):
            pickled_by_value(given)
            found.append(given)
    return found


def _after_init(
    ranks: int | Sequence[int],
    function: Callable[..., Result],
    args: Sequence[Any],
    rules: list[tuple[Any, KernelRule | None]],
) -> Result:
    init(ranks)
    for target, rule in rules:
        add_rule(target, rule)
    return function(*args)


def check(
    model: Callable[..., Any],
    inputs: Any,
    dim: Dim,
    *,
    ranks: int | Sequence[int] = 3,
    tolerance: float | None = None,
    timeout: float | None = 300,
) -> Report:
    """Compare a model's results, gradients and buffers on new local ranks with those of one process.

    The inputs are split evenly, unevenly, and with an empty piece. Each split runs twice, the second time with the
    methods that shardwise has for large tensors. If anything differs, an AssertionError names the first module that
    does. Otherwise the result is a report of each module's memory, work and traffic, beside those of one process.

    Args:
        model: A module or a function. If the real job passes it to `split`, do so here too.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        dim: How to split the inputs, as for `shard`.
        ranks: The number of ranks, or the shape of their mesh.
        tolerance: The error that is allowed, relative to each tensor's largest value. The default depends on the dtype.
        timeout: The seconds after which a rank counts as hung.
    """
    if not leaves_of(inputs):
        raise ValueError(f"check found no tensor to split in a {type(inputs).__name__}.")
    found = run(_on_rank, pickled_by_value((model, inputs)), dim, tolerance, ranks=ranks, timeout=timeout)
    raise_first_difference([own.difference for own in found])
    return Report.of(found[0].whole, [own.split for own in found])


def raise_first_difference(by_rank: Sequence[str]) -> None:
    """Raise the difference from one process that the lowest rank has found, if any has."""
    for rank, difference in enumerate(by_rank):
        if difference:
            raise AssertionError(f"{difference}\n(as rank {rank} saw it)")


class _CheckResult(NamedTuple):
    """One rank reports the first difference, or "", and the costs of one process and of its own split run."""

    difference: str
    whole: Measured
    split: Measured


def _on_rank(job: bytes, dim: Dim, tolerance: float | None) -> _CheckResult:
    """Compare and measure on one rank. `job` is the pickled model and inputs, so that each run gets fresh copies."""
    difference, whole = _compare(job, dim, tolerance), _run_whole(measure, job, dim)
    with _at_real_sizes(job, dim):
        return _CheckResult(difference, whole, _run(measure, job, dim, SPLITS["even"]))


def _compare(job: bytes, dim: Dim, tolerance: float | None) -> str:
    """Return the first difference from one process, or "". Every rank runs all splits, as its peers need it to."""
    without_tf32()
    want, differences = _run_whole(Recording.of, job, dim), []
    for path, sizes in (("", nullcontext()), (" and the methods for real sizes", _at_real_sizes(job, dim))):
        with sizes:
            for name, kind in SPLITS.items():
                if difference := first_difference(_run(Recording.of, job, dim, kind), want, tolerance):
                    differences.append(f"With {name} pieces{path}, {difference}")
    return differences[0] if differences else ""


@contextmanager
def _at_real_sizes(job: bytes, dim: Dim) -> Iterator[None]:
    """Lower the size thresholds, so that the job's inputs take the paths of large ones.

    Gathers do not warn meanwhile, since some tensors count as large that would stay small at any size.
    """
    lead = leaves_of(_split(pickle.loads(job)[1], dim, SPLITS["even"]), ShardTensor)[0]
    positions = math.prod(split.total for split in lead._spec.layout.splits)
    torch.compiler.reset()
    with thresholds(**as_at_real_sizes(positions)), without_gather_warnings():
        yield


def _run_whole(step: Callable[[Any, Any, Any], Result], job: bytes, dim: Dim) -> Result:
    """Run `step` as one process. A `local_map` with a halo needs a split tensor, and gets one piece with all rows."""
    try:
        return _run(step, job, dim, None)
    except ShardError as error:
        if str(error) != NO_SPLIT_ARGUMENT:
            raise
    return _run(step, job, dim, lambda total, count: [total] + [0] * (count - 1))


def as_call(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Return the arguments and keyword arguments that a tensor, a tuple or a dict of inputs stands for."""
    if isinstance(inputs, Mapping):
        return (), inputs
    return (inputs,) if isinstance(inputs, Tensor) else inputs, {}


def _run(step: Callable[[Any, Any, Any], Result], job: bytes, dim: Dim, kind: Kind | None) -> Result:
    """Run `step` on fresh copies of the model and its inputs, which are split unless `kind` is None."""
    model, inputs = pickle.loads(job)
    args, kwargs = as_call(_split(inputs, dim, kind))
    model = model.to(mesh_for("check", None).device_type) if isinstance(model, torch.nn.Module) else model
    if kind and isinstance(model, torch.nn.Module) and is_split(model):  # a copy has lost its buckets
        sync(model)
    torch.manual_seed(0)
    with exact_random() if kind else _as_one_process():
        return step(model, args, kwargs)


@contextmanager
def _as_one_process() -> Iterator[None]:
    """Have a model that `split` has wrapped leave its inputs whole, as it does when another such model calls it."""
    before, SCOPE.in_model = SCOPE.in_model, True
    try:
        yield
    finally:
        SCOPE.in_model = before


def _split(inputs: Any, dim: Dim, kind: Kind | None) -> Any:
    mesh, alone = mesh_for("check", None), isinstance(inputs, Tensor)

    def leaf(x: Tensor, dim: Dim) -> Tensor:
        x = x.detach().to(mesh.device_type)
        dims = [getattr(placement, "dim", None) for placement in placements_for(dim, mesh)]
        if kind and (alone or all(d is None or -x.ndim <= d < x.ndim for d in dims)):
            dims = [d if d is None or not -x.ndim <= d < 0 else d + x.ndim for d in dims]
            axes = {d: [axis for axis, same in enumerate(dims) if same == d] for d in dims if d is not None}
            sizes: dict[int | str, list[int]] = {
                on[0]: sizes_for(x.shape[d], math.prod(map(mesh.size, on)), kind) for d, on in axes.items()
            }
            x = shard(x, tuple(dims), sizes=sizes)
        return x.requires_grad_(x.is_floating_point() or x.is_complex())

    inputs = map_leaves(leaf, inputs, dim)
    if kind and not leaves_of(inputs, ShardTensor):
        raise ValueError(f"check has nothing to compare, since dim={dim!r} splits none of the inputs.")
    return inputs
