"""The factories make new split tensors. Each rank allocates and fills only its own piece."""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.groups import mesh_info_of
from shardwise._layout import Layout
from shardwise._runtime.start import mesh_for
from shardwise._tensor.core import ShardTensor, from_piece
from shardwise._tensor.placements import Dim, GivenSizes, layout_along


class Options(TypedDict, total=False):
    """Every factory takes these keyword arguments."""

    device_mesh: DeviceMesh | None
    sizes: GivenSizes | None
    dtype: torch.dtype | None
    requires_grad: bool


def _create(
    size: Sequence[int | Sequence[int]],
    dim: Dim,
    fill: Callable[[Tensor], object],
    device_mesh: DeviceMesh | None = None,
    sizes: GivenSizes | None = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> Tensor:
    mesh, shape = mesh_for("A factory", device_mesh), torch.empty(*size, device="meta").shape  # type: ignore[arg-type]
    layout = layout_along(shape, dim, mesh_info_of(mesh), sizes)
    x = from_piece(torch.empty(layout.local_shape(shape), dtype=dtype, device=mesh.device_type), shape, layout)
    fill(x)
    return x.requires_grad_(requires_grad)


def empty(*size: int | Sequence[int], dim: Dim, **options: Unpack[Options]) -> Tensor:
    """Make an uninitialized tensor that is split along `dim`, allocating only this rank's piece.

    Args:
        *size: The shape of the whole tensor.
        dim: The dim to split, or a tuple with a dim or None for each mesh dim.
        **options: `device_mesh` and `sizes` are as for `shard`, and `dtype` and `requires_grad` as in torch. The device
            is the mesh's.
    """
    return _create(size, dim, lambda x: None, **options)


def zeros(*size: int | Sequence[int], dim: Dim, **options: Unpack[Options]) -> Tensor:
    """Make a tensor of zeros that is split along `dim`. The arguments are as for `empty`."""
    return _create(size, dim, Tensor.zero_, **options)


def ones(*size: int | Sequence[int], dim: Dim, **options: Unpack[Options]) -> Tensor:
    """Make a tensor of ones that is split along `dim`. The arguments are as for `empty`."""
    return _create(size, dim, lambda x: x.fill_(1), **options)


def rand(*size: int | Sequence[int], dim: Dim, **options: Unpack[Options]) -> Tensor:
    """Draw uniform values from [0, 1) into a tensor that is split along `dim`.

    The whole tensor is the same for every split, but is not the one that `torch.rand` draws from the same seed. `size`,
    `dim` and `options` are as for `empty`.
    """
    return _create(size, dim, Tensor.uniform_, **options)


def randn(*size: int | Sequence[int], dim: Dim, **options: Unpack[Options]) -> Tensor:
    """Draw standard normal values into a tensor that is split along `dim`.

    The whole tensor is the same for every split, but is not the one that `torch.randn` draws from the same seed.
    `size`, `dim` and `options` are as for `empty`.
    """
    return _create(size, dim, Tensor.normal_, **options)


def randint(low: int, high: int, size: Sequence[int], *, dim: Dim, **options: Unpack[Options]) -> Tensor:
    """Draw integers from [`low`, `high`) into a tensor that is split along `dim`.

    The whole tensor is the same for every split, but is not the one that `torch.randint` draws from the same seed.
    `size`, `dim` and `options` are as for `empty`.
    """
    options["dtype"] = options.get("dtype") or torch.int64
    return _create([size], dim, lambda x: x.random_(low, high), **options)


def _fill_by_index(local: Tensor, layout: Layout | None, value: Callable[[Tensor], Tensor]) -> None:
    """Fill this rank's piece of a vector, each element with the `value` of its global index."""
    start = layout.splits[0].start(layout.mesh) if layout and layout.splits else 0
    local.copy_(value(torch.arange(local.shape[0], device=local.device) + start))


def _sequence(like: Tensor, dim: Dim, value: Callable[[Tensor], Tensor], options: Options) -> Tensor:
    """Make a split vector with the shape and dtype of `like`, where `value` maps global indices to elements."""

    def fill(x: Tensor) -> None:
        if type(x) is ShardTensor:
            _fill_by_index(x._local, x._spec.layout, value)
        else:
            _fill_by_index(x, None, value)

    options["dtype"] = like.dtype
    return _create([like.shape], dim, fill, **options)


def arange(
    start: float, end: float | None = None, step: float = 1, *, dim: Dim = 0, **options: Unpack[Options]
) -> Tensor:
    """Make the vector of `torch.arange`, split over the ranks. `dim` and `options` are as for `empty`."""
    start, end = (0, start) if end is None else (start, end)
    like = torch.arange(start, end, step, dtype=options.get("dtype"), device="meta")
    if like.is_floating_point():
        return _sequence(like, dim, lambda index: start + step * index.double(), options)
    return _sequence(like, dim, lambda index: int(start) + int(step) * index, options)


def linspace(start: float, end: float, steps: int, *, dim: Dim = 0, **options: Unpack[Options]) -> Tensor:
    """Make the vector of `torch.linspace`, split over the ranks. `dim` and `options` are as for `empty`."""
    like = torch.linspace(start, end, steps, dtype=options.get("dtype"), device="meta")
    step = (end - start) / max(steps - 1, 1)

    def value(index: Tensor) -> Tensor:  # from both ends, so that both are met exactly
        return torch.where(2 * index < steps, start + step * index.double(), end - step * (steps - 1 - index).double())

    return _sequence(like, dim, value, options)
