"""This module splits `flex_attention`. In a graph, torch's own op runs if each rank has whole sequences.

Otherwise the block mask sets the schedule, and `score_mod` and `mask_mod` run on tiles. They get global indices either
way.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.attention.flex_attention import noop_mask

from shardwise._compile.higher_order import KEPT_IN_PROCESS, RULES
from shardwise._dispatch.call import ArgumentSlot, Operand
from shardwise._dispatch.gather import ExternalCall, gather_warning_for
from shardwise._layout import Shape
from shardwise._layout.sizes import ceil_div, equal, guard_or_false
from shardwise._ops.attention.blocks import (
    EMPTY,
    FULL,
    PARTIAL,
    BlockGrid,
    BlockSelection,
    Integers,
    States,
    StatesOf,
    states_of,
)
from shardwise._ops.attention.blockwise import AttentionConfig, AttentionPlan, as_under_autocast
from shardwise._ops.attention.masks import Masking, can_inspect
from shardwise._ops.attention.operands import piece_for, unexpanded_mask
from shardwise._ops.attention.places import indices_of, length_of, place_of
from shardwise._ops.attention.schedule import RingGroup, Schedule
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import common_mesh, layout_on, traced, whole
from shardwise._torch.attention import FLEX_TRAINS_CAPTURED_RESULTS, enabled_backends
from shardwise._torch.dispatcher import disable_current_modes, tree_leaves
from shardwise._torch.higher_order import as_top_level_code, indexing_by_tensors

RowUses = dict[Node, int]
"""This maps each node that indexes a captured tensor by the query's index to that index's position."""


class Mod(NamedTuple):
    """This wraps a `score_mod` or a `mask_mod` as Dynamo has traced it, and runs it on a tile.

    The function takes the score if `takes_score`, then the indices of the sample, head, query and key, and then what it
    has captured.
    """

    function: Callable[..., Tensor]
    takes_score: bool
    local_rows: RowUses
    """These nodes read a captured tensor of which a rank holds only the rows of its own queries."""

    @property
    def _inputs(self) -> list[Node]:
        return list(self.function.graph.find_nodes(op="placeholder")) if isinstance(self.function, GraphModule) else []

    @property
    def does_nothing(self) -> bool:
        if not isinstance(self.function, GraphModule):
            return self.function is noop_mask
        (result,) = self.function.graph.output_node().all_input_nodes
        return result is self._inputs[0] if self.takes_score else result.target == "new_ones"

    def uses(self, captured: int) -> bool:
        """Tell whether the function reads the captured value at this position."""
        return not self._inputs or bool(self._inputs[4 + self.takes_score + captured].users)

    def rows_of(self, captured: int) -> tuple[int, RowUses] | None:
        """Return the dim of a captured tensor that only the query's index ever indexes, and the nodes that do so."""
        if not (inputs := self._inputs):
            return None
        numbers = inputs[self.takes_score : 4 + self.takes_score]
        query, uses, dims = numbers[2], RowUses(), set[int]()
        pending = [(inputs[4 + self.takes_score + captured], 0)]
        while pending:
            tensor, dim = pending.pop()
            for user in tensor.users:
                if user.target is not operator.getitem or user.args[0] is not tensor:
                    return None
                index = _as_tuple(user.args[1])
                before = index[: index.index(query)] if query in index else index
                if not all(type(item) is int or item in numbers for item in before):
                    return None
                if query in index:
                    uses[user] = len(before)
                    dims.add(dim + len(before))
                else:
                    pending.append((user, dim + len(index)))
        return (dims.pop(), uses) if len(dims) == 1 else None

    def on_tile(self, scores: Sequence[Tensor], indices: Sequence[Tensor], captured: Sequence[Any], top: int) -> Tensor:
        """Run the mod on every combination of the four `indices`. `top` is the index of this rank's first query."""

        def for_one(*numbers: Tensor) -> Tensor:
            if self.local_rows:
                return _WithLocalRows(self, top).run(*numbers, *captured)
            return self.function(*numbers, *captured)

        function = for_one
        for mapped in reversed(range(4)):
            function = torch.vmap(function, (0,) * len(scores) + tuple(0 if i == mapped else None for i in range(4)))
        tracked = torch.is_grad_enabled()
        with as_top_level_code(), torch.set_grad_enabled(tracked), indexing_by_tensors():
            return function(*scores, *indices)


