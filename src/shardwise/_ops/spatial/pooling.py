"""Pooling with windows of a fixed size."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.halo import exchange_halo, halo_adjoint
from shardwise._comm.reduce import neutral
from shardwise._compat.dispatcher import applier
from shardwise._lowering.call import Call
from shardwise._lowering.registry import decomposition, lowering
from shardwise._ops.forms import rule
from shardwise._ops.pieces import accumulator, along_dim, joined
from shardwise._ops.spatial.windows import Windows, per_dim, splits_of
from shardwise._sharding import MeshInfo
from shardwise._sharding.arranging import axes_on, in_ranges
from shardwise._sharding.halo import HaloSpec, sliding
from shardwise._sharding.sizes import equal, guard_or_false

_AVERAGES, _MAXIMA = "avg_pool{0}d", "max_pool{0}d max_pool{0}d_with_indices"

for _n in (1, 2, 3):
    _window = " _" * _n
    rule(f"{_AVERAGES} {_MAXIMA}".format(_n), f"...{_window}")
    rule(f"max_unpool{_n}d", f"...{_window}, ...{_window}")
    rule(f"fractional_max_pool{_n}d", f"...{_window}, ... _")


def in_all_dims(names: str) -> list[str]:
    return [names.format(n) for n in (1, 2, 3)]


def pooled_dims(call: Call) -> range:
    """The op's name tells how many."""
    return range(call.x.ndim - int(next(filter(str.isdigit, call.op.name()))), call.x.ndim)


class _Pooling(NamedTuple):
    """The op on a piece and its halo."""

    windows: Windows
    forward: Callable[..., Any]
    backward: Any
    options: list[Any]
    """The arguments after the tensors, with the padding that is left to the local op."""
    lifted: bool
    """Whether it pools along one dim, for which torch has no kernels of its own."""
    ceil_mode: bool

    @staticmethod
    def of(call: Call, family: str, fill: Any, edge: str) -> "_Pooling":
        dims = pooled_dims(call)
        kernel = per_dim(call["kernel_size"], len(dims))
        stride, padding = per_dim(call["stride"], len(dims), kernel), per_dim(call["padding"], len(dims))
        dilation = per_dim(call.get("dilation"), len(dims), 1)
        layout, halo_specs = in_ranges(call.layout, call.x.shape, dims), []
        for i, split in splits_of(layout, dims):
            span = (kernel[i] - 1) * dilation[i] + 1
            halo_spec = sliding(split, call.output.shape[split.dim], span, stride[i], padding[i])
            halo_specs.append(halo_spec._replace(edge=edge, period=dilation[i]))
            padding[i] = 0
        if lifted := len(dims) == 1:
            kernel, stride, padding, dilation = [1, *kernel], [1, *stride], [0, *padding], [1, *dilation]
        if "max" in family:
            options = [kernel, stride, padding, dilation, call["ceil_mode"]]
        else:
            options = [
                kernel,
                stride,
                padding,
                call["ceil_mode"],
                call["count_include_pad"],
                call.get("divisor_override"),
            ]
        name = family.format(len(kernel))
        forward, backward = getattr(torch.ops.aten, name).default, getattr(torch.ops.aten, f"{name}_backward")
        return _Pooling(Windows(call, layout, halo_specs, fill), forward, backward, options, lifted, call["ceil_mode"])

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Any:
        local = self.windows.piece(x)
        if self.windows.traced or self.windows.own_rows is not None:
            return self.run(self.windows.read_sliding(local, self.ceil_mode).to(dtype))
        return _pool(local, self, dtype)

    def run(self, joined: Tensor) -> tuple[Tensor, ...]:
        """The values, and for a maximum the indices."""
        found = self.forward(joined.unsqueeze(-2) if self.lifted else joined, *self.options)
        return tuple(t.squeeze(-2) if self.lifted else t for t in ((found,) if isinstance(found, Tensor) else found))

    def gradient(self, grad: Tensor, x: Tensor, indices: list[Tensor]) -> Tensor:
        """The gradient of the piece `x` joined with its halo."""
        halo, again = self.windows.halo, torch.is_grad_enabled()
        if again:  # torch's second derivative is zeros, and a rank without a halo gets those
            like = exchange_halo(x, halo, None).to(grad.dtype)
        else:
            like = torch.empty(halo.extended, dtype=grad.dtype, device=grad.device, memory_format=memory_format_of(x))
        grad, like, *indices = (t.unsqueeze(-2) if self.lifted else t for t in (grad, like, *indices))
        # The kernel reads only the shape of its input, so that can hold the result.
        out = {} if again else {"grad_input": like}
        kernel = self.backward.default if again else self.backward.grad_input
        return kernel(grad, like, *self.options, *indices, **out).view(halo.extended)  # type: ignore[no-any-return]


