"""How a ShardTensor, and its gradient, cross the edge of a compiled graph.

The sizes of the pieces travel as the shape of one inner tensor without storage, the size tensor, so that they
can be symbols. The flatten context is static data only; sizes in it would cost a graph for each split.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import AsyncTensor, waited
from shardwise._comm.groups import MESHES
from shardwise._comm.transfer import Transfer, finished
from shardwise._compile.caching import USER_RULES
from shardwise._compile.dynamic_dims import is_dynamic
from shardwise._graph.collective_op import CollectiveOp, record_collective
from shardwise._layout import Layout, Split, StaticLayout, formulas
from shardwise._layout.formulas import KeyedSizes
from shardwise._layout.layout import StaticSplit
from shardwise._layout.sizes import complete_sizes, statically_known_true
from shardwise._tensor.core import IMPL, ShardTensor, bare_wrapper, make_alias_of
from shardwise._tensor.local import piece, whole
from shardwise._tensor.materialized import ReadOnly
from shardwise._tensor.spec import SIZE_BIAS, Order, Spec, TracedSpec, dense_spec, sign_bias, spec_of
from shardwise._tensor.subclasses import strip_subclass
from shardwise._torch.backports import backport_for
from shardwise._torch.dispatcher import AutoDispatchBelowADInplaceOrView
from shardwise._torch.dynamo import DYNAMIC_DIMS, answer_hasattr, dynamo_frame, mark_compilation
from shardwise._torch.state import tensor_state
from shardwise._torch.tensors import share_storage
from shardwise._torch.tracing import (
    coerce_plain_tangents,
    first_wrapper_of,
    force_symbolic,
    is_traced,
    keep_strides_in_views,
    replay_view,
    reproxied,
)


class _FlattenContext(NamedTuple):
    """The static part of a flattened ShardTensor, on which Dynamo guards."""

    layout: StaticLayout
    keeps_partial: bool
    is_materialized: bool

    def _split(self, static: StaticSplit, flat_sizes: Iterator[int], local: Tensor, shape: Sequence[int]) -> Split:
        """Rebuild one split from its static part and the next of `flat_sizes`.

        A size that the tensor or its piece has too is taken from there, so that tracing knows the two as one symbol.
        """
        dim, axes, strided, sizes = static
        own, bias = MESHES[self.layout.mesh].index(axes), sign_bias(static)
        plain = not strided and sum(other.dim == dim for other in self.layout.splits) == 1
        if plain and type(sizes) is int:
            return Split(dim, axes, complete_sizes(flat_sizes, sizes, own, local.shape[dim], shape[dim]))
        split = Split.unflatten(static, (n - bias for n in flat_sizes), is_traced(local))
        if type(keyed := split.sizes) is KeyedSizes:
            key, start, size = keyed.params
            total, size = (shape[dim], local.shape[dim]) if plain else (keyed.total, size)
            return split._replace(sizes=KeyedSizes.seen_from(own, len(keyed), total, key, start, size))
        return split

    def unflatten(
        self, inner: dict[str, Tensor], shape: Sequence[int], stride: Sequence[int], traced_offset: int = 0
    ) -> ShardTensor:
        """Rebuild a ShardTensor from its piece and its size tensor. This implements `__tensor_unflatten__`."""
        local, size_tensor, mesh = inner["_local"], inner["_size_tensor"], MESHES[self.layout.mesh]
        if type(local) is not Tensor:  # an uncompiled graph hands the subclass of an input on to its results
            local = strip_subclass(local)
        shape, stride = [reproxied(n) for n in shape], [reproxied(n) for n in stride]
        flat_sizes = (n - SIZE_BIAS for n in size_tensor.shape[1:])
        offset = next(flat_sizes)
        splits = [self._split(static, flat_sizes, local, shape) for static in self.layout.splits]
        layout, traced = Layout(mesh, tuple(splits), self.layout.partials), is_traced(local)
        # Only an output that views an input needs an offset, and torch adds the input's own to it.
        spec = spec_of(
            shape, stride, traced_offset if traced else offset, local.dtype, layout, traced, self.keeps_partial
        )
        x = bare_wrapper(spec, local.device)
        x._local = local
        if traced or all(len(split.sizes) <= formulas.LISTED for split in splits):  # or else its sizes become a formula
            x._size_tensor = size_tensor
        if traced:
            vars(spec)["graph_layout"] = layout
            # AOTAutograd finds aliases by the wrappers' storage, which torch keeps for views but not for `detach`.
            # Empty pieces of one buffer start alike without being aliases.
            if not any(statically_known_true(n == 0) for n in local.shape):
                share_storage(x, first_wrapper_of(local, x))
        if traced and self.is_materialized:
            x._materialized = ReadOnly()
        return x


def flatten(x: ShardTensor) -> tuple[list[str], Any]:
    """Return the names of the inner tensors of `x`, and its context. This implements `__tensor_flatten__`."""
    if "_placeholder" in vars(x):
        return ["_placeholder"], x._source
    spec = x._spec
    if spec.traced or dynamo_frame():
        _enter_tracing(x)
    for split in spec.graph_layout.splits:
        if type(split.sizes) is KeyedSizes:
            split.sizes.keep()
    if spec.forces_symbolic:
        force_symbolic(x, x._local, x._size_tensor)
        keep_strides_in_views(x._size_tensor)
    context = _FlattenContext(spec.graph_layout.static, spec.keeps_partial, x._materialized is not None)
    return ["_local", "_size_tensor"], context


def _enter_tracing(x: ShardTensor) -> None:
    """Mark the compilation that has met `x`, and tell Dynamo which sizes of its inner tensors are dynamic."""
    mark_compilation()
    USER_RULES.get()  # on all of them, since Dynamo does not see the ops that only backward calls
    if not x._spec.traced:
        dynamic = is_dynamic(x)
        setattr(x._local, DYNAMIC_DIMS, set(x._spec.layout.split_dims if dynamic else ()))
        setattr(x._size_tensor, DYNAMIC_DIMS, set(range(1, x._size_tensor.ndim) if dynamic else ()))


def traced_view(x: ShardTensor, base: Tensor, symbol: Callable[[int], int], fake: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the fake tensor for an input `x` that is a view, given the one for its base.

    Torch would take the view again. New cuts would then be sums of symbols, which Dynamo cannot bind, and the fake base
    has no offset. So such a view gets symbols of its own, and is an alias of its base all the same.
    """
    origin = x._base
    if type(origin) is not ShardTensor or x._spec.traced:
        return replay_view(x, base, symbol, fake)
    names, context = flatten(x)
    shape, stride = ([symbol(n) for n in values] for values in (x.shape, x.stride()))
    inner = {name: fake(getattr(x, name)) for name in names}
    fake_view = context.unflatten(inner, shape, stride, symbol(x._spec.offset))
    share_storage(fake_view, base)
    view = torch.ops.aten.alias.default(base)
    with AutoDispatchBelowADInplaceOrView():
        make_alias_of(view, fake_view)
    return view


