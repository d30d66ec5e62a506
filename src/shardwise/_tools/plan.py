"""`shardwise.plan`, which estimates what a step would cost on ranks that are not there."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise._api.batches import shard
from shardwise._comm.groups import mesh_info_of
from shardwise._comm.observers import OBSERVERS
from shardwise._dispatch.gather import without_gather_warnings
from shardwise._errors import ShardError
from shardwise._plan_seam import substituting
from shardwise._runtime.start import as_default, default_mesh
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.placements import Dim, GivenSizes
from shardwise._tools.assumptions import Expression, Reads, trusting_classes
from shardwise._tools.data_parallel import DataParallel, Fsdp
from shardwise._tools.dry_run import DryRun, Outcome, dataless_like, is_small, needs_values
from shardwise._tools.estimate import Held, Plan, RankPlan
from shardwise._tools.memory_tracker import INPUTS, STATE
from shardwise._tools.recommend import recommend
from shardwise._tools.sites import Sites, owner_of
from shardwise._tools.snapshot import Snapshot
from shardwise._tools.substitutes import substitutes
from shardwise._tools.trace import Recorder
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.distributed import fake_world
from shardwise._torch.tensors import NO_VALUES, can_forbid_reading

ALL_UP_TO = 4
"""Of more ranks than this, only the first, the middle, the last and the fullest are simulated."""


def plan(
    step: Callable[..., object],
    *args: Any,
    dim: Dim = None,
    ranks: int | Sequence[int] | None = None,
    sizes: GivenSizes | None = None,
    device: torch.device | str | None = None,
    memory: float | None = None,
    fsdp: int | None = None,
    fsdp_offload: bool = False,
) -> Plan:
    """Estimate the peak memory and the traffic of an eager `step(*args)` on ranks that need not exist.

    The step runs in this process, on tensors that have shapes but no memory. Nothing is sent, and models and optimizers
    are left as they were. Print the result, or read its `peak`, `host` and `bytes`. Offloaded weights and activations
    count towards `host`, and not `peak`.

    Args:
        step: The function to plan, such as a forward pass, a backward pass and an optimizer's step.
        *args: Its arguments. They and the model may be on the meta device.
        dim: How to split the arguments that hold tensors, as for `shard`. If there are several, a list has an entry for
            each, and a dict applies to those that are not themselves tensors. With None, the step splits its own.
        ranks: The number of ranks, or the shape of their mesh.
        sizes: The sizes of the pieces, as for `shard`.
        device: The device to plan for, which must exist on this machine. The default is that of the arguments, or else
            of the default mesh, or else the CPU.
        memory: The bytes that one device has. Pass it in place of `dim`, `ranks` and `sizes`, and `plan` searches for a
            number of ranks and the dims with which the step fits.
        fsdp: The number of ranks over which FSDP2 would shard the weights, their gradients and the optimizer's state.
            Pass the model without calling `fully_shard`.
        fsdp_offload: Whether FSDP2 would keep those shards on the host, as with its `CPUOffloadPolicy`.
    """
    if not can_forbid_reading():
        raise ShardError(
            f"plan needs tensors without memory, which torch {torch.__version__} cannot guard, as no CPU-only build "
            "can. Use a CUDA build of torch, which needs no GPU for this."
        )
    shape: Any = tuple(ranks) if isinstance(ranks, list | tuple) else (ranks,)
    if memory is None and not (shape and all(type(n) is int and n > 0 for n in shape)):
        raise ShardError(f"plan got ranks={ranks!r}. Give a number of ranks, the shape of a mesh, or `memory`.")
    if memory is not None and not (
        (dim, ranks, sizes) == (None,) * 3 and isinstance(memory, int | float) and memory > 0
    ):
        raise ShardError(
            f"plan got memory={memory!r}. Give a device's bytes, and leave `dim`, `ranks` and `sizes` to plan."
        )
    if (fsdp is not None or fsdp_offload) and not (type(fsdp) is int and fsdp > 0):
        raise ShardError(f"plan got fsdp={fsdp!r}. Give the number of ranks that share out the weights.")
    if not callable(step):
        raise ShardError(f"plan takes the step as a function, but got a {type(step).__name__}.")
    weights = [weight for module in (step, *args) if isinstance(module, nn.Module) for weight in module.parameters()]
    if any(hasattr(weight, "placements") for weight in weights):
        raise ShardError(
            "plan got a model whose weights are split over real ranks. Pass one with plain weights, which may be on "
            "the meta device, and for FSDP2 its number of ranks as `fsdp`."
        )
    device = _device_for(device, [*leaves_of(args), *weights])
    snapshot, chosen, shares = Snapshot(), dict[Expression, Any](), Fsdp(fsdp, fsdp_offload) if fsdp else None
    if memory is None:
        return _planned(_Planner(step, args, dim, sizes, shape, device, shares, snapshot, chosen))
    lead = next((x for x in leaves_of(args) if x.ndim and not isinstance(x, nn.Parameter)), None)
    if lead is None:
        raise ShardError("plan has no tensor among its arguments, and so no dim to recommend. Pass the step's input.")

    def attempt(dims: tuple[int, ...], shape: tuple[int, ...]) -> Plan:
        dim = dims[0] if len(dims) == 1 else dims
        planner = _Planner(step, args, dim, None, shape, device, shares, snapshot, chosen)
        planner.lengths = {dim: lead.shape[dim] for dim in dims}
        return _planned(planner)

    return recommend(attempt, lead.shape, memory)


def _planned(planner: "_Planner") -> Plan:
    shape = planner.shape
    count = math.prod(shape)
    middle = sum(n // 2 * math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))
    found = {0: planner.first_rank()}
    for rank in range(1, count) if count <= ALL_UP_TO else sorted({middle, count - 1, planner.fullest} - {0}):
        found[rank] = planner.rank(rank)
    return Plan(shape, planner.device.type, found, list(planner.notes), planner.dim)


def _device_for(given: torch.device | str | None, tensors: list[Tensor]) -> torch.device:
    real = sorted((x.device for x in tensors if not x.is_meta), key=lambda device: device.type == "cpu")
    mesh = default_mesh()
    device = torch.device(given or (real[0] if real else mesh.device_type if mesh else "cpu"))
    if device.type == "meta" or not torch.get_device_module(device).is_available():
        raise ShardError(f"plan cannot use the device {device} on this machine. Leave `device` out, or pass 'cpu'.")
    return torch.empty(0, device=device).device


class _Planner:
    """Simulates one step, with one way to split its inputs, on any of the ranks of a mesh of `shape`."""

    def __init__(
        self,
        step: Callable[..., object],
        args: tuple[Any, ...],
        dim: Dim,
        sizes: GivenSizes | None,
        shape: tuple[int, ...],
        device: torch.device,
        fsdp: Fsdp | None,
        snapshot: Snapshot,
        chosen: dict[Expression, Any],
    ) -> None:
        self.step, self.args, self.dim, self.sizes, self.shape, self.device = step, args, dim, sizes, shape, device
        self.fsdp, self.sites, self.snapshot = fsdp, Sites(), snapshot
        self.chosen = chosen
        """The guessed values with which the step's own checks pass."""
        self.lengths: dict[int, int] = {}
        """If this is not empty, only tensors with these lengths in these dims are split."""
        self.outcomes: dict[Any, Outcome] = {}
        self.notes: dict[str, None] = {}
        self.fullest = 0
        """The rank that has the most of the inputs."""
        self.reads = Reads(None, chosen, False)
        self.reads_on_one_rank: Reads | None = None

    def first_rank(self) -> RankPlan:
        """Simulate rank 0. If it fails for lack of a value, a run on one rank first collects the values it can."""
        if math.prod(self.shape) == 1:
            return self.rank(0)
        found = self._attempt(0)
        if isinstance(found, RankPlan):
            return found
        if not self.reads.lacked_one:
            raise found
        shape = (1,) * len(self.shape)
        alone = _Planner(self.step, self.args, None, None, shape, self.device, None, self.snapshot, self.chosen)
        alone.rank(0)
        self.reads_on_one_rank = alone.reads
        return self.rank(0)

    def rank(self, rank: int) -> RankPlan:
        """Simulate one rank.

        If the step raises just after a guess, it runs again with another, until its checks pass.
        """
        found, errors = self._attempt(rank), []
        while isinstance(found, Exception):
            errors.append(found)
            reached, suspects = _lines_of(found), self.reads.suspects(found)
            for expression, value in suspects:
                self.chosen[expression] = value
                found = self._attempt(rank)
                if isinstance(found, RankPlan) or _lines_of(found) > reached:
                    break
                if any(latest not in suspects for latest in self.reads.suspects(found)[:1]):
                    break  # as when the first half of `assert a.all() and b.all()` has passed
                del self.chosen[expression]
            else:
                raise max(errors, key=_lines_of)
        return found

    def _attempt(self, rank: int) -> RankPlan | Exception:
        self.reads = Reads(self.reads_on_one_rank, self.chosen, bool(self.reads_on_one_rank) or max(self.shape) == 1)
        dry_run = DryRun(self.sites, self.outcomes, self.reads, self.device.type)
        try:
            return self._simulated(rank, dry_run)
        except Exception as error:  # a model may raise anything for a value that was made up
            return error
        finally:
            if dry_run.tracker.holds_new:
                self.snapshot.caches.forget_new_tensors()

    def _simulated(self, rank: int, dry_run: DryRun) -> RankPlan:
        recorder = Recorder(self.sites)
        with (
            substituting(substitutes(dry_run.note)),
            _as_rank(rank, self.shape, self.device, recorder) as mesh,
            self.snapshot.restoring(self.device, mesh_info_of(mesh)),
        ):
            try:
                with self.sites.tagging(), trusting_classes(), dry_run:
                    self._run(mesh, dry_run, recorder)
            except RuntimeError as error:
                if NO_VALUES not in str(error):
                    raise
                stack = traceback.extract_tb(error.__traceback__)
                lines = [f"{entry.filename}:{entry.lineno}" for entry in stack if owner_of(entry.filename) == "user"]
                label = getattr(error, "shardwise_activity", "")
                raise needs_values(lines[-1] if lines else "the step", label) from error
            finally:
                dry_run.undo()
        self.notes |= dry_run.notes
        peak_at, held = dry_run.tracker.peak()
        records = [record for record in recorder.records if record.kind != "connect"]  # only the first step does
        memory = [Held(count, *site) for site, count in held.most_common()]
        return RankPlan(memory, peak_at, records, recorder.choices, dry_run.tracker.peak(on_host=True)[1].total())

    def _run(self, mesh: DeviceMesh, dry_run: DryRun, recorder: Recorder) -> None:
        args, tracker = self._split(mesh, dry_run), dry_run.tracker
        tracker.start_step()
        recorder.records.clear()
        replicas = DataParallel(self.snapshot.modules, tracker, self.fsdp)
        with replicas.simulating():
            self.step(*args)
        # An optimizer makes its state in the first step, and all later ones have it from the start.
        state = leaves_of([list(optimizer.state.values()) for optimizer in self.snapshot.optimizers])
        replicas.finish(state)
        recorder.records += replicas.records
        for x in state:
            local = x._local if type(x) is ShardTensor else x
            if local.layout is torch.strided and (entry := tracker.entries.get(id(local.untyped_storage()))):
                entry.site = STATE

    def _split(self, mesh: DeviceMesh, dry_run: DryRun) -> list[Any]:
        """Return the step's arguments, split over `mesh`. Only small tensors keep their values."""

        def without_values(x: Tensor, _: Dim) -> Tensor:
            if type(x) is Tensor and not x.is_meta and is_small(x.nbytes, x.dtype):
                return x.detach().to(self.device, copy=True)
            with disable_current_modes():
                x = dataless_like(x, self.device)
            dry_run.tracker.add(x.untyped_storage(), INPUTS, known=False)
            return x

        args, dim = list(self.args), self.dim
        places = [i for i, arg in enumerate(args) if leaves_of(arg) and not isinstance(arg, nn.Parameter)]
        if not places:
            return args
        batch = [map_leaves(without_values, args[i]) for i in places]
        if self.lengths:
            batch = map_leaves(lambda x, _: shard(x, dim if self._is_as_long(x) else None, mesh), batch)
        elif len(batch) == 1:
            batch = [shard(batch[0], dim, mesh, sizes=self.sizes)]
        else:
            by_key = [None if isinstance(part, Tensor) else dim for part in batch]
            batch = shard(batch, by_key if isinstance(dim, Mapping) else dim, mesh, sizes=self.sizes)
        for i, part in zip(places, batch):
            for x, original in zip(leaves_of(part), leaves_of(args[i])):
                x.requires_grad_(original.requires_grad)
            args[i] = part
        if self.sizes is not None:
            self.fullest = _fullest(leaves_of(batch, ShardTensor), mesh)
        return args

    def _is_as_long(self, x: Tensor) -> bool:
        return all(dim < x.ndim and x.shape[dim] == length for dim, length in self.lengths.items())


