"""`local_map` itself: put pieces in place of the arguments and weights, call the function, and join its results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement

from shardwise._api.local_map.arguments import Widths, enter
from shardwise._api.local_map.results import leave, raised, reduced
from shardwise._layout import Layout
from shardwise._refusal import refusal
from shardwise._tensor.conversions import checked_from_local, mesh_key
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.scope import SCOPE

EDGES = ("constant", "circular", "reflect", "replicate")
NO_SPLIT_ARGUMENT = "local_map got no ShardTensor to put a halo round. Split an argument first."


def local_map(
    function: Callable[..., Any],
    *,
    halo: int | Mapping[int, int] = 0,
    edge: str = "constant",
    placements: Sequence[Placement] | None = None,
) -> Callable[..., Any]:
    """`function`, made to take ShardTensors and run on this rank's pieces.

    Results are joined as the first ShardTensor argument lies, or as `placements` says. `halo` adds so many rows
    on both sides of each split dim, or of the dims that it names; beyond the tensor they follow `edge`, a mode
    of `pad`. Plain tensors and modules among the arguments get the gradients of all ranks.
    """
    widths: Widths = tuple(halo.items()) if isinstance(halo, Mapping) else halo
    rows = list(halo.values()) if isinstance(halo, Mapping) else [halo]
    if edge not in EDGES or not all(type(n) is int and n >= 0 for n in rows):
        raise refusal(f"local_map got halo={halo!r} and edge={edge!r}. Give rows from 0 up, and one of {EDGES}.")
    owner = getattr(function, "__self__", function)

    def on_pieces(*args: Any, **kwargs: Any) -> Any:
        tensors = leaves_of((args, kwargs))
        lead = next((x for x in tensors if isinstance(x, ShardTensor)), None)
        if lead is None:
            if widths:
                raise refusal(NO_SPLIT_ARGUMENT)
            return function(*args, **kwargs)
        modules = leaves_of((owner, args, kwargs), nn.Module)
        slots = [(part._parameters, name) for m in modules for part in m.modules() for name in part._parameters]
        slots = [(table, name) for table, name in slots if table[name] is not None]
        weights = [table[name] for table, name in slots]
        pieces = enter(lead, [*tensors, *weights], widths, edge)
        rest = iter(pieces)
        args, kwargs = map_leaves(lambda x, _: next(rest), (args, kwargs))
        like = replace_like(None)  # work on pieces is never cut again, and may call kernels that need memory
        try:
            _put(slots, pieces[len(tensors) :])
            result = function(*args, **kwargs)
        except Exception as error:
            if torch.compiler.is_compiling():
                raise
            raise raised(lead, error) from error
        finally:
            _put(slots, weights)
            replace_like(like)
        outputs = leave(lead, leaves_of(result), pieces, widths, placements)
        if placements is not None:
            outputs = [
                reduced(checked_from_local(y, mesh_key(lead.device_mesh), placements, "infer", None)) for y in outputs
            ]
        rest = iter(outputs)
        return map_leaves(lambda y, _: next(rest), result)

    return on_pieces


def replace_like(like: Layout | None) -> Layout | None:
    """Set the scope's `like`, and return the one that it had. A graph has no use for it."""
    if not torch.compiler.is_compiling():
        like, SCOPE.like = SCOPE.like, like
    return like


def _put(slots: list[tuple[dict[str, Any], str]], weights: list[Tensor]) -> None:
    for (table, name), weight in zip(slots, weights, strict=True):
        table[name] = weight
