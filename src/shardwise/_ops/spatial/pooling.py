"""Pooling with windows of a fixed size, as a stencil, and unpooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.reduce import neutral_element
from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition, lowering
from shardwise._layout import MeshInfo, Shape
from shardwise._layout.arranging import axes_on, in_ranges
from shardwise._layout.halo import Box, HaloSpec, Rows, sliding, sliding_reach
from shardwise._layout.sizes import ceil_div, equal, guard_or_false
from shardwise._ops.pieces import accumulation_dtype, broadcast_along, wrap_result
from shardwise._ops.rules import rule
from shardwise._ops.spatial.stencil import Stencil, plan_stencil
from shardwise._ops.spatial.stencil_autograd import LocalKernel
from shardwise._ops.spatial.windows import Windows, per_dim, splits_of
from shardwise._torch.tracing import is_traced

_AVERAGES, _MAXIMA = "avg_pool{0}d", "max_pool{0}d max_pool{0}d_with_indices"

for _n in (1, 2, 3):
    _window = " _" * _n
    rule(f"{_AVERAGES} {_MAXIMA}".format(_n), f"...{_window}")
    rule(f"max_unpool{_n}d", f"...{_window}, ...{_window}")
    rule(f"fractional_max_pool{_n}d", f"...{_window}, ... _")


def in_all_dims(names: str) -> list[str]:
    """Return the op names in the template `names` for 1, 2 and 3 dims."""
    return [names.format(n) for n in (1, 2, 3)]


def pooled_dims(call: Call) -> range:
    """Return the dims that the op pools. The digit in its name tells how many they are."""
    return range(call.x.ndim - int(next(filter(str.isdigit, call.op.name()))), call.x.ndim)


class _PoolKernel(NamedTuple):
    """A pool's `WindowKernel`: torch's op and backward, which work in `dtype` on an input of the dtype `source`."""

    ops: tuple[Any, Any]
    options: list[Any]
    """The arguments after the tensors."""
    lifted: bool
    """Whether a pool along one dim runs as one along two, since torch has no kernels of its own for it."""
    source: torch.dtype
    dtype: torch.dtype

    def forward(self, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        found = self.ops[0]((x.unsqueeze(-2) if self.lifted else x).to(self.dtype), *self.options)
        found = (found,) if isinstance(found, Tensor) else found
        return [t.squeeze(-2) for t in found] if self.lifted else found

    def backward(self, grad: Tensor, x: Any, shape: Shape, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        # The kernel reads only the shape of its input, so that can hold the result.
        writes = x is None and not is_traced(grad)
        if x is None:
            x = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=memory_format_of(grad))
        grad, x, *indices = [t.unsqueeze(-2) if self.lifted else t for t in (grad, x.to(grad.dtype), *saved)]
        kernel, out = (self.ops[1].grad_input, {"grad_input": x}) if writes else (self.ops[1].default, {})
        found = kernel(grad, x, *self.options, *indices, **out)
        return ((found.squeeze(-2) if self.lifted else found).to(self.source),)


class _Pooling:
    """The windows of one pooling call. `family` is the op's name, with a placeholder for the number of dims."""

    def __init__(self, call: Call, family: str, fill: Any, edge: str) -> None:
        self.call, self.family, self.dims = call, family, pooled_dims(call)
        self.kernel = per_dim(call["kernel_size"], len(self.dims))
        self.stride = per_dim(call["stride"], len(self.dims), self.kernel)
        self.padding = per_dim(call["padding"], len(self.dims))
        self.dilation = per_dim(call.get("dilation"), len(self.dims), 1)
        layout, self.halo_specs = in_ranges(call.layout, call.x.shape, self.dims), []
        for i, split in splits_of(layout, self.dims):
            span = (self.kernel[i] - 1) * self.dilation[i] + 1
            halo_spec = sliding(split, call.output.shape[split.dim], span, self.stride[i], self.padding[i])
            self.halo_specs.append(halo_spec._replace(edge=edge, period=self.dilation[i]))
        self.windows = Windows(call, layout, self.halo_specs, fill)

    def plan(self, dtype: torch.dtype, joins: bool = False) -> Callable[[Tensor], Any]:
        """Return the function that pools a piece. With `joins`, the kernel sees every window whole, halo included."""
        call = self.call

        def local(results: Box, rows: Box | None) -> LocalKernel | None:
            padding, made = list(self.padding), []
            for wanted in results:
                padding[self.dims.index(wanted.dim)] = 0
            for spec, wanted, (dim, start, length) in zip(self.halo_specs, results, rows or (), strict=False):
                i = self.dims.index(dim)
                pad = padding[i] = start - spec.first(wanted.start)
                travel = length + 2 * pad - spec.span(0, 1)
                count = travel // spec.step + 1
                if call["ceil_mode"]:  # a last window that overshoots must start before the padding
                    count = min(ceil_div(travel, spec.step) + 1, ceil_div(length + pad, spec.step))
                if joins or not 0 <= pad <= self.kernel[i] // 2 or count < wanted.length or length < spec.span(0, 1):
                    return None
                made.append(Rows(dim, wanted.start, count))
            return LocalKernel(self._kernel(padding, dtype), tuple(made))

        reaches = [sliding_reach(halo_spec, call["ceil_mode"]) for halo_spec in self.halo_specs]
        return plan_stencil(
            call, self.windows, Stencil(local, reaches, gives_indices=not call.returns_one_tensor), call.x.dtype
        )

    def _kernel(self, padding: list[int], dtype: torch.dtype) -> _PoolKernel:
        call, lift = self.call, [1] * (len(self.dims) == 1)
        options: list[Any] = [lift + self.kernel, lift + self.stride, [0] * len(lift) + padding]
        if "max" in self.family:
            options += [lift + self.dilation, call["ceil_mode"]]
        else:
            options += [call["ceil_mode"], call["count_include_pad"], call.get("divisor_override")]
        name = self.family.format(len(options[0]))
        ops = getattr(torch.ops.aten, name).default, getattr(torch.ops.aten, f"{name}_backward")
        return _PoolKernel(ops, options, bool(lift), call.x.dtype, dtype)


