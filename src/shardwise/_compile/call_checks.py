"""What surrounds each call of a compiled graph: sharing its errors, and checking the inputs that it writes to.

A graph assumes that its inputs share no memory, and applies its writes when it likes. Torch looks for aliases only
while it compiles, and not inside subclasses, so each call of a graph that writes to an input looks for them here. The
call also tells views across cuts of the writes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from shardwise._collectives.agreement import share_error
from shardwise._errors import ShardError
from shardwise._graph.library import nodes_of
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.piece_writes import expose_piece, refuse_if_out_of_date
from shardwise._torch.dynamo import CompiledFn, around_backends, recording_input_mutations
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import inner_tensors, preserve_version_counters, storage_id

T = TypeVar("T")


def _sharing_errors(compile_graph: Callable[[], CompiledFn], module: GraphModule, inputs: Sequence[Any]) -> CompiledFn:
    """Compile a graph so that an error on one rank, such as a bad index, reaches the peers that wait for it."""
    values = (node.meta.get("example_value") for node in nodes_of(module))
    mesh = next((x._spec.layout.mesh for x in values if type(x) is ShardTensor), None)
    graph = compile_graph()
    if mesh is None or len(mesh.ranks) == 1:
        return graph

    def run(*args: Any) -> Any:
        try:
            return graph(*args)
        except Exception as error:
            if not isinstance(error, ShardError):  # the peers raise that too, some of them while they trace
                share_error(mesh, error)
            raise

    return run


def _compile_checked(
    compile_graph: Callable[[], CompiledFn], module: GraphModule, real_inputs: Sequence[Any]
) -> CompiledFn:
    """Compile a graph, and wrap it in `_checked` if it has a ShardTensor among its inputs or counts a write.

    A backend without AOTAutograd runs the ops one by one, as eager code does, and its graphs are left alone.
    """
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    split = [x for x in inputs if type(x) is ShardTensor]
    # A split model writes its copy of a plain argument back, and counts that write.
    if not split and not any(_has_memory(x) and storage_state(x).writes for x in inputs):
        return compile_graph()
    for x in split:  # before the backend does, which would wrap the error
        refuse_if_out_of_date(x)
    outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    try:
        with recording_input_mutations() as mutated:
            graph = compile_graph()
    except Exception as error:
        if cause := _cause_of_failure(inputs, real_inputs):
            error.add_note(cause)
        raise
    # AOTAutograd puts the module's own parameters and buffers first.
    return _checked(graph, inputs, outputs, mutated[-1][-len(inputs) :]) if mutated else graph


def _checked(graph: CompiledFn, inputs: list[Any], outputs: list[Any], mutated: list[bool]) -> CompiledFn:
    """Return `graph`, wrapped to refuse written aliases and to count its writes, or as it is if it needs neither.

    `inputs` and `outputs` are the fake tensors that it was traced with.
    """
    split = [i for i, x in enumerate(inputs) if type(x) is ShardTensor]
    # `mutated` is this rank's own: it leaves out a write to an empty piece, and includes one through `to_local()`.
    everywhere = [i for i in split if storage_state(inputs[i]).writes]
    here = [i for i in split if mutated[i]]
    only_here = [i for i in here if i not in everywhere]
    written = {*everywhere, *(i for i, found in enumerate(mutated) if found)}
    results = {storage_id(y) for y in outputs if _has_memory(y) and not hasattr(y, "__tensor_flatten__")}
    handed_out = [i for i in split if i in only_here or storage_id(inputs[i]._local) in results]
    if not written and not handed_out:
        return graph
    tensors = [i for i, x in enumerate(inputs) if _has_memory(x)] if written else []

    def run(*args: Any) -> Any:
        if problem := _alias_problem(args, tensors, written):
            error = refusal(problem)
            if split:  # pieces may overlap on some ranks only
                share_error(args[split[0]]._spec.layout.mesh, error)
            raise error
        for i in handed_out:
            expose_piece(args[i])
        # Inductor's kernels count no write, and what an earlier op saved for backward is the piece.
        torch.autograd.graph.increment_version([args[i]._local for i in here])
        # Count before the call too, or a materialised view among the inputs would blame `to_local()` for the write.
        for i in everywhere:
            storage_state(args[i]).writes += 1
        # A new version of the wrapper would have this rank, perhaps alone, fetch its materialised views again.
        with preserve_version_counters([args[i] for i in only_here if not args[i].is_inference()]):
            result = graph(*args)
        for i in everywhere:
            storage_state(args[i]).writes += 1
        return result

    return run


def _cause_of_failure(inputs: list[Any], args: Sequence[Any]) -> str:
    """Return a note for a failed compilation if its ShardTensors are written aliases, or else "".

    Torch fails on those, in some cases with an error that does not say so.
    """
    written = {i for i, x in enumerate(inputs) if type(x) is ShardTensor and storage_state(x).writes}
    split = [i for i, x in enumerate(args) if type(x) is ShardTensor and not x._spec.traced]
    return _alias_problem(args, split, written) if written else ""


def _has_memory(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided


class _MemoryUse(NamedTuple):
    """A tensor that holds data of an input. For a ShardTensor that is its wrapper too, which stands for the whole."""

    position: int
    owner: int | None
    """The storage of the ShardTensor whose piece this is. Its aliases are compared as wholes, and not by pieces."""
    tensor: Tensor
    address: int
    """The address of the tensor's storage, which for a wrapper is 0."""


