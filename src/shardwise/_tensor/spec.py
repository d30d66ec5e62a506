"""Everything about a ShardTensor but its data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardwise._layout import Layout, Shape
from shardwise._layout.formulas import compact, is_keyed
from shardwise._layout.layout import StaticSplit
from shardwise._layout.sizes import dense_strides, independent_sizes, statically_known_true
from shardwise._layout.strides import repeated_dims
from shardwise._refusal import refuse_export
from shardwise._torch.dynamo import is_past_dynamo
from shardwise._torch.tracing import functional_mode_for, reproxied, size_hint

Order = tuple[int, ...] | None
"""Dims from outermost to innermost in memory. None stands for the usual, contiguous order."""


class Spec:
    """Shape, strides and offset are those that one process would have. Interned, so hashed by identity."""

    traced = forces_symbolic = False

    def __init__(
        self, shape: Shape, stride: Shape, offset: int, dtype: torch.dtype, layout: Layout, keeps_partial: bool
    ) -> None:
        self.shape, self.stride, self.offset, self.dtype, self.layout = shape, stride, offset, dtype, layout
        self.geometry = shape, stride, offset, None, dtype, torch.strided
        """What a wrapper is made from."""
        self.keeps_partial = keeps_partial
        """Whether a contraction of this tensor should leave its sum pending, for the caller to scatter."""

    @cached_property
    def order(self) -> Order:
        return order_of(self.shape, self.stride)

    @cached_property
    def split_dims(self) -> list[int]:
        return self.layout.split_dims

    @cached_property
    def local_stride(self) -> Shape:
        return dense_strides(self.layout.local_shape(self.shape), self.order)

    @cached_property
    def graph_layout(self) -> Layout:
        """The layout as it crosses the edge of a graph."""
        mesh = self.layout.mesh
        splits = (s._replace(sizes=compact(s.sizes, mesh.index(s.axes), self.traced)) for s in self.layout.splits)
        return self.layout._replace(splits=tuple(splits))

    @cached_property
    def _gradient(self) -> Spec | None:
        spec = dense_spec(self.shape, self.order, self.dtype, self.layout.reduced, self.traced)
        return None if spec is self else spec  # a cycle would outlive the last tensor

    @property
    def gradient(self) -> Spec:
        return self._gradient or self

    @property
    def dense(self) -> Spec:
        """The spec of a copy."""
        return dense_spec(self.shape, self.order, self.dtype, self.layout, self.traced)

    def cast(self, dtype: torch.dtype) -> Spec:
        return spec_of(self.shape, self.stride, self.offset, dtype, self.layout, self.traced)

    def conform(self, local: Tensor) -> Tensor:
        """`local` with its dims in this order in memory, so that a view of the whole is a view of the piece."""
        order = self.order
        if order is None:
            return local.contiguous()
        if not self.traced:
            stride = self.local_stride
            return local if local.stride() == stride else local.new_empty_strided(local.shape, stride).copy_(local)
        steps = zip(local.stride(), dense_strides(local.shape, order), local.shape, strict=True)
        if all(statically_known_true(found == wanted) or statically_known_true(n == 1) for found, wanted, n in steps):
            return local
        return local.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


class TracedSpec(Spec):
    """Unhashable, as a SymInt is. That alone keeps tracing out of every cache."""

    traced = True
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, *fields: Any) -> None:
        refuse_export()
        super().__init__(*fields)
        self.forces_symbolic = is_past_dynamo()
        """Whether AOTAutograd counts this tensor's symbolic sizes. Dynamo builds its guards from its own."""


_SPECS: WeakValueDictionary[tuple[object, ...], Spec] = WeakValueDictionary()


@lru_cache(maxsize=1024)
def _interned(layout: Layout) -> Layout:
    return layout


def has_made_a_spec() -> bool:
    """Whether this process has had a ShardTensor."""
    return _interned.cache_info().currsize > 0


def spec_of(
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    layout: Layout,
    traced: bool,
    keeps_partial: bool = False,
) -> Spec:
    if traced:
        return TracedSpec(
            tuple(map(reproxied, shape)), tuple(map(reproxied, stride)), offset, dtype, layout, keeps_partial
        )
    key = (tuple(shape), tuple(stride), offset, dtype, layout, keeps_partial)
    spec = _SPECS.get(key)
    if spec is None:
        # Equal layouts become one object, so that the usual "nothing moves" is a test of identity.
        spec = _SPECS[key] = Spec(*key[:4], _interned(layout), keeps_partial)
    return spec


def dense_spec(
    shape: Sequence[int], order: Order, dtype: torch.dtype, layout: Layout, traced: bool, keeps_partial: bool = False
) -> Spec:
    return spec_of(shape, dense_strides(shape, order), 0, dtype, layout, traced, keeps_partial)


def order_of(shape: Sequence[int], stride: Sequence[int]) -> Order:
    steps = [size_hint(step) for step in stride]
    wide = [step for step, size in zip(steps, shape, strict=True) if not statically_known_true(size == 1)]
    if 0 in wide or wide == sorted(wide, reverse=True):
        return None
    return tuple(sorted(range(len(steps)), key=lambda dim: (-steps[dim], statically_known_true(shape[dim] == 1))))


SIZE_BIAS = 2
"""Added to carried numbers, so that Dynamo, which specialises on sizes 0 and 1, never sees those."""


def size_tensor_of(spec: Spec, local: Tensor) -> Tensor:
    layout, numbers = spec.graph_layout, [spec.offset]
    for split in layout.splits:
        if type(split.sizes) is tuple and layout.plain_split(split.dim):
            numbers += independent_sizes(split.sizes, layout.mesh.index(split.axes))
        else:
            numbers += [n + sign_bias(split.static) for n in split.flat_sizes]
    shape = (0, *(reproxied(n) + SIZE_BIAS for n in numbers))
    with torch.inference_mode(local.is_inference()), functional_mode_for(local):
        # Dense strides would overflow.
        return local.new_empty_strided(shape, (0,) * len(shape), dtype=torch.uint8, device="cpu")


def sign_bias(split: StaticSplit) -> int:
    """The terms of a formula may be negative, which a size cannot be. An input has none such."""
    return 0 if type(split.sizes) is int or is_keyed(split.sizes) else 1 << 40


def without_repeats(x: Tensor) -> Tensor:
    """Undo `expand`: a view of `x` with one row of each repeated dim, or `x` itself if it has none."""
    for dim in repeated_dims(x.shape, x.stride()):
        x = x.narrow(dim, 0, 1)
    return x
