"""The dispatch mode that runs eager code without its data.

Fake tensors would send shardwise down the path for compiled code. Here tensors are plain, and on their real device, but
dataless: a view is taken as usual, and any other op gets its results' shapes from torch's meta kernel. Only small
tensors that follow from known ones are really computed, because step counters and index lists are read by Python.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from shardwise._comm.observers import ACTIVITY
from shardwise._dispatch.call import tensor_arguments
from shardwise._errors import ShardError
from shardwise._tensor.deferred import Deferred
from shardwise._tools.assumptions import Reads, is_true_if_finite, keeping_every_element
from shardwise._tools.memory_tracker import STATE, Allocation, MemoryTracker
from shardwise._tools.sites import Sites
from shardwise._tools.substitutes import KEEPS_EVERY_ELEMENT
from shardwise._tools.workspace import workspace
from shardwise._torch.dispatcher import OpOverload, TorchDispatchMode, tree_leaves, tree_map_only
from shardwise._torch.distributed import fake_work
from shardwise._torch.tensors import forbid_reading, make_dataless, set_version

KNOWN_FLOAT_BYTES, KNOWN_INDEX_BYTES = 1 << 10, 1 << 20
"""Tensors of up to these sizes are really computed."""
INDICES = torch.int32, torch.int64
INDEX_GROWTH = 4
"""A model's own indices, such as a graph's edges, are computed with at any size, and may grow by this factor."""

_READ = torch.ops.aten._local_scalar_dense.default
_FRESH = torch.ops.aten.lift_fresh.default
LAZY_CLONE = torch.ops.aten._lazy_clone.default


def _grouped_product(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """The meta kernel of `_grouped_mm`.

    A matrix has groups of rows or of columns, which end at `offs`. Two matrices give a product for each group.
    """
    groups = () if a.ndim != b.ndim else (len(offs) if a.ndim == 2 else len(a),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1], dtype=out_dtype or a.dtype)


def _statistics(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2))


META_KERNELS: dict[OpOverload, Any] = {
    torch.ops.aten._grouped_mm.default: _grouped_product,
    torch.ops.aten.batch_norm_update_stats.default: _statistics,
    torch.ops.aten.batch_norm_stats.default: _statistics,
    torch.ops.aten.batch_norm_gather_stats_with_counts.default: lambda _, means, *rest: _statistics(means),
    torch.ops.aten.batch_norm_elemt.default: lambda x, *_: torch.empty_like(x),
    torch.ops.aten.batch_norm_backward_elemt.default: lambda _, x, *rest: torch.empty_like(x),
}
"""These replace the meta kernels that torch lacks, or that refuse dtypes which the real kernel takes."""
_CAUSES = {
    "sizes": "infers sizes from the other ranks. State them, or split the tensor with dim=",
    "objects": "exchanges Python objects with the other ranks. Do that before the step",
}


class OutputShape(NamedTuple):
    """The metadata of a new result, or of an operand after it is resized."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    bytes: int


class Outcome(NamedTuple):
    """What an op does to operands of certain shapes, as its meta kernel has shown."""

    results: Any
    """The op's results, with an `OutputShape` for each new tensor and a `SameAsOperand` for each operand."""
    written: list[int]
    resized: dict[int, OutputShape]
    is_view: bool
    is_small: bool
    """Whether all operands and results, other than indices, are small enough to be computed."""
    index_bytes: int = 0
    """The size of the largest tensor of indices among the operands and results."""


class SameAsOperand(NamedTuple):
    operand: int


def needs_values(site: object, activity: str) -> ShardError:
    """Return the error for a step that cannot go on at `site` without values."""
    cause = _CAUSES.get(activity, "needs a tensor's values, for a size or for Python")
    return ShardError(f"plan has no data, and cannot go on at {site}, which {cause}. Measure such a step with trace().")


def is_small(count: int, dtype: torch.dtype) -> bool:
    return count <= (KNOWN_FLOAT_BYTES if dtype.is_floating_point or dtype.is_complex else KNOWN_INDEX_BYTES)


