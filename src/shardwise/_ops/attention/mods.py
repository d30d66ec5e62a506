"""A `score_mod` or a `mask_mod` of `flex_attention`, as Dynamo has traced it, and how to run it on a tile."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.attention.flex_attention import noop_mask

from shardwise._torch.higher_order import as_top_level_code, indexing_by_tensors

RowUses = dict[Node, int]
"""Nodes that index a captured tensor by the query's number, each with that number's position in its index."""


class Mod(NamedTuple):
    """Its arguments are the score if it takes one, the sample, head, query and key, and then what it has captured."""

    function: Callable[..., Tensor]
    takes_score: bool
    local_rows: RowUses
    """These read a tensor of which a rank has its own queries' rows only."""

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
        return not self._inputs or bool(self._inputs[4 + self.takes_score + captured].users)

    def rows_of(self, captured: int) -> tuple[int, RowUses] | None:
        """The dim of a captured tensor that is only ever indexed by the query's number, and where that happens."""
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
        """For every combination of the four `indices`. `top` is the number of this rank's first query."""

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
    def __init__(self, mod: Mod, top: int) -> None:
        super().__init__(mod.function)  # type: ignore[arg-type]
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