def _lines_of(error: BaseException) -> list[int]:
    """Return the numbers of the user's lines that an error came through.

    Greater ones mean that the step got further.
    """
    stack = traceback.walk_tb((error.__cause__ or error).__traceback__)
    return [line for frame, line in stack if owner_of(frame.f_code.co_filename) == "user"]


def _fullest(tensors: list[ShardTensor], device_mesh: DeviceMesh) -> int:
    mesh = mesh_info_of(device_mesh)

    def share(x: ShardTensor, at: Sequence[int]) -> float:
        return math.prod(s.sizes[mesh.index(s.axes, at)] / max(s.total, 1) for s in x._spec.layout.splits)

    places = product(*map(range, mesh.shape))
    return mesh.rank_at(max(places, key=lambda at: sum(x.numel() * x.itemsize * share(x, at) for x in tensors)))


@contextmanager
def _as_rank(rank: int, shape: tuple[int, ...], device: torch.device, recorder: Recorder) -> Iterator[DeviceMesh]:
    """Act as one rank of a fake world, with a default mesh of `shape`, and with `recorder` as the only observer."""
    observers = OBSERVERS[:]
    with fake_world(rank, math.prod(shape)), without_gather_warnings(), torch.compiler.set_stance("force_eager"):
        mesh = init_device_mesh(device.type, shape)
        mesh_info_of(mesh)
        OBSERVERS[:] = [recorder]
        try:
            with as_default(mesh):
                yield mesh
        finally:
            OBSERVERS[:] = observers