class _MemoryRegion(NamedTuple):
    """The memory that a `_MemoryUse` covers, as a key of the cache. Offset and strides count bytes."""

    position: int
    group: int
    """Regions of one group are not compared."""
    written: bool
    is_split: bool
    exposed: bool
    """Whether user code has had this memory as a plain tensor."""
    itemsize: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def span(self) -> tuple[int, int]:
        extent = sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.stride))
        return self.offset, self.offset + extent + self.itemsize

    def as_array(self) -> Any:
        """Return a NumPy array with this offset, shape and strides, at an address that is never read."""
        interface = {
            "version": 3,
            "typestr": f"|V{self.itemsize}",
            "data": (4096 + self.offset, True),
            "shape": self.shape,
            "strides": self.stride,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _alias_problem(args: Sequence[Any], tensors: list[int], written: set[int]) -> str:
    """Return the error message for a written argument that overlaps another, or "" if there is none."""
    if not (pair := overlapping(args, tensors, written)):
        return ""
    target, other = (_described(args[i]) for i in pair)
    return (
        f"A compiled function writes to {target}, which shares memory with {other}. Both are inputs of its "
        "graph, as arguments, captured tensors or parameters, and the graph would not see the write through "
        "the second. Pass one tensor and take the alias inside the function, or pass a clone."
    )


def overlapping(args: Sequence[Any], tensors: list[int], written: set[int]) -> tuple[int, int] | None:
    """Return the positions of a written argument and of another among `tensors` that shares memory with it, or None.

    Aliases of one ShardTensor are compared as wholes, with one answer on all ranks. Other pairs are compared by their
    pieces.
    """
    for uses in _clusters(_storages(args, tensors)):
        regions: list[_MemoryRegion] = []
        groups: dict[Any, int] = {}  # numbered, since storages come and go and the regions are a cache key
        for i, owner, x, address in uses:
            group = groups.setdefault(("input", i) if owner is None else owner, len(groups))
            is_split = type(args[i]) is ShardTensor
            exposed = not is_split or (owner is not None and storage_state(args[i]).is_piece_exposed)
            offset = address - uses[0].address + int(x.storage_offset()) * x.itemsize
            place = x.itemsize, offset, tuple(x.shape), tuple(step * x.itemsize for step in x.stride())
            regions.append(_MemoryRegion(i, group, i in written, is_split, exposed, *place))
        if pair := _first_conflict(tuple(regions)):
            return pair
    return None


def _storages(args: Sequence[Any], tensors: list[int]) -> Iterator[tuple[int, int, _MemoryUse]]:
    """Yield each use of memory by these arguments, after the first and the end address of its storage.

    Addresses are compared, and not storages, since `from_numpy` and DLPack make a new storage each time. A storage
    without memory gets a negative address of its own.
    """
    for i in tensors:
        x, owner = args[i], None
        if type(x) is ShardTensor:
            owner = storage_id(x)
            yield -owner, 1 - owner, _MemoryUse(i, None, x, 0)
            held = [x._local, *(view.base_local for view in (x._materialized.chain if x._materialized else ()))]
        else:
            held = [x] if type(x) is Tensor else inner_tensors(x)
        for local in held:
            storage = local.untyped_storage()
            address = storage.data_ptr()
            start = address or -storage_id(local)
            yield start, start + (max(storage.nbytes(), 1) if address else 1), _MemoryUse(i, owner, local, address)


def _clusters(spans: Iterable[tuple[int, int, T]]) -> list[list[T]]:
    """Group the items whose spans overlap one another, lowest first. An item that overlaps none is left out."""
    runs: list[list[T]] = []
    end = 0
    for start, stop, item in sorted(spans, key=itemgetter(0)):
        if runs and start < end:
            runs[-1].append(item)
            end = max(end, stop)
        else:
            runs.append([item])
            end = stop
    return [run for run in runs if len(run) > 1]


@lru_cache(maxsize=256)
def _first_conflict(regions: tuple[_MemoryRegion, ...]) -> tuple[int, int] | None:
    """Return the positions of a written input and of another that overlaps it, or None."""
    for near in _clusters((*region.span, region) for region in regions):
        for a, b in combinations(near, 2):
            if a.group == b.group or not (a.written or b.written):
                continue
            # An empty piece overlaps nothing, but its rank must raise with the others if it is passed twice.
            twice = 0 in a.shape and (a.offset, a.shape) == (b.offset, b.shape) and (a.is_split or b.is_split)
            if (twice and (a.exposed or b.exposed)) or np.shares_memory(a.as_array(), b.as_array()):
                return (a.position, b.position) if a.written else (b.position, a.position)
    return None


def _described(x: Tensor) -> str:
    return repr(x) if type(x) is ShardTensor else f"a {type(x).__name__} of shape {tuple(x.shape)}"


around_backends(_sharing_errors)
around_backends(_compile_checked)
