"""Interpolation, by one of three programs.

An enlargement by a power of two is a stencil. Any other resizing is a weighted sum of a few rows, the *taps*, along
each split dim, or on a GPU one fused kernel for all dims.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.padding import never_empty, with_extra_row
from shardwise._dispatch.registry import Program, lowering
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import Box, HaloSpec, Rows
from shardwise._layout.sizes import ceil_div, guard_or_false, sym_max
from shardwise._ops.fusing import is_worth_fusing
from shardwise._ops.pieces import accumulation_dtype, own_piece
from shardwise._ops.rules import independent_except, rule
from shardwise._ops.spatial.stencil import Stencil, plan_stencil
from shardwise._ops.spatial.stencil_autograd import LocalKernel
from shardwise._ops.spatial.taps import Taps, fused_taps, gather_taps
from shardwise._ops.spatial.windows import Windows, cropped, splits_of
from shardwise._torch.device_cache import device_cache
from shardwise._torch.tracing import is_traced

_RESAMPLERS = """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa"""
_RADII = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3}
MOST_FUSED_FACTOR = 4
"""The fused backward has a line of code for each result that reads a row."""

rule(_RESAMPLERS, lambda call: independent_except(call, range(2, call.x.ndim)))
rule(
    "grid_sampler grid_sampler_2d grid_sampler_3d",
    "batch channel _ _, batch h w _ -> batch channel h w | batch channel _ _ _, batch d h w _ -> batch channel d h w",
)


class _Filter(NamedTuple):
    """The interpolation op of one call, with its settings. Calling it resizes a plain tensor."""

    op: Any
    radius: int
    """How many source rows a result reads on each side, before antialiasing widens that. It is 0 for "nearest"."""
    antialias: bool
    corners: list[bool]
    """The argument `align_corners` in a list, which is empty if the op has none."""
    scales: list[float | None]

    @staticmethod
    def of(call: Call) -> "_Filter":
        op, count = call.op.overloadpacket.default, call.x.ndim - 2
        radius = next(radius for kind, radius in _RADII.items() if kind in op.name())
        if call.op is op:
            scales = [call[name] for name in list(parameters_of(op))[-count:]]
        else:
            scales = list(call["scale_factors"] or [None] * count)
        return _Filter(op, radius, op.name().endswith("_aa"), [call["align_corners"]] if radius else [], scales)

    def __call__(self, x: Tensor, sizes: list[int], scales: list[float | None]) -> Tensor:
        if not is_traced(x):
            return self.op(x, sizes, *self.corners, *scales)
        # Only this overload has a backward for symbolic sizes. It takes sizes or factors, not both.
        exact = all(scale is None or scale % 1 == 0 for scale in scales)
        sizes_or_none, factors = (sizes, None) if exact else (None, [scale or 1.0 for scale in scales])
        return self.op.overloadpacket.vec(x, sizes_or_none, *self.corners, factors)

    def factor(self, i: int, rows: int, count: int) -> int | None:
        """Return the factor from `rows` to `count` along spatial dim `i`, if it is a power of two, or else None.

        Only with such a factor does a shifted piece get the very same weights as the whole.
        """
        factors = () if self.antialias else (1,) if any(self.corners) else (2, 1, 4, 8, 16)
        return next((n for n in factors if self.scales[i] in (None, n) and guard_or_false(count == n * rows)), None)


@lowering(_RESAMPLERS)
def resample(call: Call) -> Any:
    x, shape, kind, dims = call.x, call.output.shape, _Filter.of(call), range(2, call.x.ndim)
    if guard_or_false(x.numel() == 0) or (kind.radius and not x.is_floating_point()):  # bytes have their own rounding
        return NotImplemented
    layout = in_ranges(call.layout, x.shape, dims)
    splits = splits_of(layout, dims)
    factors = [kind.factor(i, split.total, shape[split.dim]) for i, split in splits]
    if None not in factors:
        return _enlarge(call, kind, layout, factors)
    fuses = kind.radius and not (kind.antialias or call.traced) and is_worth_fusing(x.numel(), x.device)
    fuses = fuses and all(shape[dim] <= MOST_FUSED_FACTOR * x.shape[dim] for dim in dims)
    # A factor that contradicts the size would send the taps beyond the halo.
    tapped = [(dim - 2, x.shape[dim]) for dim in dims if fuses or layout.on(dim)]
    if not call.traced and any((s := kind.scales[i]) and abs(s * n - shape[2 + i]) >= 1 for i, n in tapped):
        return NotImplemented
    return (_fused if fuses else _by_taps)(call, kind, layout)


class _ResizeKernel(NamedTuple):
    """The `WindowKernel` that resizes an input of the dtype `source` to `sizes`."""

    kind: _Filter
    sizes: list[int]
    source: torch.dtype

    def forward(self, x: Tensor, *weights: Tensor) -> tuple[Tensor]:
        return (self.kind(x, self.sizes, self.kind.scales),)

    def backward(self, grad: Tensor, x: Any, shape: Shape, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        op = getattr(torch.ops.aten, f"{self.kind.op.overloadpacket.__name__}_backward").default
        return (op(grad, self.sizes, shape, *self.kind.corners, *self.kind.scales).to(self.source),)


def _enlarge(call: Call, kind: _Filter, layout: Layout, factors: list[Any]) -> Program:
    """Plan an enlargement by a power of two, which runs the op itself on the piece and its halo."""
    halo_specs, radii = [], [kind.radius if n > 1 else 0 for n in factors]
    for (_, split), n, radius in zip(splits_of(layout, range(2, call.x.ndim)), factors, radii, strict=True):
        halo_specs.append(HaloSpec(split, split.scaled(n), -radius * n, radius * n + n - 1, 1, n, "replicate"))

    def local(results: Box, rows: Box | None) -> LocalKernel:
        sizes, made = list(call.output.shape), []
        for (dim, start, length), n in zip(rows or map(HaloSpec.read_by, halo_specs, results), factors, strict=True):
            sizes[dim] = length * n
            made.append(Rows(dim, start * n, length * n))
        return LocalKernel(_ResizeKernel(kind, sizes[2:], call.x.dtype), tuple(made))

    windows = Windows(call, layout, halo_specs)
    stencil = Stencil(local, [(radius, radius) for radius in radii], keeps_input=False)
    enlarge, join = plan_stencil(call, windows, stencil, call.x.dtype), windows.result_wrapper(call, call.result_dtype)
    return lambda x, *_: join(enlarge(windows.piece(x)))


def _by_taps(call: Call, kind: _Filter, layout: Layout) -> Program:
    """Plan a resizing that runs the op itself along the whole dims, and then weighted sums along the split ones."""
    shape, dims, dtype = call.output.shape, range(2, call.x.ndim), call.result_dtype
    halo_specs = [_halo_spec(kind, split, shape[split.dim]) for _, split in splits_of(layout, dims)]
    resized = [n if dim < 2 or layout.on(dim) else shape[dim] for dim, n in enumerate(call.x.shape)]
    windows = Windows(call, layout, halo_specs, piece=layout.local_shape(resized))
    scales = [None if layout.on(dim) else scale for dim, scale in zip(dims, kind.scales, strict=True)]
    all_taps, join = _taps(call, kind, halo_specs, windows.halo.extended), windows.result_wrapper(call, dtype)

    def program(x: Tensor, *_: Any) -> Any:
        y = never_empty(own_piece(x, layout), layout, layout.split_dims, 0)
        y = y.to(accumulation_dtype(x.dtype)) if kind.radius else y
        if len(halo_specs) < len(dims):
            if kind.antialias and layout.on(dims[-1]):  # torch's CPU kernel is wrong for a single column
                y = with_extra_row(y, dims[-1], 0)
            y = kind(y, [(y.shape if layout.on(dim) else shape)[dim] for dim in dims], scales)
        y = windows.read(windows.padded(cropped(y, layout)))
        for taps in all_taps():
            y = taps(y) if kind.radius else gather_taps(y, taps.dim, taps.index).squeeze(taps.dim + 1)
        return join(y.to(dtype))

    return program


def _fused(call: Call, kind: _Filter, layout: Layout) -> Program:
    """Plan a resizing as weighted sums along all dims, in one pass."""
    shape, dtype = call.output.shape, call.result_dtype
    splits = [layout.plain_split(dim) or Split(dim, (), (call.x.shape[dim],)) for dim in range(2, len(shape))]
    halo_specs = [_halo_spec(kind, split, shape[split.dim]) for split in splits]
    windows = Windows(call, layout, [halo_spec for halo_spec in halo_specs if halo_spec.source.axes])
    all_taps, join = _taps(call, kind, halo_specs, windows.halo.extended), windows.result_wrapper(call, dtype)
    return lambda x, *_: join(fused_taps(windows.read(windows.piece(x)), all_taps(), dtype))


def _margin(kind: _Filter, rows: int, count: int) -> int:
    """Return how many rows from its middle a result may read.

    Torch finds that middle in float32, which drifts on long dims.
    """
    radius = kind.radius * (ceil_div(rows, count) if kind.antialias else 1)
    drift = rows >> 22 if guard_or_false(rows >= 1 << 22) else 0
    return int(radius + 2 + drift)


def _halo_spec(kind: _Filter, split: Split, count: int) -> HaloSpec:
    rows = split.total
    margin = _margin(kind, rows, count) * count + rows  # one more result's rows cover every convention of alignment
    return HaloSpec(split, split.recut(count, 0, count, rows), -margin, margin + count, rows, count)


def _taps(call: Call, kind: _Filter, halo_specs: list[HaloSpec], read: Shape) -> Callable[[], list[Taps]]:
    """Return a function that gives the taps into a tensor of shape `read`. Eager code computes them only once."""
    mesh, device = call.mesh, call.x.device
    dtype = accumulation_dtype(call.x.dtype) if call.x.is_floating_point() else torch.float32

    def along(halo_spec: HaloSpec) -> Taps:
        dim, (index, weights) = halo_spec.source.dim, _rows_and_weights(kind, halo_spec, mesh, dtype, device)
        first = halo_spec.first(halo_spec.result.start(mesh)) if halo_spec.source.axes else 0
        return Taps(dim, read[dim], index - first, weights)

    def make() -> list[Taps]:
        return [along(halo_spec) for halo_spec in halo_specs]

    return make if call.traced else partial(_cached_taps, make, device)


@device_cache(maxsize=1024)
def _cached_taps(make: Callable[[], list[Taps]], device: torch.device) -> list[Taps]:
    return make()


def _rows_and_weights(
    kind: _Filter, halo_spec: HaloSpec, mesh: MeshInfo, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the rows that each of this rank's results along one dim reads, and their weights.

    The weights are torch's own, so its rounding need not be imitated. They come from running its op on combs: inputs
    that are 1 in every n-th row and 0 elsewhere, where n is more than any window is wide.
    """
    i, rows, count = halo_spec.source.dim - 2, halo_spec.source.total, halo_spec.result.total
    margin = _margin(kind, rows, count)
    teeth, others = torch.arange(2 * margin + 1, device=device), [2] * (len(kind.scales) - 1)
    combs = (torch.arange(rows, device=device) % len(teeth) == teeth.unsqueeze(1)).to(dtype)
    scales = [scale if j == i else None for j, scale in enumerate(kind.scales)]
    combs = combs.view(1, -1, *[1] * i, rows, *[1] * (len(others) - i)).expand(1, -1, *others[:i], rows, *others[i:])
    answer = kind(combs.contiguous(), [*others[:i], count, *others[i:]], scales).movedim(2 + i, 2)

    row = halo_spec.result.start(mesh)
    results = (torch.arange(sym_max(halo_spec.result.size(mesh), 1), device=device) + row).clamp(max=count - 1)
    weights, scale = answer.reshape(len(teeth), count, -1)[..., 0].T.index_select(0, results), kind.scales[i]
    if any(kind.corners) and not kind.antialias:
        middles = results * (rows - 1) // sym_max(count - 1, 1)
    else:
        centres = results.double() + (0 if "nearest" in kind.op.name() and "exact" not in kind.op.name() else 0.5)
        if any(kind.corners):
            middles = (centres * (rows - 1) / sym_max(count - 1, 1)).long()
        else:
            middles = (centres / scale if scale else centres * rows / count).long()
    first = (middles.clamp(max=rows - 1) - margin).unsqueeze(1)
    index = first + (teeth - first) % len(teeth)
    if kind.antialias:
        return index, weights
    heaviest = weights.abs().topk(max(2 * kind.radius, 1)).indices
    return index.gather(1, heaviest), weights.gather(1, heaviest)
