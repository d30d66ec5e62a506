"""The metadata of a ShardTensor, and the inner tensor that carries its sizes into a compiled graph."""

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
"""The dims from outermost to innermost in memory. None stands for the usual, contiguous order."""


class Spec:
    """Everything about a ShardTensor but its data. Shape, strides and offset are those that one process would have.

    Equal specs are one object, so the dispatcher's cache hashes and compares them by identity.
    """

    traced = forces_symbolic = False

    def __init__(
        self, shape: Shape, stride: Shape, offset: int, dtype: torch.dtype, layout: Layout, keeps_partial: bool
    ) -> None:
        self.shape, self.stride, self.offset, self.dtype, self.layout = shape, stride, offset, dtype, layout
        self.geometry = shape, stride, offset, None, dtype, torch.strided
        """The leading arguments of `_make_wrapper_subclass`."""
        self.keeps_partial = keeps_partial
        """Whether a contraction of this tensor should return partial sums, for the caller to scatter."""

    @cached_property
    def order(self) -> Order:
        return order_of(self.shape, self.stride)

    @cached_property
    def split_dims(self) -> list[int]:
        return self.layout.split_dims

    @cached_property
    def local_stride(self) -> Shape:
        """The strides of this rank's piece, if that has no gaps."""
        return dense_strides(self.layout.local_shape(self.shape), self.order)

    @cached_property
    def graph_layout(self) -> Layout:
        """The layout as it enters or leaves a graph, with the sizes of many pieces in compact form."""
        mesh = self.layout.mesh
        splits = (s._replace(sizes=compact(s.sizes, mesh.index(s.axes), self.traced)) for s in self.layout.splits)
        return self.layout._replace(splits=tuple(splits))

    @cached_property
    def _gradient(self) -> Spec | None:
        """The spec of the gradient, or None if that is this spec itself."""
        spec = dense_spec(self.shape, self.order, self.dtype, self.layout.reduced, self.traced)
        return None if spec is self else spec  # a cycle would outlive the last tensor

    @property
    def gradient(self) -> Spec:
        """The spec of the gradient, which has no gaps and no partial values."""
        return self._gradient or self

    @property
    def dense(self) -> Spec:
        """The spec of a copy, which has the same order of dims but no gaps and no offset."""
        return dense_spec(self.shape, self.order, self.dtype, self.layout, self.traced)

    def cast(self, dtype: torch.dtype) -> Spec:
        return spec_of(self.shape, self.stride, self.offset, dtype, self.layout, self.traced)

    def conform(self, local: Tensor) -> Tensor:
        """Give `local` this spec's order of dims in memory, so that a view of the whole is a view of the piece."""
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
    """The spec of a tensor that is being traced. Like a SymInt it has no hash, which keeps it out of every cache."""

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
    """The one `Spec` with these fields, or a new `TracedSpec` if `traced`."""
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
    """The spec of a tensor without gaps or offset, whose dims lie in memory in `order`."""
    return spec_of(shape, dense_strides(shape, order), 0, dtype, layout, traced, keeps_partial)


def order_of(shape: Sequence[int], stride: Sequence[int]) -> Order:
    """The order in memory of a tensor's dims. An expanded tensor counts as contiguous."""
    steps = [size_hint(step) for step in stride]
    wide = [step for step, size in zip(steps, shape, strict=True) if not statically_known_true(size == 1)]
    if 0 in wide or wide == sorted(wide, reverse=True):
        return None
    return tuple(sorted(range(len(steps)), key=lambda dim: (-steps[dim], statically_known_true(shape[dim] == 1))))


SIZE_BIAS = 2
"""This is added to each number in a size tensor, since Dynamo specialises on sizes of 0 and 1."""


def size_tensor_of(spec: Spec, local: Tensor) -> Tensor:
    """An empty tensor whose shape holds the offset and the pieces' sizes, which so become symbols in a graph."""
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
    """What is added to a split's numbers, since the params of a formula may be negative and a size cannot be.

    It is 0 for listed and keyed sizes, which are never negative. Those are the only kinds that an input has.
    """
    return 0 if type(split.sizes) is int or is_keyed(split.sizes) else 1 << 40


def without_repeats(x: Tensor) -> Tensor:
    """Undo `expand`: a view of `x` with one row of each repeated dim, or `x` itself if it has none."""
    for dim in repeated_dims(x.shape, x.stride()):
        x = x.narrow(dim, 0, 1)
    return x