class _WithLocalRows(Interpreter):
    """This interpreter runs a mod with the query's index shifted wherever it reads this rank's rows of a tensor."""

    def __init__(self, mod: Mod, top: int) -> None:
        assert isinstance(mod.function, GraphModule)  # only a traced function has `local_rows`
        super().__init__(mod.function)
        self._uses, self._top = mod.local_rows, top

    def fetch_args_kwargs_from_env(self, node: Node) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        if node in self._uses:
            index = list(_as_tuple(args[1]))
            index[self._uses[node]] = index[self._uses[node]] - self._top
            args = args[0], tuple(index)
        return args, kwargs


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


_NO_BLOCKS = 1 << 30
"""Torch reports this block size when no block mask was given."""


class FlexPattern(NamedTuple):
    """This is the mask pattern of `flex_attention`.

    Its extras are the captured tensors, and then any table of the block mask's states. Its numbers are the captured
    ints.
    """

    score_mod: Mod
    mask_mod: Mod
    kinds: tuple[list[type | None], list[type | None]]
    """For each of the two mods, this says whether each capture is a tensor or an int, or None if it is unused."""
    block: tuple[int, int] | None
    """This is the block size of the block mask, if there is one."""

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        own = ring.row_places[ring.rank]
        top = own.start if isinstance(own, slice) else 0
        may_offload = may_offload and not (self.score_mod.local_rows or self.mask_mod.local_rows)

        def captured(tensors: Sequence[Tensor]) -> list[list[Any]]:
            sources: dict[type, Any] = {Tensor: iter(tensors), int: iter(ring.pattern_numbers)}
            return [[kind and next(sources[kind]) for kind in kinds] for kinds in self.kinds]

        def modify(scores: Tensor, indices: list[Tensor], tensors: Sequence[Tensor]) -> Tensor:
            return self.score_mod.on_tile([scores], indices, captured(tensors)[0], top)

        def seen(indices: list[Tensor]) -> Tensor:
            found = unexpanded_mask(self.mask_mod.on_tile([], indices, captured(extras)[1], top))
            if self.block is None:
                return found
            states = _selected(extras[-1], [*indices[:2], *(i // n for i, n in zip(indices[2:], self.block))])
            return (states == FULL) | (found & (states == PARTIAL))

        masked = self.block is not None or not self.mask_mod.does_nothing
        looks = self.block is not None and can_inspect(extras[-1], ring)
        return Masking(
            self._by_blocks(ring, extras[-1], may_offload) if looks else ring.dense(False, masked, may_offload),
            seen=seen if masked else None,
            modify=None if self.score_mod.does_nothing else modify,
            irregular=looks,
        )

    def _by_blocks(self, ring: RingGroup, table: Tensor, may_offload: bool) -> Schedule:
        """Return the schedule that skips the blocks which the block mask hides."""
        with disable_current_modes():
            if ring.same_batch and all(map(length_of, ring.batch)):
                table = _selected(table, [indices_of(place, table.device) for place in ring.batch])
            else:  # all ranks of the ring group must count the same blocks
                table = table.flatten(0, 1)[None]
            some, every = torch.stack([table.amax(1) != EMPTY, table.amin(1) == FULL]).cpu().numpy()

        def make() -> Schedule:
            assert self.block is not None
            return ring.schedule_for(_on_grid(ring.grid, some, every, self.block), may_offload)

        return ring.cached_schedule((self.block, some.tobytes(), every.tobytes(), may_offload), make)


class RegisteredFlexPattern(NamedTuple):
    """This names a `FlexPattern` by its number, since a graph's calls hold plain data only."""

    number: int

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        return _REGISTERED[self.number].resolve(ring, extras, causal, may_offload)


_REGISTERED: list[FlexPattern] = []
"""AOTAutograd caches no graph that names one of these patterns, so each process fills this list itself."""


def _selected(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Index the first dims of `table`, skipping those of size 1, where one sample or head stands for all."""
    for dim, index in enumerate(indices):
        table = table if table.shape[dim] == 1 else table.index_select(dim, index)
    return table


def _on_grid(grid: BlockGrid, some: Any, every: Any, block: tuple[int, int]) -> StatesOf:
    """Translate states from the block mask's blocks to ours, each of which touches a rectangle of those."""

    def counted(flags: Any, dim: int) -> Any:
        return np.insert(flags.cumsum(dim, dtype=np.int32), 0, 0, dim)

    def anywhere(counts: Any, dim: int, first: Integers, last: Integers) -> Any:
        return counts.take(last // block[dim - 1] + 1, dim) > counts.take(first // block[dim - 1], dim)

    (queries, keys), down = grid, [counted(flags, 1) for flags in (some, ~every)]

    def states(chosen: BlockSelection) -> States:
        rows = (anywhere(counts, 1, queries.first[chosen], queries.last[chosen]) for counts in down)
        seen, not_full = (anywhere(counted(flags, 2), 2, keys.first, keys.last) for flags in rows)
        return states_of(seen, ~not_full)

    return states


def _table(lists: Sequence[Tensor | None], columns: int) -> Tensor:
    """Build a dense table of block states from a block mask's counts and indices of partial and of full blocks."""
    table = None
    for state, (counts, indices) in ((PARTIAL, lists[:2]), (FULL, lists[2:])):
        if counts is not None and indices is not None:
            counts, indices = whole(counts), whole(indices).long()
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
            table = counts.new_zeros(*counts.shape, columns + 1, dtype=torch.uint8) if table is None else table
            table = table.scatter(-1, indices.masked_fill(~listed, columns).clamp(max=columns), state)
    assert table is not None
    return table[..., :columns]


def _flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    split = [x for x in tree_leaves((q, k, v, block_mask, score_captures, mask_captures)) if type(x) is ShardTensor]
    mesh, is_traced = reduce(common_mesh, [x._spec.layout.mesh for x in split]), traced(split[0])
    if not equal(k.shape[:-1], v.shape[:-1]) or any(guard_or_false(x.numel() == 0) for x in (q, k, v)):
        raise refusal(
            f"flex_attention got a query {tuple(q.shape)}, a key {tuple(k.shape)} and a value {tuple(v.shape)}. None "
            "may be empty, and the last two may differ in their width only."
        )
    mods, captures = [Mod(score_mod, True, {}), Mod(block_mask[-1], False, {})], (score_captures, mask_captures)
    block: tuple[int, int] | None = int(block_mask[-3]), int(block_mask[-2])
    # Torch's eager code reads the mask's function and not its lists, which tells if there are only lists.
    if block == (_NO_BLOCKS, _NO_BLOCKS) or (mods[1].does_nothing and not is_traced):
        block = None
    matrices = any(_is_split_matrix(x, (q.shape[-2], k.shape[-2])) for x in (*score_captures, *mask_captures))
    operands = as_under_autocast([q, k, v])
    learns = any(isinstance(x, Tensor) and x.requires_grad for x in score_captures) and torch.is_grad_enabled()
    # Outside a graph torch has no fused kernel, and would hold all scores.
    if is_traced and not matrices and (FLEX_TRAINS_CAPTURED_RESULTS or not learns):
        attention = AttentionPlan(mesh, operands, False, is_traced)
        if attention.strategy.has_whole_sequences:
            return _by_torch(attention, operands, score_mod, block_mask, scale, options, captures)
    attention = AttentionPlan(mesh, operands, block is not None or matrices, is_traced)

    extras, numbers, kinds = list[Tensor](), list[int](), (list[type | None](), list[type | None]())
    for mod, values, noted in zip(mods, captures, kinds, strict=True):
        for position, value in enumerate(values):
            noted.append(None if not mod.uses(position) else Tensor if isinstance(value, Tensor) else int)
            if noted[-1] is Tensor:
                extras.append(_captured(attention, mod, position, value, is_traced))
            elif noted[-1] is int:
                numbers.append(value)
    if block:
        extras.append(_table(block_mask[2:6], ceil_div(k.shape[-2], block[1])))
    functions = FlexPattern(mods[0], mods[1], kinds, block)
    if is_traced:
        _REGISTERED.append(functions)
    wants_max = bool(options.get("OUTPUT_MAX"))  # which no fused kernel gives
    pattern = RegisteredFlexPattern(len(_REGISTERED) - 1) if is_traced else functions
    config = AttentionConfig(pattern, False, float(scale), () if wants_max else enabled_backends())
    out, *statistics = attention.run(config, operands, extras, numbers, 1 + wants_max)
    if options.get("BACKEND") != "FLASH":
        statistics = [x / math.log(2) for x in statistics]
    return out, statistics[0], statistics[1] if wants_max else torch.empty(0, device=q.device)


def _by_torch(
    attention: AttentionPlan,
    operands: Sequence[Tensor],
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    captures: Sequence[Sequence[Any]],
) -> tuple[Tensor, Tensor, Tensor]:
    """Run torch's op on this rank's samples and heads, so that Inductor generates its fused kernel."""
    strategy, rows = attention.strategy, attention.strategy.rows
    places = [place_of(rows, dim, size) for dim, size in enumerate(attention.shape[:2])]
    sample, head = (int(place.start) for place in places if isinstance(place, slice))

    def own_blocks(x: Tensor) -> Tensor:
        """Take this rank's part of a list of the block mask. Torch repeats samples or heads that are too few."""
        x = whole(x)
        for dim, place in enumerate(places):
            if rows.on(dim) and not guard_or_false(x.shape[dim] == 1):
                x = x.index_select(dim, indices_of(place, x.device) % x.shape[dim])
        return x

    def score_by_global_index(score: Tensor, b: Tensor, h: Tensor, *rest: Any) -> Tensor:
        return score_mod(score, b + sample, h + head, *rest)

    def mask_by_global_index(b: Tensor, h: Tensor, *rest: Any) -> Any:
        return block_mask[-1](b + sample, h + head, *rest)

    lists = [own_blocks(x) if isinstance(x, Tensor) else x for x in block_mask[:-1]]
    plain = [
        tuple(piece_for(x, rows.mesh.whole, x.ndim, strategy.work_axes) if isinstance(x, Tensor) else x for x in values)
        for values in captures
    ]
    out, *statistics = torch.ops.higher_order.flex_attention(
        *attention.reshard(*operands), score_by_global_index, (*lists, mask_by_global_index), scale, options, *plain
    )
    # These stay split by heads, so that nothing is sent for them unless they are used.
    lse, row_max = (x if x.ndim == 1 else attention.statistic(x, rows) for x in statistics)
    return attention.result(out), lse, row_max


def _is_split_matrix(x: Any, lengths: Shape) -> bool:
    """Tell whether a captured value is a split tensor that is as large as one head's scores."""
    if type(x) is not ShardTensor or not x._spec.layout.splits or guard_or_false(lengths[0] == 1):
        return False
    return x.ndim > 1 and guard_or_false(x.numel() >= math.prod(lengths))


def _captured(attention: AttentionPlan, mod: Mod, position: int, x: Tensor, is_traced: bool) -> Tensor:
    """Give this rank a captured tensor: all of it, or for a matrix that is indexed by query, its own queries' rows."""
    rows, row = attention.strategy.rows, len(attention.shape) - 2
    layout = rows.mesh.whole
    if _is_split_matrix(x, attention.shape[-2:]):
        found, split = mod.rows_of(position), rows.plain_split(row)
        if found and split and guard_or_false(x.shape[found[0]] == attention.shape[row]):
            layout = layout.with_splits([split.at(found[0])])
            mod.local_rows.update(found[1])
        operand = Operand("a captured tensor", ArgumentSlot(0), x, layout_on(rows.mesh, x))
        if warn := gather_warning_for(ExternalCall("flex_attention", is_traced), [(operand, layout)], to_align=True):
            warn()
    return piece_for(x, layout, x.ndim, attention.strategy.work_axes)


RULES["flex_attention"] = _flex_attention
KEPT_IN_PROCESS.add("flex_attention")
