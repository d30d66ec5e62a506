"""Lets a tensor that eager code has deferred enter a graph, as a mask enters blocks that are compiled one by one.

Dynamo sees an ordinary tensor, the `_graph_input` of the deferred one. If the graph reads only one box of it, as it
does this rank's rows of a mask, then that box is the graph's real input. Otherwise the tensor gets its memory.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from shardwise._dispatch.call import Geometry
from shardwise._dispatch.deferred.aliases import aliases_of, new_deferred, without_recording
from shardwise._dispatch.deferred.evaluation import evaluate
from shardwise._dispatch.deferred.nodes import BoxPlan, RecordNode
from shardwise._dispatch.deferred.ranges import Box, lengths
from shardwise._dispatch.gather import without_gather_warnings
from shardwise._errors import ShardError
from shardwise._graph.library import graph_call, nodes_of
from shardwise._layout.sizes import statically_known_true
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.dynamo import (
    CompiledFn,
    backend_fake_mode,
    is_data_assigned,
    never_compile,
    read_inputs_through,
    run_on_examples,
)
from shardwise._torch.state import peek_tensor_state, tensor_state
from shardwise._torch.tensors import can_forbid_reading, storage_id
from shardwise._torch.tracing import TRACED_TYPES, expression_of, is_traced, reproxied


class _InputReads:
    """The boxes that a graph reads of one input. A first run of the graph finds them."""

    def __init__(self, example: Tensor) -> None:
        self.example, self.is_known = example, False
        self.boxes: list[Box] = []

    def has(self, box: Box) -> bool:
        return _expressions(box) in map(_expressions, self.boxes)

    def without_repeats(self, box: Box) -> Box:
        """Return `box` with only one index along each dim in which the input is expanded."""
        steps = self.example.stride()
        return tuple((0, 1) if statically_known_true(step == 0) else part for part, step in zip(box, steps))


_READS: ContextVar[dict[int, _InputReads]] = ContextVar("by the input's position, in the graph that is being compiled")


def _expressions(box: Box) -> list[Any]:
    """Return the box's bounds as symbolic expressions, which unlike sizes can be compared between two traces."""
    return [part and [expression_of(n).expand() for n in part] for part in box]


class _InputNode(RecordNode):
    """The record of a deferred input inside a graph. A first run notes its reads, and the second gets that box."""

    is_view = True

    def __init__(self, given: Tensor, reads: _InputReads) -> None:
        shape, stride = (tuple(map(reproxied, sizes)) for sizes in (reads.example.shape, reads.example.stride()))
        super().__init__(Geometry(shape, stride, 0, given.dtype), given.device, (), False)
        self.given, self.reads = given, reads

    def plan(self, box: Box) -> BoxPlan:
        shape, reads = lengths(box, self.shape), self.reads
        if not reads.has(box):
            if reads.is_known:
                raise ShardError(f"The backend reads {box} of a deferred input, where Dynamo read {reads.boxes}.")
            reads.boxes.append(box)
        given = self.given if reads.is_known else self.given.new_empty(lengths(reads.without_repeats(box), self.shape))
        return BoxPlan(box, (), lambda: given.expand(shape))


@graph_call
def _deferred_again(given: Tensor, position: int, description: str = "") -> Tensor:
    """Turn a graph's input back into a deferred tensor.

    `description` is for the graph's cache key, since a box does not show which part of which tensor it is.
    """
    return new_deferred(_InputNode(given, _READS.get()[position])) if is_traced(given) else _deferred_of(given)


def _stands_for_deferred(value: Any) -> bool:
    return type(value) is Tensor and peek_tensor_state(value).deferred is not None


def _deferred_of(value: Tensor) -> Any:
    reference = tensor_state(value).deferred
    return reference and reference()


def _as_whole(value: Tensor, args: Sequence[Any]) -> Tensor:
    """Pass the graph all values of the deferred tensor.

    This and the next three functions convert an input in each call.
    """
    x = _deferred_of(value)
    if x.requires_grad:
        return value
    return aliases_of(x).view_of_memory(x) if type(x) is Deferred else x.detach()


def _as_itself(value: Tensor, args: Sequence[Any]) -> Tensor:
    """Pass the graph the very object that the program holds, since it assigns new `data` to it.

    Its aliases may become ordinary with it.
    """
    x = _deferred_of(value)
    if type(x) is Deferred:
        aliases_of(x).make_ordinary(x)
    return x


def _as_view(value: Tensor, args: Sequence[Any]) -> Tensor:
    """Pass the graph a view that it may write to.

    To autograd that is a write to the deferred tensor, which gives its record up.
    """
    x = _deferred_of(value)
    with torch.enable_grad():
        return x.as_strided(x.shape, x.stride(), x.storage_offset())


def _as_box(box_for: Callable[[Sequence[Any]], Box], value: Tensor, args: Sequence[Any]) -> Tensor:
    """Pass the graph just the box that it reads."""
    x = _deferred_of(value)
    with without_recording():
        given = evaluate(aliases_of(x).node_of(x), box_for(args)).contiguous().detach()
    tensor_state(given).deferred = tensor_state(value).deferred
    return given


