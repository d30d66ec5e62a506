"""What surrounds each call of a compiled graph that writes to an input. Other graphs run as they are.

A graph takes its inputs to be apart, and applies its writes when it likes. Torch looks for aliases only while it
compiles, and not inside subclasses, so each call looks for them here. It also tells views across cuts of the writes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from shardwise._comm.refusal import refusal
from shardwise._compat.aliasing import inner_tensors, keeping_versions, storage_id
from shardwise._compat.compilations import Graph, around_backends, noting_writes
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.materialized import count_write, writes_to
from shardwise._tensor.piece_writes import hand_out, is_handed_out, refuse_if_out_of_date


def _compile_checked(compile_graph: Callable[[], Graph], module: GraphModule, real_inputs: Sequence[Any]) -> Graph:
    """A backend without AOTAutograd runs the ops one by one, as eager code does, and its graphs are left alone."""
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    split = [x for x in inputs if type(x) is ShardTensor]
    if not split:
        return compile_graph()
    for x in split:  # before the backend does, which would wrap the error
        refuse_if_out_of_date(x)
    outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    try:
        with noting_writes() as mutated:
            graph = compile_graph()
    except Exception as error:
        if cause := _cause_of_failure(inputs, real_inputs):
            error.add_note(cause)
        raise
    # AOTAutograd puts the module's own parameters and buffers first.
    return _checked(graph, inputs, outputs, mutated[-1][-len(inputs) :]) if mutated else graph


def _checked(graph: Graph, inputs: list[Any], outputs: list[Any], mutated: list[bool]) -> Graph:
    split = [i for i, x in enumerate(inputs) if type(x) is ShardTensor]
    # `mutated` is this rank's own: it leaves out a write to an empty piece, and includes one through `to_local()`.
    everywhere = [i for i in split if writes_to(inputs[i])]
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
            raise refusal(problem)
        for i in handed_out:
            hand_out(args[i])
        # Inductor's kernels count no write, and what an earlier op saved for backward is the piece.
        torch.autograd.graph.increment_version([args[i]._local for i in here])
        for i in (
            everywhere
        ):  # before the call too, or a materialised view among the inputs would blame `to_local()` for that
            count_write(args[i])
        # A new version of the wrapper would have this rank, perhaps alone, fetch its materialised views again.
        with keeping_versions([args[i] for i in only_here if not args[i].is_inference()]):
            result = graph(*args)
        for i in everywhere:
            count_write(args[i])
        return result

    return run


def _cause_of_failure(inputs: list[Any], args: Sequence[Any]) -> str:
    """Torch fails on written aliases of a subclass, in some cases with an error that does not say so."""
    written = {i for i, x in enumerate(inputs) if type(x) is ShardTensor and writes_to(x)}
    split = [i for i, x in enumerate(args) if type(x) is ShardTensor and not x._spec.traced]
    return _alias_problem(args, split, written) if written else ""


def _has_memory(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided


class _Region(NamedTuple):
    """The part of a storage that an input covers. Offset and strides count elements."""

    position: int
    group: int
    """Regions of one group are not compared: the pieces of one ShardTensor's aliases, or all that are not ours."""
    written: bool
    exposed: bool
    """Whether user code has had this memory as a plain tensor."""
    itemsize: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def as_array(self) -> Any:
        """An array that lies so, at an address that is never read."""
        interface = {
            "version": 3,
            "typestr": f"|V{self.itemsize}",
            "data": (4096 + self.offset * self.itemsize, True),
            "shape": self.shape,
            "strides": tuple(step * self.itemsize for step in self.stride),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _alias_problem(args: Sequence[Any], tensors: list[int], written: set[int]) -> str:
    """Aliases of one ShardTensor are compared as wholes, with one answer on all ranks. Other pairs, by their pieces."""
    by_storage: dict[int, list[tuple[int, int | None, Tensor]]] = defaultdict(list)
    for i in tensors:
        x = args[i]
        if type(x) is ShardTensor:
            storage = storage_id(x)
            by_storage[storage].append((i, i, x))
            for local in (
                x._local,
                *(materialized.base_local for materialized in (x._materialized.chain if x._materialized else ())),
            ):
                by_storage[storage_id(local)].append((i, storage, local))
        else:
            for local in inner_tensors(x):
                by_storage[storage_id(local)].append((i, None, local))
    for users in by_storage.values():
        if len(users) == 1:
            continue
        regions: list[_Region] = []
        groups: dict[int | None, int] = {}  # numbered, since storages come and go and the regions are a cache key
        for i, group, x in users:
            exposed = group is None or (x is not args[i] and is_handed_out(args[i]))
            place = x.itemsize, int(x.storage_offset()), tuple(x.shape), x.stride()
            regions.append(_Region(i, groups.setdefault(group, len(groups)), i in written, exposed, *place))
        if pair := _first_conflict(tuple(regions)):
            target, other = (_described(args[i]) for i in pair)
            return (
                f"A compiled function writes to {target}, which shares memory with {other}. Both are inputs of its "
                "graph, as arguments, captured tensors or parameters, and the graph would not see the write through "
                "the second. Pass one tensor and take the alias inside the function, or pass a clone."
            )
    return ""


@lru_cache(maxsize=256)
def _first_conflict(regions: tuple[_Region, ...]) -> tuple[int, int] | None:
    """The positions of a written input and of another that overlaps it."""
    arrays = [region.as_array() for region in regions]
    for (a, ours), (b, theirs) in combinations(zip(regions, arrays, strict=True), 2):
        if a.group == b.group or not (a.written or b.written):
            continue
        # An empty piece overlaps nothing, but its rank must raise with the others if it is passed twice.
        twice = (a.exposed or b.exposed) and 0 in a.shape and (a.offset, a.shape) == (b.offset, b.shape)
        if twice or np.shares_memory(ours, theirs):
            return (a.position, b.position) if a.written else (b.position, a.position)
    return None


def _described(x: Tensor) -> str:
    return repr(x) if type(x) is ShardTensor else f"a {type(x).__name__} of shape {tuple(x.shape)}"


around_backends(_compile_checked)
