"""The Fourier transform of one long signal, which no rank holds whole, by the four-step algorithm.

A signal of `rows * columns` samples is viewed as a matrix. Its columns are transformed, each element is multiplied by a
twiddle factor, and the rows are transformed. The result, read column by column, is the spectrum. That takes three
exchanges.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.padding import with_extra_row
from shardwise._layout import Split
from shardwise._layout.arranging import axes_on, with_split
from shardwise._layout.cuts import even
from shardwise._ops.pieces import own_piece, wrap_result
from shardwise._tensor.local import layout_on
from shardwise._torch.functions import make_apply

aten = torch.ops.aten


def padded(call: Call, x: Tensor, dim: int, size: int) -> Tensor:
    """Return `x` with zeros appended along `dim` up to `size`, in even pieces."""
    split = Split.chunked(dim, axes_on(call.layout, [dim]), size, call.mesh)
    local = own_piece(x, with_split(call.layout.reduced, split.recut(x.shape[dim])))
    local = with_extra_row(local, dim, 0, split.size(call.mesh) - local.shape[dim])
    return wrap_result(call, local, with_split(call.layout.reduced, split))


def transform(call: Call, dim: int) -> Tensor | None:
    """Transform along `dim`, or return None if the length has no two factors that give each rank a part."""
    x, is_c2r = call.x.movedim(dim, -1), call.op is aten._fft_c2r.default
    length = call["last_dim_size"] if is_c2r else x.shape[-1]
    ranks = call.mesh.count(axes_on(call.layout, [dim]))
    if (
        type(length) is not int
        or x.dtype in (torch.float16, torch.complex32)
        or (is_c2r and x.shape[-1] != length // 2 + 1)
        or any(0 in tuple(split.sizes) for split in call.layout.off(dim))  # the kernels refuse an empty batch
    ):
        return None
    half_rows, rows = _factor(length // 4), _factor(length)
    if length % 4 == 0 and half_rows >= ranks and (is_c2r or call.get("onesided")):
        steps = _FourStep(call, x, 2 * half_rows, length // (2 * half_rows))
        return (steps.to_real(x) if is_c2r else steps.with_real_ends(steps.from_real(x))).movedim(-1, dim)
    if rows < ranks:
        return None
    steps = _FourStep(call, x, rows, length // rows)
    if is_c2r:
        mirrored = x[..., 1 : (length + 1) // 2].flip(-1).conj()
        return steps.between_complex(torch.cat([x, mirrored], -1), False).real.movedim(-1, dim)
    found = steps.between_complex(x if x.is_complex() else x.to(x.dtype.to_complex()), call.get("forward", True))
    found = found if x.is_complex() else steps.with_real_ends(found)
    return (found[..., : length // 2 + 1] if call.get("onesided") else found).movedim(-1, dim)


@lru_cache(maxsize=256)
def _factor(n: int) -> int:
    """Return the largest factor of `n` that is at most its square root."""
    return next((factor for factor in range(math.isqrt(n), 1, -1) if n % factor == 0), 1)


class _FourStep:
    """The four-step transform of a signal along the last dim, as a matrix of `rows` by `columns`.

    The methods pass on this rank's pieces, and free each as soon as they can.
    """

    def __init__(self, call: Call, x: Tensor, rows: int, columns: int) -> None:
        self.call, self.rows, self.columns, self.norm = call, rows, columns, call["normalization"]
        self.layout, self.dim = layout_on(call.mesh, x).reduced, x.ndim - 1
        self.axes = axes_on(self.layout, [self.dim])

    def between_complex(self, x: Tensor, forward: bool) -> Tensor:
        """Return the transform of a complex signal, or its inverse."""
        rows, columns = self.rows, self.columns
        y = self._transposed(self._matrix_of(x, rows, columns), rows)
        y = aten._fft_c2c(y, [y.ndim - 1], self.norm, forward)
        y = self._transposed(self._twiddled(y, forward), columns)
        y = aten._fft_c2c(y, [y.ndim - 1], self.norm, forward)
        return self._signal_of(self._transposed(y, rows), columns)

    def from_real(self, x: Tensor) -> Tensor:
        """Return the one-sided spectrum of a real signal.

        Only half the rows are computed. Their second halves are the other rows' first, mirrored and conjugated.
        """
        rows, half = self.rows, self.columns // 2
        y = self._transposed(self._matrix_of(x, rows, self.columns), rows)
        y = aten._fft_r2c(y, [y.ndim - 1], self.norm, True)
        y = self._transposed(self._twiddled(y, True), self.columns)
        y = aten._fft_c2c(y, [y.ndim - 1], self.norm, True)
        y = torch.stack([y[..., :half], y[..., half:].flip(-1).conj()], -2)
        y = self._transposed(y.flatten(-3, -2), rows // 2 + 1, 2).unflatten(-1, (-1, 2))
        # The highest frequency follows the last row.
        last, split = y[..., -1, :1, 1], self._split(0, half).scaled(rows)
        y = torch.cat([y[..., :-1, 0], y[..., 1:, 1].flip(-1)], -1).flatten(-2)
        split = split._replace(sizes=(*split.sizes[:-1], split.sizes[-1] + 1))
        y = torch.cat([y, last[..., : split.size(self.call.mesh) - y.shape[-1]]], -1)
        return wrap_result(self.call, y, with_split(self.layout, split))

    def to_real(self, x: Tensor) -> Tensor:
        """Return the real signal for a one-sided spectrum, by the steps of `from_real` in reverse."""
        rows, half = self.rows, self.columns // 2
        y = own_piece(x.unfold(-1, rows + 1, rows), with_split(self.layout, self._split(0, half)))
        y = torch.stack([y[..., : rows // 2 + 1], y[..., rows // 2 :].flip(-1).conj()], -2)
        y = self._transposed(y.flatten(-3, -2), half, 2).unflatten(-1, (-1, 2))
        y = torch.cat([y[..., 0], y[..., 1].flip(-1)], -1)
        y = aten._fft_c2c(y, [y.ndim - 1], self.norm, False)
        y = self._twiddled(self._transposed(y, rows // 2 + 1), False)
        y = aten._fft_c2r(y, [y.ndim - 1], self.norm, rows)
        return self._signal_of(self._transposed(y, self.columns), rows)

    def with_real_ends(self, spectrum: Tensor) -> Tensor:
        """Zero the imaginary parts of a real signal's lowest and highest frequencies.

        A rounding error or -0.0 there would flip their angle.
        """
        layout, length = layout_on(self.call.mesh, spectrum), self.rows * self.columns
        local, start = own_piece(spectrum, layout), layout.on(self.dim)[0].start(self.call.mesh)
        for place in (0,) if length % 2 else (0, length // 2):
            if 0 <= place - start < local.shape[-1]:
                local.data.imag[..., place - start].zero_()  # the gradient through this part is 0 anyway
        return wrap_result(self.call, local, layout)

    def _split(self, after: int, total: int) -> Split:
        """Return the even split of `total` rows along the signal's dim, or along the dim `after` places later."""
        return Split(self.dim + after, self.axes, tuple(even(total, self.call.mesh.count(self.axes))))

    def _matrix_of(self, x: Tensor, rows: int, columns: int) -> Tensor:
        return own_piece(x, with_split(self.layout, self._split(0, rows).scaled(columns))).unflatten(-1, (-1, columns))

    def _signal_of(self, y: Tensor, rows: int) -> Tensor:
        return wrap_result(self.call, y.flatten(-2), with_split(self.layout, self._split(0, rows).scaled(y.shape[-1])))

    def _transposed(self, y: Tensor, rows: int, times: int = 1) -> Tensor:
        """Return this rank's rows of the transpose, given its rows of a matrix of `rows` groups of `times` rows."""
        matrix = wrap_result(self.call, y, with_split(self.layout, self._split(0, rows).scaled(times)))
        layout = self.layout.with_splits([*self.layout.off(self.dim), self._split(1, y.shape[-1])])
        return own_piece(matrix, layout).mT

    def _twiddled(self, y: Tensor, forward: bool) -> Tensor:
        """Multiply `y`, which has this rank's columns as its rows, by the twiddle factors."""
        angle = (-2 if forward else 2) * math.pi / (self.rows * self.columns)
        return _twiddle(y, self._split(0, self.columns).start(self.call.mesh), angle)


class _Twiddle(torch.autograd.Function):
    """Multiplies element (i, j) by exp(1j * angle * (first + i) * j). The factors are not saved, but made again."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, first: int, angle: float) -> Tensor:
        ctx.reverse = first, -angle
        count, width = y.shape[-2:]
        # The factors are the outer product of two small tables, which spares nearly all the sines.
        step = math.isqrt(width) + 1
        angles = torch.arange(first, first + count, dtype=torch.float64, device=y.device).unsqueeze(1) * (angle * 1j)
        coarse, fine = (
            (angles * torch.arange(*bounds, device=y.device)).exp().to(y.dtype)
            for bounds in ((0, width, step), (step,))
        )
        factors = (coarse.unsqueeze(2) * fine.unsqueeze(1)).flatten(1)[:, :width]
        return factors * y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _twiddle(grad, *ctx.reverse), None, None


_twiddle = make_apply(_Twiddle)