def dataless_like(x: Tensor, device: torch.device) -> Tensor:
    """Return a dense tensor like `x` on `device` that has no memory. Call this outside a dry run's mode."""
    dense = torch.empty_like(x, device="meta") if type(x) is Tensor else torch.empty(x.shape, device="meta")
    return _dataless(OutputShape(x.shape, dense.stride(), x.dtype, x.numel() * x.itemsize), device)


def _dataless(output: OutputShape, device: torch.device) -> Tensor:
    return make_dataless(torch.empty(0, dtype=output.dtype, device=device), output.shape, output.stride, output.bytes)


class DryRun(TorchDispatchMode):
    """The mode for one run of a step. `undo` restores the values and versions of the older tensors that it wrote."""

    unseen = True

    def __init__(self, sites: Sites, outcomes: dict[Any, Outcome], reads: Reads, device_type: str) -> None:
        super().__init__()
        self.sites, self.reads, self.tracker = sites, reads, MemoryTracker(device_type)
        self.notes: dict[str, None] = {}
        self._outcomes, self._index_bytes = outcomes, KNOWN_INDEX_BYTES
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._backups: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}

    def note(self, assumption: str) -> None:
        """Record an assumption for the plan's notes. Its `{}` becomes the user's line."""
        self.notes[assumption.format(self.sites.here().place)] = None

    def undo(self) -> None:
        for storage, backup in self._backups.values():
            storage.copy_(backup)
        for x, version in reversed(self._versions.values()):
            set_version(x, version)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is Deferred or hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if op.is_view and op is not _FRESH:
            self._entry(args[0])
            if not _may_copy(op):
                return op(*args, **kwargs)
            with self:
                return op.decompose(*args, **kwargs)
        if op is LAZY_CLONE:
            return self._lazy_clone(args[0])
        if op.namespace == "c10d":
            return self._fake_collective(op, args)
        operands: list[Tensor] = []
        key = (id(op), _key_of(args, operands), _key_of(tuple(kwargs.items()), operands) if kwargs else ())
        device = kwargs.get("device") or _device_of(operands)
        if device.type == "meta" or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is _FRESH:
            return self._track_known(op(*args))
        entries = [self._entry(x) for x in operands]
        self.reads.ops += bool(operands and operands[0].ndim)
        known = _is_computed(op) and all(entry.known for entry in entries)
        if torch.Tag.data_dependent_output in op.tags:
            value = op(*args, **kwargs) if known else None
            if not ACTIVITY.label:
                value = self.reads.note(self.sites.here(), operands[0], value)
            return self._guess_value(op, operands[0], entries[0]) if value is None else value

        outcome = self._outcomes.get(key)
        if outcome is None:
            try:
                outcome = self._outcomes[key] = _outcome(op, args, kwargs, operands)
            except (NotImplementedError, RuntimeError) as error:
                if torch.Tag.dynamic_output_shape not in op.tags:
                    if not isinstance(error, NotImplementedError):
                        raise
                    raise ShardError(
                        f"plan cannot tell the shape of the result of {op} at {self.sites.here()}. Register a fake "
                        "kernel for it."
                    ) from error
                return self._track_known(op(*args, **kwargs)) if known else self._masked_result(op, args, device)
        if outcome.is_view:
            return op(*args, **kwargs)
        known = known and outcome.is_small and outcome.index_bytes <= self._index_bytes
        for i in outcome.written:
            self._before_write(operands[i], entries[i], known)
        if known:
            return self._track_known(op(*args, **kwargs))
        results = self._dataless_results(op, args, outcome, operands, device)
        if is_true_if_finite(op, args, [entry.is_true_if_finite for entry in entries]):
            self._entry(results).is_true_if_finite = True
        return results

    def _dataless_results(
        self, op: OpOverload, args: Any, outcome: Outcome, operands: list[Tensor], device: torch.device
    ) -> Any:
        site = self.sites.here()
        made: list[Tensor] = []
        for i, output in outcome.resized.items():
            make_dataless(operands[i], output.shape, output.stride, output.bytes)
            self.tracker.add(operands[i].untyped_storage(), site, known=False)

        results = _make_results(outcome.results, operands, device, made)
        for x in made:
            self.tracker.add(x.untyped_storage(), site, known=not x.numel())
        if extra := workspace(op, args, made, device):
            self.tracker.briefly(site, extra)
        return results

    def _lazy_clone(self, x: Tensor) -> Tensor:
        storage, known = x.untyped_storage(), self._entry(x).known
        if known:
            clone: Tensor = LAZY_CLONE(x)
        else:
            clone = _dataless(OutputShape((0,), (1,), x.dtype, storage.nbytes()), x.device)
            clone = clone.as_strided(x.shape, x.stride(), x.storage_offset())
        self.tracker.add_lazy_clone(clone.untyped_storage(), storage, self.sites.here(), known)
        return clone

    def _masked_result(self, op: OpOverload, args: Any, device: torch.device) -> Tensor:
        largest, site = keeping_every_element(op, args), self.sites.here()
        if largest is None:
            raise self._needs_values() from None
        self.note(KEEPS_EVERY_ELEMENT)
        result = _dataless(OutputShape(largest.shape, largest.stride(), largest.dtype, largest.nbytes), device)
        self.tracker.add(result.untyped_storage(), site, known=not result.numel())
        return result

    def _entry(self, x: Tensor) -> Allocation:
        """Return the allocation of `x`. A storage that is seen for the first time is older than the plan."""
        if x.is_meta:
            return Allocation(STATE, 0)
        if x.layout is not torch.strided:
            raise ShardError(f"plan cannot follow the tensor with layout {x.layout} at {self.sites.here()}.")
        storage = x.untyped_storage()
        if entry := self.tracker.entries.get(id(storage)):
            return entry
        known = (x.dtype in INDICES or is_small(storage.nbytes(), x.dtype)) and _has_values(x)
        if known and x.dtype in INDICES:
            self._index_bytes = max(self._index_bytes, INDEX_GROWTH * storage.nbytes())
        return self.tracker.add(storage, STATE, known, borrowed=True)

    def _track_known(self, results: Any) -> Any:
        for x in results if isinstance(results, list | tuple) else [results]:
            if isinstance(x, Tensor) and id(x.untyped_storage()) not in self.tracker.entries:
                self.tracker.add(x.untyped_storage(), self.sites.here(), known=True)
        return results

    def _before_write(self, x: Tensor, entry: Allocation, known: bool) -> None:
        """Save what `undo` needs of `x`, and record whether its values are `known` after the write."""
        storage = x.untyped_storage()
        self.tracker.before_write(entry)
        if entry.borrowed:
            if not x.is_inference():
                self._versions.setdefault(id(x), (x, x._version))
            if known and id(storage) not in self._backups:
                self._backups[id(storage)] = storage, storage.clone()
        elif entry.known and not known and entry.bytes:
            forbid_reading(storage)
        entry.known = known or not entry.bytes

    def _fake_collective(self, op: OpOverload, args: Any) -> Any:
        """Skip an op of `torch.ops.c10d`, after which the tensors that it would have filled have no values."""
        if not ACTIVITY.calls_backend:
            self.note("The torch.distributed call at {} is not counted.")
        for x in tree_leaves(args[0]) if op.overloadpacket is not torch.ops.c10d.send else ():
            if isinstance(x, Tensor):
                self._before_write(x, self._entry(x), known=False)
        results = [args[0] if "Tensor" in str(r.type) else fake_work() for r in op._schema.returns]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _guess_value(self, op: OpOverload, x: Tensor, entry: Allocation) -> Any:
        """Make up the value that Python reads from `x`.

        A number may be logged or tested, but a size that is made up would go unnoticed, so that raises.
        """
        if ACTIVITY.label == "validation":  # a count of invalid probabilities, or a class
            return False if x.dtype is torch.bool else 0
        value = self.reads.guess(x.dtype if op is _READ else torch.bool, entry.is_true_if_finite)
        if value is None:
            raise self._needs_values()
        self.note(f"A value that {{}} reads from a tensor is taken as {value}.")
        return value

    def _needs_values(self) -> ShardError:
        return needs_values(self.sites.here(), ACTIVITY.label)