class _Pool(torch.autograd.Function):
    """Torch's own node would keep the piece joined with its halo, but a first derivative reads only their shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pooling: _Pooling, dtype: torch.dtype) -> Any:
        halo, ctx.pooling = pooling.windows.halo, pooling
        y, *indices = pooling.run(halo.join(x, halo.fetch(x).wait(), memory_format_of(x)).to(dtype))
        ctx.save_for_backward(x, *indices)
        ctx.set_materialize_grads(False)  # or the indices would get zeros too
        ctx.zeros = partial(torch.zeros, y.shape, dtype=y.dtype, device=y.device)
        return y, *indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> Any:  # type: ignore[override]
        pooling, halo = ctx.pooling, ctx.pooling.windows.halo
        grad = ctx.zeros() if grad is None else grad  # the peers may have a gradient, and wait for this rank's
        x, *indices = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        dtype, of_joined = x.dtype, pooling.gradient(grad, x, indices)
        del x, indices  # the adjoint makes one more tensor of the piece's size
        return halo_adjoint(of_joined.to(dtype), halo), None, None


_pool = applier(_Pool, direct=True)


@lowering(in_all_dims(_AVERAGES))
def average(call: Call) -> Any:
    if not call.x.is_floating_point() or guard_or_false(call.x.numel() == 0):
        return NotImplemented
    pool, counts_pad, mesh = _Pooling.of(call, _AVERAGES, 0, "constant"), call["count_include_pad"], call.mesh
    short = [
        r
        for r in pool.windows.halo.halo_specs
        if call["ceil_mode"] or not (counts_pad or guard_or_false(r.before == 0))
    ]
    short, result_dtype = [] if call.get("divisor_override") else short, call.result_dtype
    dtype, join = accumulator(result_dtype) if short else result_dtype, pool.windows.joiner(call, result_dtype)

    def program(x: Tensor, *_: Any) -> Any:
        (y,) = pool(x, dtype)
        for halo_spec in short:  # the local op has counted rows that lie outside
            span, margin, dim = halo_spec.span(0, 1), -halo_spec.before if counts_pad else 0, halo_spec.source.dim
            first = halo_spec.first(torch.arange(y.shape[dim], device=y.device) + halo_spec.result.start(mesh))  # type: ignore[arg-type]
            rows = (first + span).clamp(max=halo_spec.source.total + margin) - first.clamp(min=-margin)  # type: ignore[attr-defined]
            y = y * along_dim(span / rows.clamp(min=1).to(dtype), dim, y.ndim)
        return join(y.to(result_dtype))

    return program


@lowering(in_all_dims(_MAXIMA))
def maximum(call: Call) -> Any:
    """The padding repeats rows of the same window, so that even a window of -inf picks a real element."""
    if guard_or_false(call.x.numel() == 0):
        return NotImplemented
    dtype, dims, mesh = call.result_dtype, pooled_dims(call), call.mesh
    pool = _Pooling.of(call, "max_pool{0}d_with_indices", neutral(call.x.dtype, "max"), "replicate")
    halo, join = pool.windows.halo, pool.windows.joiner(call, dtype)
    if call.gives_a_tensor:
        return lambda x, *_: join(pool(x, dtype)[0])
    halo_specs, join_indices = (
        {halo_spec.source.dim: halo_spec for halo_spec in halo.halo_specs},
        pool.windows.joiner(call, torch.int64),
    )

    def with_indices(x: Tensor, *_: Any) -> Any:
        y, index = pool(x, dtype)
        places = unravelled(index, [halo.extended[dim] for dim in dims])
        places = [
            _source_row(at, halo_specs[d], mesh) if d in halo_specs else at for d, at in zip(dims, places, strict=True)
        ]
        return join(y), join_indices(ravelled(places, [x.shape[dim] for dim in dims]))

    return with_indices


def _source_row(at: Tensor, halo_spec: HaloSpec, mesh: MeshInfo) -> Tensor:
    at, last = at + halo_spec.first(halo_spec.result.start(mesh)), halo_spec.source.total - 1
    return torch.where(at < 0, at % halo_spec.period, torch.where(at > last, last - (last - at) % halo_spec.period, at))


def unravelled(index: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [index // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape)]


def ravelled(places: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return sum(at * math.prod(shape[i + 1 :]) for i, at in enumerate(places))  # type: ignore[return-value]


@decomposition("max_unpool2d max_unpool3d")
def unpool(call: Call) -> Any:
    """Where there are too few samples and channels to share out, each value goes to the rank that has its place."""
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
    zeros = joined(call, torch.zeros(layout.local_shape(shape), dtype=x.dtype, device=x.device), layout)
    return zeros.flatten(first).scatter(first, indices.flatten(first), x.flatten(first)).view(shape)