class _GradientSpec(TracedSpec):
    """The spec of a traced gradient. Its sizes come from an earlier trace, so they are rebuilt at first use."""

    def __init__(self, spec: Spec) -> None:
        vars(self).update(vars(spec))
        self._earlier_layout = vars(self).pop("layout")

    def __getattr__(self, name: str) -> Any:
        if name != "layout":
            raise AttributeError(name)
        earlier = self._earlier_layout
        return earlier.static.unflatten(earlier.mesh, map(reproxied, earlier.flat_sizes), traced=True)


@dataclass(eq=False)
class _TangentSource:
    """The flatten context and the source of a gradient that enters a compiled backward.

    The gradient may have any layout, and torch's hook for converting it is told no sizes. So the graph's input is a
    placeholder of one element, which carries the gradient as an attribute. The backward graph, which knows the sizes,
    reshards the gradient to the layout that it was traced with.
    """

    layout: Layout = field(repr=False)
    order: Order

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TangentSource":
        return self

    def __reduce__(self) -> Any:
        """Pickle this for AOTAutograd's cache without the layout, whose symbolic sizes only tracing reads."""
        return _TangentSource, (None, self.order)

    def unflatten(self, inner: dict[str, Tensor], shape: Sequence[int], stride: Any = None) -> ShardTensor:
        placeholder, shape = inner["_placeholder"], [reproxied(n) for n in shape]
        x = bare_wrapper(
            _GradientSpec(dense_spec(shape, self.order, placeholder.dtype, self.layout, True)), placeholder.device
        )
        x._placeholder, x._source = placeholder, self
        return x

    def piece(self, x: ShardTensor) -> Tensor:
        """Put the reshard of the gradient `x` into the backward graph, and return its piece."""
        spec, layout = x._spec, x._spec.layout
        shape = layout.local_shape([reproxied(n) for n in spec.shape])
        placeholder = x._placeholder
        resharded = record_collective(
            "gradient", CollectiveOp(partial(_reshard_gradient, layout.static)), placeholder, layout.flat_sizes, shape
        )
        x._local = spec.conform(resharded)
        return x._local


def _reshard_gradient(layout: StaticLayout, placeholder: Tensor, flat_sizes: list[int]) -> Transfer:
    """At run time, return a copy of this rank's piece of the gradient that `placeholder` carries."""
    local = waited(piece(tensor_state(placeholder).gradient, _layout_of(layout, *flat_sizes)))
    return finished(local.detach().clone(memory_format=torch.contiguous_format))  # the graph may overwrite it


@lru_cache(maxsize=256)
def _layout_of(layout: StaticLayout, *flat_sizes: int) -> Layout:
    return layout.unflatten(MESHES[layout.mesh], iter(flat_sizes))


def traced_gradient(x: ShardTensor) -> ShardTensor:
    """Return the gradient with which backward is traced for the output `x`: a ShardTensor around a placeholder."""
    if "_placeholder" in vars(x):
        return x
    spec = x._spec
    return _TangentSource(spec.layout.reduced, spec.order).unflatten(
        {"_placeholder": x._local.new_empty(1)}, spec.shape
    )


def _real_gradient(grad: Tensor, context: Any, expected: type | None = None) -> Tensor | None:
    """Convert `grad` to the type that a compiled backward expects, or return None if that is not one of ours.

    Torch leaves `expected` out if it is the gradient's own type.
    """
    expected = expected or type(grad)
    if expected is Tensor and type(grad) is ShardTensor:
        return whole(grad)
    if expected is AsyncTensor:
        return AsyncTensor.around(whole(grad).contiguous())
    if expected is not ShardTensor:
        return None
    placeholder = torch.empty(1, dtype=grad.dtype, device=grad.device)
    tensor_state(placeholder).gradient = grad
    return context.unflatten({"_placeholder": placeholder}, grad.shape)


IMPL.flatten, IMPL.traced_view = flatten, traced_view
IMPL.traced_gradient, IMPL.real_gradient = traced_gradient, _real_gradient
coerce_plain_tangents(_real_gradient)
answer_hasattr(ShardTensor)
backport_for(ShardTensor, AsyncTensor)