def _make_results(result: Any, operands: list[Tensor], device: torch.device, made: list[Tensor]) -> Any:
    if type(result) is OutputShape:
        made.append(_dataless(result, device))
        return made[-1]
    if type(result) is SameAsOperand:
        return operands[result.operand]
    if isinstance(result, list | tuple):
        return type(result)(_make_results(item, operands, device, made) for item in result)
    return result


@cache
def _may_copy(op: OpOverload) -> bool:
    """Whether a view op may copy, as `to` and `reshape` do. Such composites arrive whole where autograd is off."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


@cache
def _is_computed(op: OpOverload) -> bool:
    """Whether the op really runs if its operands are known.

    Random draws would advance the user's generators, and a tensor from `empty` is about to be filled by a peer.
    """
    return torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()


def _device_of(operands: list[Tensor]) -> torch.device:
    """Return the device on which an op runs. A scalar on the CPU may meet tensors on any device."""
    devices = [x.device for x in operands if not x.is_meta and (x.ndim or not x.is_cpu)]
    return devices[0] if devices else torch.device("meta" if any(x.is_meta for x in operands) else "cpu")


def _key_of(value: Any, operands: list[Tensor]) -> Any:
    """Return a cache key for an op's arguments, and append the tensors among them to `operands`."""
    if type(value) is int:
        return value
    if isinstance(value, Tensor):
        operands.append(value)
        return value.shape, value.stride() if value.layout is torch.strided else None, value.dtype
    if type(value) is tuple or type(value) is list:
        return tuple([_key_of(item, operands) for item in value])
    return None if type(value) in (torch.Generator, torch.ScriptObject) else (type(value), value)


