"""Checks that the ranks split the same inputs, and raise the same errors.

An input's shapes and dtypes go into the call log. A few of its values go to the job's store, where each rank compares
its own with those of the first rank to come. They are not hashed, since each GPU may have rounded in its own way.
"""

import threading
from collections import deque
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.call_log import ERROR, INPUT, CallLog, LogEntry
from shardwise._comm.diagnosis import SAME_DATA, diverged
from shardwise._comm.groups import MESHES, communicator_of
from shardwise._comm.watchdog import Watchdog, watchdog
from shardwise._graph.library import graph_call
from shardwise._graph.multi_step_op import MultiStepOp, run_multi_step
from shardwise._layout import MeshInfo, Split
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.device_cache import device_cache, is_capturing
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.tracing import is_traced
from shardwise._torch.transforms import are_functorch_transforms_active

SAMPLED_VALUES = 1024

Cuts = Sequence[Split]
"""These say where inputs are cut. They are unknown, and so empty, in a graph, so they must not go into the log."""

_CPU, _GPU = torch.device("cpu"), torch.device("cuda")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint(NamedTuple):
    """The part of a tensor or array that the ranks compare."""

    description: str
    """The dtype and shape in words, which must be equal on all ranks."""
    values: bytes = b""
    """A few values of `dtype`, which must be equal up to rounding."""
    dtype: torch.dtype = torch.uint8

    @staticmethod
    def of(x: Tensor) -> "Fingerprint":
        """Return the fingerprint of a tensor on the CPU."""
        return Fingerprint(_described(x), _sampled(x).numpy().tobytes(), x.dtype)

    def has_values_of(self, other: "Fingerprint") -> bool:
        """Whether the sampled values are equal up to rounding, which is measured against their spread."""
        if self.values == other.values or not (self.values and other.values):
            return True
        if not (self.dtype.is_floating_point or self.dtype.is_complex) or len(self.values) != len(other.values):
            return False
        with disable_current_modes():
            ours, theirs = (torch.frombuffer(bytearray(x.values), dtype=self.dtype.to_real()) for x in (self, other))
            ours, theirs, eps = ours.double(), theirs.double(), torch.finfo(self.dtype).eps
            finite = ours.isfinite()
            if not finite.equal(theirs.isfinite()) or not finite.any():
                return finite.equal(theirs.isfinite())
            ours, gap = ours[finite], (ours - theirs)[finite]
            return bool(gap.square().mean().sqrt() <= 1e-3 * ours.std(correction=0) + eps * ours.abs().mean())


def _described(x: Tensor) -> str:
    return f"{x.dtype}{list(x.shape)}".removeprefix("torch.")


def _sampled(x: Tensor) -> Tensor:
    """Return some elements of `x` as bytes on its device, or none if its values cannot be read."""
    with disable_current_modes():
        if x.is_meta or x.layout is not torch.strided or not x.numel():
            return torch.empty(0, dtype=torch.uint8, device=_CPU)
        x = without_lazy_signs(waited(x).detach().as_subclass(Tensor))
        # `take` lacks kernels for the rarer dtypes.
        return x.view(_INTEGERS.get(x.itemsize, x.dtype)).take(sampled_places(x.numel(), x.device)).view(torch.uint8)


@device_cache(maxsize=64)
def sampled_places(count: int, device: torch.device) -> Tensor:
    """Return up to `SAMPLED_VALUES` indices below `count`.

    They are multiples of the golden ratio, which are spread evenly and fall in step with no dim's size.
    """
    if count <= SAMPLED_VALUES:
        return torch.arange(count, device=device)
    return (torch.arange(SAMPLED_VALUES, dtype=torch.float64, device=device) * (5**0.5 - 1) / 2 % 1 * count).long()


def _watchdog_for(mesh: MeshInfo) -> Watchdog | None:
    """Return the watchdog if the ranks of `mesh` must come to this point in one order.

    They need not in other threads, in backward, or while a CUDA graph is captured.
    """
    check = watchdog() if len(mesh.ranks) > 1 else None
    is_in_order = check and check.thread == threading.get_ident() and current_autograd_node() is None
    return check if is_in_order and not is_capturing(_GPU) else None


def _logs_of(mesh: MeshInfo) -> list[CallLog]:
    """Return the call log of the whole mesh, and then those of its axes, whose collectives must stop too."""
    groups = [mesh.axes, *((axis,) for axis in mesh.axes if 1 < mesh.shape[axis] < len(mesh.ranks))]
    return [communicator_of(mesh, axes, _CPU).log for axes in groups]


def _log_input(mesh: MeshInfo, caller: str, descriptions: Sequence[str]) -> tuple[str, LogEntry]:
    """Enter an input in the logs. Returns the name of the store's sequence for its values, and the entry."""
    what = ", ".join(descriptions)
    whole, *others = _logs_of(mesh)
    entry = whole.add((INPUT, what), text=f"{caller} of {what:.300}")
    for log in others:
        log.add(entry.label, text=entry.text, at=entry.place)
    return f"inputs/{whole.name}", entry


