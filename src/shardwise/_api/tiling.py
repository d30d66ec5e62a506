"""`shardwise.tile` saves memory by running a module that treats each token alone on one part of a piece at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._api.local_map import work_layout
from shardwise._layout import Layout
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, to_local
from shardwise._tensor.spec import dense_spec

Module = TypeVar("Module", bound=nn.Module)


def tile(module: Module, dim: int, size: int = 8192) -> Module:
    """Make `module` run on up to `size` rows of this rank's piece at a time, and again in backward. Return `module`.

    Its temporaries then exist for one tile only, and it saves nothing but its input. This suits a Transformer's MLPs
    and norms. The module is changed in place, and runs eagerly inside a compiled model.

    Args:
        module: A module that takes one tensor and returns one. Each row of its result along `dim` must depend only on
            the same row of the input, which is not checked.
        dim: The dim of the rows, such as that of the tokens. It need not be split.
        size: The most rows in one rank's tile.
    """
    if not isinstance(module, nn.Module) or type(dim) is not int or type(size) is not int or size < 1:
        raise refusal(
            f"tile got a {type(module).__name__}, dim={dim!r} and size={size!r}. Give a module, a dim of its input "
            "and a number of rows from 1 up."
        )
    forward: Any = module.forward
    if getattr(forward, "func", None) is _in_tiles:
        forward = forward.args[0]
    module.forward = partial(_in_tiles, forward, dim, size)
    return module


@torch.compiler.disable
def _in_tiles(forward: Callable[[Tensor], Any], dim: int, size: int, /, *args: Any, **kwargs: Any) -> Tensor:
    x, *others = *args, *kwargs.values()
    if others or not isinstance(x, Tensor) or not -x.ndim <= dim < x.ndim:
        given = [tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__ for y in (x, *others)]
        raise refusal(f"A tiled module takes one tensor that has dim {dim}, but got {given}. Tile its parts instead.")
    dim %= x.ndim
    work = work_layout(x) if type(x) is ShardTensor else None
    split = work and work.plain_split(dim)
    count = -(-(max(split.sizes) if split else x.shape[dim]) // size)
    if count <= 1:
        return forward(x)

    def run(part: Tensor) -> Tensor:
        y = checkpoint(forward, part, use_reentrant=False) if torch.is_grad_enabled() else forward(part)
        if not isinstance(y, Tensor) or y.ndim != part.ndim or y.shape[dim] != part.shape[dim]:
            found = tuple(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise refusal(
                f"A tiled module must return one tensor with its input's dims and rows, but gave {found} for a "
                f"tile of shape {tuple(part.shape)}. Tile its parts instead."
            )
        return y

    if not (work and split):
        return torch.cat([run(part) for part in x.split(_parts(x.shape[dim], count), dim)], dim)
    # A tile is a ShardTensor of one part of each rank's piece. So all ranks make the same calls and random draws.
    piece, results = to_local(x, work, work), []
    cuts = zip(*(_parts(rows, count) for rows in split.sizes), strict=True)
    for part, sizes in zip(piece.split(_parts(piece.shape[dim], count), dim), cuts, strict=True):
        layout = work.with_splits(s._replace(sizes=sizes) if s.dim == dim else s for s in work.splits)
        y = run(_joined(part, layout))
        resized = [other for other in range(x.ndim) if other != dim and y.shape[other] != x.shape[other]]
        results.append(to_local(y, layout.without(*resized), layout.without(*resized)))
    return _joined(torch.cat(results, dim), work.without(*resized))


def _parts(rows: int, count: int) -> list[int]:
    """Return the sizes of `count` nearly equal parts of `rows`."""
    return [rows // count + (i < rows % count) for i in range(count)]


def _joined(piece: Tensor, layout: Layout) -> Tensor:
    spec = dense_spec(layout.whole_shape(piece.shape), None, piece.dtype, layout, False)
    return from_local(piece, layout, layout, spec)