def _outcome(op: OpOverload, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Outcome:
    """Run the op on meta tensors to find its `Outcome`."""
    metas: list[Tensor] = []

    def to_meta(x: Tensor) -> Tensor:
        metas.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
        return metas[-1]

    def output(x: Tensor) -> OutputShape:
        return OutputShape(x.shape, x.stride(), x.dtype, x.untyped_storage().nbytes())

    if torch.Tag.inplace_view in op.tags and "resize" not in op.name():
        return Outcome(None, [], {}, True, True)
    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    unset = {"pin_memory": None, "generator": None, "device": "meta"}
    takes_device = any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments)
    kwargs |= {name: value for name, value in unset.items() if name in kwargs or (name == "device" and takes_device)}
    results = META_KERNELS.get(op, op)(*args, **kwargs)

    numbers = {id(x): i for i, x in enumerate(metas)}
    new: list[Tensor] = []

    def described(x: Tensor) -> Any:
        if id(x) in numbers:
            return SameAsOperand(numbers[id(x)])
        new.append(x)
        return output(x)

    results = tree_map_only(Tensor, described, results)
    written = [numbers[id(x)] for parameter, _, x in tensor_arguments(op, args, kwargs) if parameter.written]
    resized = {i: output(metas[i]) for i in written if metas[i].shape != operands[i].shape}
    is_view = op is torch.ops.aten._unsafe_view.default
    small = all(is_small(x.numel() * x.itemsize, x.dtype) for x in (*metas, *new) if x.dtype not in INDICES)
    index_bytes = max((x.numel() * x.itemsize for x in (*metas, *new) if x.dtype in INDICES), default=0)
    return Outcome(results, written, resized, is_view, small and not resized, index_bytes)


def _has_values(x: Tensor) -> bool:
    try:
        x.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True