@lowering(in_all_dims(_AVERAGES))
def average(call: Call) -> Any:
    if not call.x.is_floating_point() or guard_or_false(call.x.numel() == 0):
        return NotImplemented
    pooling, counts_pad, mesh = _Pooling(call, _AVERAGES, 0, "constant"), call["count_include_pad"], call.mesh
    short = [r for r in pooling.halo_specs if call["ceil_mode"] or not (counts_pad or guard_or_false(r.before == 0))]
    short, result_dtype = [] if call.get("divisor_override") else short, call.result_dtype
    dtype, join = (
        accumulation_dtype(result_dtype) if short else result_dtype,
        pooling.windows.result_wrapper(call, result_dtype),
    )
    piece, pool = pooling.windows.piece, pooling.plan(dtype, bool(short))

    def program(x: Tensor, *_: Any) -> Any:
        y = pool(piece(x))
        for halo_spec in short:  # the local op has counted rows that lie outside
            span, margin, dim = halo_spec.span(0, 1), -halo_spec.before if counts_pad else 0, halo_spec.source.dim
            results = torch.arange(y.shape[dim], device=y.device) + halo_spec.result.start(mesh)
            first = results * halo_spec.step + halo_spec.before
            rows = (first + span).clamp(max=halo_spec.source.total + margin) - first.clamp(min=-margin)
            y = y * broadcast_along(span / rows.clamp(min=1).to(dtype), dim, y.ndim)
        return join(y.to(result_dtype))

    return program


@lowering(in_all_dims(_MAXIMA))
def maximum(call: Call) -> Any:
    """Plan a max pool. Its padding repeats rows of the same window, so that a window of -inf picks a real element."""
    if guard_or_false(call.x.numel() == 0):
        return NotImplemented
    dtype, dims, mesh = call.result_dtype, pooled_dims(call), call.mesh
    pooling = _Pooling(call, "max_pool{0}d_with_indices", neutral_element(call.x.dtype, "max"), "replicate")
    windows, pool = pooling.windows, pooling.plan(dtype)
    halo, join = windows.halo, windows.result_wrapper(call, dtype)
    if call.returns_one_tensor:
        return lambda x, *_: join(pool(windows.piece(x)))
    halo_specs, join_indices = (
        {spec.source.dim: spec for spec in halo.halo_specs},
        windows.result_wrapper(call, torch.int64),
    )

    def with_indices(x: Tensor, *_: Any) -> Any:
        y, index = pool(windows.piece(x))
        places = unravelled(index, [halo.extended[dim] for dim in dims])
        places = [
            _source_row(at, halo_specs[d], mesh) if d in halo_specs else at for d, at in zip(dims, places, strict=True)
        ]
        return join(y), join_indices(ravelled(places, [x.shape[dim] for dim in dims]))

    return with_indices


def _source_row(at: Tensor, halo_spec: HaloSpec, mesh: MeshInfo) -> Tensor:
    """Convert rows `at` of the piece joined with its halo to rows of the whole input."""
    at, last = at + halo_spec.first(halo_spec.result.start(mesh)), halo_spec.source.total - 1
    return torch.where(at < 0, at % halo_spec.period, torch.where(at > last, last - (last - at) % halo_spec.period, at))


def unravelled(index: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Return the coordinates of the flat `index` in `shape`, whose sizes may be symbolic."""
    return [index // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape)]


def ravelled(places: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Return the flat index of the coordinates `places` in `shape`."""
    first, *others = (at * math.prod(shape[i + 1 :]) for i, at in enumerate(places))
    return sum(others, first)


@decomposition("max_unpool2d max_unpool3d")
def unpool(call: Call) -> Any:
    """Unpool as a scatter to the ranks that own the places, if there are too few samples and channels to share out."""
    x, indices, size = call.x, call["indices"], call["output_size"]
    first = x.ndim - len(size)
    ranks = call.mesh.count(axes_on(call.layout, range(first, x.ndim)))
    if ranks == 1 or first < 1 or not equal(x.shape, indices.shape) or not guard_or_false(x.numel() > 0):
        return NotImplemented
    if not call.keeps_split or not guard_or_false(math.prod(x.shape[:first]) < ranks):
        return NotImplemented
    shape = (*x.shape[:first], *size)
    layout = in_ranges(call.layout, x.shape, range(x.ndim))
    layout = layout.with_splits(s.recut(shape[s.dim], 0, shape[s.dim], s.total) for s in layout.splits)
    zeros = wrap_result(call, torch.zeros(layout.local_shape(shape), dtype=x.dtype, device=x.device), layout)
    return zeros.flatten(first).scatter(first, indices.flatten(first), x.flatten(first)).view(shape)