def _compare(check: Watchdog, sequence: str, entry: LogEntry, own: Sequence[Fingerprint], cuts: Cuts) -> None:
    rank, first, (theirs, their_cuts) = check.compare_with_first(sequence, entry, (own, cuts))
    for pair in zip(cuts, their_cuts, strict=False):
        if pair[0] != pair[1]:
            lines = {
                by: f"{call.description} on dim {split.dim} in {list(split.sizes)} at {call.place}"
                for by, call, split in zip((check.rank, rank), (entry, first), pair, strict=True)
            }
            raise check.fail(diverged("they cut a tensor differently", lines, "Give all ranks the same dim and sizes."))
    for ours, other in zip(own, theirs, strict=True):
        if not ours.has_values_of(other):
            lines = {check.rank: f"{entry.description} at {entry.place}", rank: f"{first.description} at {first.place}"}
            raise check.fail(
                diverged(f"they got different data, with other values in {ours.description}", lines, SAME_DATA)
            )


class _PendingInput(NamedTuple):
    """An input that is still to be compared, since its samples may be on their way from a GPU to the host."""

    sequence: str
    entry: LogEntry
    fingerprints: list[Fingerprint]
    samples: list[Tensor]
    done: torch.Event | None
    cuts: Cuts = ()


@lru_cache(maxsize=1)
def _queue_of(check: Watchdog) -> deque[_PendingInput]:
    check.at_end.append(partial(_compare_arrived, check, True))
    return deque()


def _compare_arrived(check: Watchdog, waits: bool = False) -> None:
    """Compare the pending inputs whose samples have arrived, in order, or with `waits` all of them."""
    queue = _queue_of(check)
    while queue and (waits or queue[0].done is None or queue[0].done.query()):
        sequence, entry, fingerprints, samples, done, cuts = queue.popleft()
        if done is not None:
            done.synchronize()
        for i, sample in enumerate(samples):
            fingerprints[i] = fingerprints[i]._replace(values=sample.numpy().tobytes())
        _compare(check, sequence, entry, fingerprints, cuts)


def require_same(mesh: MeshInfo, caller: str, fingerprints: Sequence[Fingerprint]) -> None:
    """Have every rank raise, here or at its next collective, unless all of `mesh` pass the same. No rank waits."""
    if fingerprints and (check := _watchdog_for(mesh)):
        entered = _log_input(mesh, caller, [found.description for found in fingerprints])
        _queue_of(check).append(_PendingInput(*entered, list(fingerprints), [], None))
        _compare_arrived(check)


def _require_same_tensors(
    mesh: MeshInfo, caller: str, cuts: Cuts, tensors: list[Tensor], numbers: list[int]
) -> list[Tensor]:
    """Log the tensors and compare them. Values on a GPU are copied without a wait, and compared at a later call."""
    if check := _watchdog_for(mesh):
        fingerprints = [Fingerprint(_described(x), b"", x.dtype) for x in tensors]
        entered = _log_input(mesh, caller, [found.description for found in fingerprints])
        samples, done = _to_host([] if are_functorch_transforms_active() else [_sampled(x) for x in tensors])
        _queue_of(check).append(_PendingInput(*entered, fingerprints, samples, done, cuts))
        _compare_arrived(check)
    return _no_result(tensors, numbers) if numbers else []


def _to_host(samples: list[Tensor]) -> tuple[list[Tensor], torch.Event | None]:
    if all(x.is_cpu for x in samples):
        return samples, None
    with disable_current_modes():
        return [x.to(_CPU, non_blocking=True) for x in samples], torch.accelerator.current_stream().record_event()


def _no_result(tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """Return a placeholder, since a call in a graph needs some result."""
    return [tensors[0].new_empty(numbers)]


@graph_call
def require_same_tensors(key: str, caller: str, tensors: Sequence[Tensor], cuts: Cuts = ()) -> None:
    """Apply `require_same` to those of `tensors` that each rank has whole, in eager code or in a graph."""
    mesh, plain = MESHES[key], [x for x in tensors if not hasattr(x, "placements")]
    if len(mesh.ranks) == 1 or not plain:
        return
    if any(map(is_traced, plain)):
        run = partial(_require_same_tensors, mesh, caller, ())
        run_multi_step("check", MultiStepOp(run, _no_result), [x.detach() for x in plain], [1])
    else:
        _require_same_tensors(mesh, caller, cuts, plain, [])


def share_error(mesh: MeshInfo, error: BaseException) -> None:
    """Enter an error in the logs before it is raised. Unless all ranks of `mesh` do so at this point, all then fail."""
    if not vars(error).get("shardwise_is_shared") and (check := _watchdog_for(mesh)) and not check.failure:
        vars(error)["shardwise_is_shared"] = True
        text = str(error).strip()
        if len(text) > 500:  # the error of a loader's worker holds a traceback, which ends with the cause
            text = f"{text[:250]} ... {text[-250:]}"
        for log in _logs_of(mesh):
            log.add((ERROR, ""), text=f"raised {type(error).__name__}: {text}")
