"""`grid_sample` of a split input. Each rank fetches the box of rows that its part of the grid reaches."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.groups import MESHES
from shardwise._dispatch.call import Call
from shardwise._dispatch.padding import with_extra_row
from shardwise._dispatch.registry import decomposition
from shardwise._dispatch.scaling import warn_of_scaling
from shardwise._graph.multi_step_op import MultiStepOp, run_multi_step
from shardwise._layout import Layout, StaticLayout, guessing
from shardwise._layout.arranging import also_over, axes_on, in_ranges, longest
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.indexing.plan import from_front, to_front
from shardwise._ops.indexing.remote_rows import distributed_gather
from shardwise._ops.indexing.routing import SplitTable
from shardwise._ops.pieces import accumulation_dtype, broadcast_along, shared_piece, wrap_result
from shardwise._plan_seam import replaced_in_plan
from shardwise._torch.functions import make_apply
from shardwise._torch.higher_order import as_top_level_code

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


@decomposition("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(call: Call) -> Any:
    (x, grid), shape = (operand.tensor for operand in call.operands), call.output.shape
    source, offer = in_ranges(call.layout, x.shape, range(x.ndim)), call.operands[1].layout
    spatial = range(2, x.ndim)
    if not axes_on(source, spatial) or any(guard_or_false(t.numel() == 0) for t in (x, grid)):
        return NotImplemented
    if not (offer.splits or call.keeps_split):  # a plain grid gives a plain result
        return NotImplemented

    # The result lies as the grid does, and along the batch and the channels as the input does.
    result = source.without(*spatial)
    for split in offer.splits:
        if split.dim + 1 in spatial and not split.strided and not set(split.axes) & result.split_axes:
            result = (
                result if result.on(split.dim + 1) else result.with_splits([*result.splits, split.at(split.dim + 1)])
            )
    for axes in (*(split.axes for split in source.splits), *(split.axes for split in offer.splits)):
        same = [split.dim for split in source.splits if split.axes == axes and split.dim in spatial]
        dim = longest(shape, same) or longest(shape, spatial) or 2
        result = also_over(result, dim, shape[dim], set(axes) - result.split_axes)
    points = result.with_splits(split.at(max(split.dim - 1, 0)) for split in result.off(1))

    dtype = call.result_dtype
    pieces = [
        shared_piece(t, layout, result).to(accumulation_dtype(dtype)) for t, layout in ((x, source), (grid, points))
    ]
    sampler = _Sampler(source.static, call["interpolation_mode"], call["padding_mode"], call["align_corners"])
    sizes = [*x.shape, *source.flat_sizes]
    local = _traced_sample(sampler, sizes, *pieces) if call.traced else sampler.sample(pieces[0], pieces[1], sizes)
    return wrap_result(call, local.to(dtype), result)


class _Sampler(NamedTuple):
    """The static arguments of one `grid_sample`. Its `forward` and `backward` are what a graph calls."""

    source: StaticLayout
    mode: int
    padding: int
    corners: bool

    def sample(self, piece: Tensor, grid: Tensor, sizes: Sequence[int]) -> Tensor:
        """Sample at this rank's `grid`, differentiably. `sizes` has the input's shape, and then its layout's sizes."""
        rest = iter(sizes)
        shape = tuple(islice(rest, piece.ndim))
        layout = self.source.unflatten(MESHES[self.source.mesh], rest)
        dims, coordinates = [dim for dim in layout.split_dims if dim > 1], list(grid.unbind(-1))
        rows = []
        for dim in dims:
            at = self._pixels(coordinates[1 - dim], shape[dim])
            rows.append(self._reach(at, shape[dim], layout, dim))
            if len(rows[-1]) < shape[dim]:
                coordinates[1 - dim] = self._within(at, rows[-1], shape[dim])
        table = SplitTable.of(shape, layout, dims)
        indices = [
            broadcast_along(torch.arange(r.start, r.stop, device=piece.device), i, len(dims))
            for i, r in enumerate(rows)
        ]
        indices = [index[(None,) * (len(dims) - index.ndim)] for index in indices]
        box = from_front(distributed_gather(to_front(piece, dims), table, tuple(map(len, rows)), *indices), dims)
        if tuple(map(len, rows)) == table.shape and box.nbytes >= guessing.LARGE and len(layout.mesh.ranks) > 1:
            problem = (
                f"has a grid that reaches all of its input {shape}, so this rank fetches that whole. Sort the points."
            )
            warn_of_scaling("whole", "grid_sample", problem, on_all_ranks=False)
        return self._on_box(box, torch.stack(coordinates, -1))

    def _on_box(self, box: Tensor, grid: Tensor) -> Tensor:
        """Run torch's kernel. Empty tensors get an extra row, since it refuses them or gives them no gradient."""
        shape = (*box.shape[:2], *grid.shape[1:-1])
        for dim in (dim for dim in range(2) if not box.shape[dim]):
            box = with_extra_row(box, dim, 0)
        for dim in (dim for dim in range(grid.ndim - 1) if not grid.shape[dim]):
            grid = with_extra_row(grid, dim, 0)
        return torch.grid_sampler(box, grid, self.mode, self.padding, self.corners)[tuple(map(slice, shape))]

    def _pixels(self, coordinate: Tensor, size: int) -> Tensor:
        """Convert a coordinate from the range [-1, 1] to pixels."""
        return (coordinate + 1) * ((size - 1) / 2) if self.corners else (coordinate + 1) * (size / 2) - 0.5

    def _reach(self, at: Tensor, size: int, layout: Layout, dim: int) -> range:
        """Return the rows of `dim` that the points `at` read, which are at least two.

        The range has the input's own edge wherever a point passes that, so that the kernel pads the box as it would the
        input.
        """
        low, high = coordinate_range(at, layout, dim)
        if not (math.isfinite(low) and math.isfinite(high)):
            return range(size)
        first, last = math.floor(low) - 1 - (self.mode == CUBIC), math.floor(high) + 2 + (self.mode == CUBIC)
        if self.padding == REFLECTION:
            first, last = min(first, 2 * (size - 1) - last), max(last, -first)
        first = max(min(first, size - 2), 0)
        return range(first, min(max(last + 1, first + 2), size))

    def _within(self, at: Tensor, rows: range, size: int) -> Tensor:
        """Return the grid coordinate of the pixels `at` in a tensor that has only these `rows`."""
        if self.mode == NEAREST:
            at = at.round() - rows.start
        else:
            on_edge, at = (at == 0) | (at == size - 1), at - rows.start
            if self.mode == LINEAR:
                # Rounding must not take a point into the next cell, which has another slope.
                margin, fraction = 2 * len(rows) * torch.finfo(at.dtype).eps, at.detach() - at.detach().floor()
                at = at + (fraction.clamp(margin, 1 - margin) - fraction)
                at = at if self.padding == ZEROS else torch.where(on_edge, at.detach(), at)
        return at * (2 / (len(rows) - 1)) - 1 if self.corners else (2 * at + 1) / len(rows) - 1

    def forward(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        return [self.forward_shapes(tensors, sizes)[0].copy_(self.sample(tensors[0], tensors[1], sizes))]

    def forward_shapes(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        return [tensors[0].new_empty(*tensors[0].shape[:2], *tensors[1].shape[1:-1])]

    def backward(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        with as_top_level_code(), torch.enable_grad():
            piece, grid = (x.detach().requires_grad_() for x in tensors[:2])
            found = torch.autograd.grad(self.sample(piece, grid, sizes), (piece, grid), tensors[2])
        return [out.copy_(x) for out, x in zip(self.backward_shapes(tensors, sizes), found, strict=True)]

    def backward_shapes(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in tensors[:2]]


class _TracedSample(Function):
    """`grid_sample` as one op of a graph, whose backward fetches the box again.

    The box's size depends on the grid's values, so a graph cannot save it.
    """

    @staticmethod
    def forward(ctx: Any, sampler: _Sampler, sizes: list[int], piece: Tensor, grid: Tensor) -> Tensor:
        ctx.job, ctx.numbers = sampler, sizes
        ctx.save_for_backward(piece, grid)
        return run_multi_step(
            "grid_sample", MultiStepOp(sampler.forward, sampler.forward_shapes), [piece, grid], sizes
        )[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        multi_step = MultiStepOp(ctx.job.backward, ctx.job.backward_shapes)
        return None, None, *run_multi_step("grid_sample backward", multi_step, [*ctx.saved_tensors, grad], ctx.numbers)


_traced_sample = make_apply(_TracedSample)


@replaced_in_plan
def coordinate_range(at: Tensor, layout: Layout, dim: int) -> Sequence[float]:
    """Return the lowest and the highest of the coordinates `at`, which point into `dim` of an input with `layout`."""
    return torch.stack(at.detach().aminmax()).tolist() if at.numel() else (0, 0)