def _sizes_of(x: Any) -> Sequence[int]:
    if type(x) is ShardTensor:
        return *x.shape, *x._local.shape, *x._size_tensor.shape
    return x.shape if isinstance(x, Tensor) else [x]


def _box_finder(box: Box, examples: Sequence[Any]) -> Callable[[Sequence[Any]], Box] | None:
    """Return a function that works `box` out from the arguments of one call of the graph.

    Return None if the box has symbols that are not among their sizes.
    """
    ranges = _expressions(box)
    symbols = list({symbol for part in ranges for n in part or () for symbol in n.free_symbols})
    sizes = [(n, i, j) for i, x in enumerate(examples) for j, n in enumerate(_sizes_of(x)) if type(n) is torch.SymInt]
    places = {expression_of(n): (i, j) for n, i, j in sizes}
    if not places.keys() >= set(symbols):
        return None

    @lru_cache(maxsize=64)
    def box_for(*values: int) -> Any:
        return tuple(part and tuple(int(n.subs(zip(symbols, values))) for n in part) for part in ranges)

    wanted = [places[symbol] for symbol in symbols]
    return lambda args: box_for(*(_sizes_of(args[i])[j] for i, j in wanted))


class DeferredInputs:
    """The deferred tensors among the inputs of one graph, and how each is converted when the graph is called."""

    def __init__(self, module: GraphModule, real_inputs: Any) -> None:
        self.module, self.real_inputs = module, real_inputs
        self.nodes = module.graph.find_nodes(op="placeholder")
        self.examples = [node.meta.get("example_value") for node in self.nodes]
        found = [i for i, x in enumerate(real_inputs) if _stands_for_deferred(x)]
        self.conversions = {i: self._conversion_for(i) for i in found}
        self.reads: dict[int, _InputReads] = {}
        """The reads of those inputs that need not be whole, by position."""
        if can_forbid_reading() and set(self.conversions.values()) <= {_as_whole}:  # a written one may alias any other
            self.reads = {i: _InputReads(self.examples[i]) for i in found if not self.examples[i].requires_grad}

    def _conversion_for(self, i: int) -> Callable[..., Tensor]:
        if is_data_assigned(self.nodes[i]):
            return _as_itself
        return _as_view if self._may_be_written(self.examples[i]) else _as_whole

    def _may_be_written(self, x: Tensor) -> bool:
        """Return whether the graph writes to `x`, or returns a view through which the caller may.

        A write through `data` counts too, although that has its own version.
        """

        def aliases_among(nodes: Iterable[Any]) -> list[Tensor]:
            values = (node.meta.get("example_value") for node in nodes)
            plain = (y for y in values if type(y) in TRACED_TYPES and y.layout is torch.strided)
            return [y for y in plain if storage_id(y) == storage_id(x)]

        returned = aliases_among(self.module.graph.output_node().all_input_nodes)
        is_written = any(x._version for x in aliases_among(nodes_of(self.module)))
        return is_written or any(y.requires_grad >= x.requires_grad for y in returned)

    def take_boxes(self) -> None:
        """Find the box that the graph reads of each input, and make that box the real input.

        The graph's calls must have been wrapped to defer, so that they ask for no more than they read.
        """
        graph, entered = self.module.graph, {}
        for i in self.reads:
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                entered[i] = node = graph.call_function(_deferred_again)
            self.nodes[i].replace_all_uses_with(node)
            node.args, node.meta["example_value"] = (self.nodes[i], i), self.examples[i]
        self.module.recompile()
        # The backend's own run tells of errors and gathers.
        token, has_run = _READS.set(self.reads), False
        with suppress(Exception), without_gather_warnings(), outside_checkpoints():
            run_on_examples(self.module, self.examples)
            has_run = True
        _READS.reset(token)
        for i, reads in self.reads.items():
            box = reads.without_repeats(reads.boxes[0]) if has_run and len(reads.boxes) == 1 else ()
            if box and any(reads.boxes[0]) and (box_for := _box_finder(box, self.examples)):
                reads.is_known, self.conversions[i], x = True, partial(_as_box, box_for), reads.example
                with backend_fake_mode():
                    self.real_inputs[i] = torch.empty(lengths(box, x.shape), dtype=x.dtype, device=x.device)
                self.nodes[i].meta["example_value"] = self.real_inputs[i]
                entered[i].args += (repr((x.shape, x.stride(), reads.boxes)),)
            else:
                entered[i].replace_all_uses_with(self.nodes[i])
                graph.erase_node(entered[i])
        self.module.recompile()

    def compiled(self, compile_graph: Callable[[], CompiledFn]) -> CompiledFn:
        """Compile the graph, and wrap it so that each call converts the deferred inputs."""
        conversions = self.conversions
        # The backend looks for aliases among these, and with freezing it reads the module's. It knows them by id.
        for value in filter(_stands_for_deferred, [*self.real_inputs, *self.module.buffers()]):
            if not value.requires_grad:
                value.data = _as_whole(value, ())
        token = _READS.set(self.reads)
        try:
            graph = compile_graph()
        finally:
            _READS.reset(token)

        @never_compile
        def run(*args: Any) -> Any:
            return graph(*[conversions[i](x, args) if i in conversions else x for i, x in enumerate(args)])

        return run if conversions else graph


read_inputs_through(Deferred, "_graph_input")
