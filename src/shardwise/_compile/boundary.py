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


class _Context(NamedTuple):
    outline: StaticLayout
    keeps_partial: bool
    is_materialized: bool

    def _split(self, form: StaticSplit, numbers: Iterator[int], local: Tensor, shape: Sequence[int]) -> Split:
        """A size that the tensor or its piece has too is taken from there, so that tracing knows them as one."""
        dim, axes, strided, sizes = form
        own, bias = MESHES[self.outline.mesh].index(axes), sign_bias(form)
        plain = not strided and sum(other.dim == dim for other in self.outline.splits) == 1
        if plain and type(sizes) is int:
            return Split(dim, axes, complete_sizes(numbers, sizes, own, local.shape[dim], shape[dim]))
        split = Split.unflatten(form, (n - bias for n in numbers), is_traced(local))
        if type(tabled := split.sizes) is KeyedSizes:
            key, start, size = tabled.params
            total, size = (shape[dim], local.shape[dim]) if plain else (tabled.total, size)
            return split._replace(sizes=KeyedSizes.seen_from(own, len(tabled), total, key, start, size))
        return split

    def unflatten(
        self, inner: dict[str, Tensor], shape: Sequence[int], stride: Sequence[int], traced_offset: int = 0
    ) -> ShardTensor:
        local, size_tensor, mesh = inner["_local"], inner["_size_tensor"], MESHES[self.outline.mesh]
        if type(local) is not Tensor:  # an uncompiled graph hands the subclass of an input on to its results
            local = strip_subclass(local)
        shape, stride = [reproxied(n) for n in shape], [reproxied(n) for n in stride]
        numbers = (n - SIZE_BIAS for n in size_tensor.shape[1:])
        offset = next(numbers)
        splits = [self._split(form, numbers, local, shape) for form in self.outline.splits]
        layout, traced = Layout(mesh, tuple(splits), self.outline.partials), is_traced(local)
        # Only an output that views an input needs an offset, and torch adds the input's own to it.
        spec = spec_of(
            shape, stride, traced_offset if traced else offset, local.dtype, layout, traced, self.keeps_partial
        )
        x = bare_wrapper(spec, local.device)
        x._local = local
        if traced or all(len(split.sizes) <= formulas.LISTED for split in splits):  # or else it takes another form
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
    return ["_local", "_size_tensor"], _Context(
        spec.graph_layout.static, spec.keeps_partial, x._materialized is not None
    )


def _enter_tracing(x: ShardTensor) -> None:
    mark_compilation()
    USER_RULES.get()  # on all of them, since Dynamo does not see the ops that only backward calls
    if not x._spec.traced:
        dynamic = is_dynamic(x)
        setattr(x._local, DYNAMIC_DIMS, set(x._spec.layout.split_dims if dynamic else ()))
        setattr(x._size_tensor, DYNAMIC_DIMS, set(range(1, x._size_tensor.ndim) if dynamic else ()))


def traced_view(x: ShardTensor, base: Tensor, symbol: Callable[[int], int], fake: Callable[[Tensor], Tensor]) -> Tensor:
    """The stand-in for an input that is a view, given that for its base.

    Torch would take the view again. New cuts would then be sums of symbols, which Dynamo cannot bind, and the
    stand-in for a base has no offset. Such a view gets symbols of its own, and is an alias of its base all the same.
    """
    origin = x._base
    if type(origin) is not ShardTensor or x._spec.traced:
        return replay_view(x, base, symbol, fake)
    names, context = flatten(x)
    shape, stride = ([symbol(n) for n in numbers] for numbers in (x.shape, x.stride()))
    inner = {name: fake(getattr(x, name)) for name in names}
    twin = context.unflatten(inner, shape, stride, symbol(x._spec.offset))
    share_storage(twin, base)
    view = torch.ops.aten.alias.default(base)
    with AutoDispatchBelowADInplaceOrView():
        make_alias_of(view, twin)
    return view


class _LateSpec(TracedSpec):
    """The spec of a traced gradient. Its sizes come from an earlier trace, so they are rebuilt at first use."""

    def __init__(self, spec: Spec) -> None:
        vars(self).update(vars(spec))
        self._early = vars(self).pop("layout")

    def __getattr__(self, name: str) -> Any:
        if name != "layout":
            raise AttributeError(name)
        early = self._early
        return early.static.unflatten(early.mesh, map(reproxied, early.flat_sizes), traced=True)


@dataclass(eq=False)
class _TangentSource:
    """The flatten context and the source of a gradient that enters a compiled backward.

    The gradient may have any layout, and torch's hook for converting it is told no sizes. So it rides on a
    token, and the backward graph, which knows the sizes, brings it into the layout that it was traced with.
    """

    layout: Layout = field(repr=False)
    order: Order

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TangentSource":
        return self

    def __reduce__(self) -> Any:
        """For AOTAutograd's cache. Only tracing reads the layout, whose sizes are symbols."""
        return _TangentSource, (None, self.order)

    def unflatten(self, inner: dict[str, Tensor], shape: Sequence[int], stride: Any = None) -> ShardTensor:
        placeholder, shape = inner["_placeholder"], [reproxied(n) for n in shape]
        x = bare_wrapper(
            _LateSpec(dense_spec(shape, self.order, placeholder.dtype, self.layout, True)), placeholder.device
        )
        x._placeholder, x._source = placeholder, self
        return x

    def piece(self, x: ShardTensor) -> Tensor:
        spec, layout = x._spec, x._spec.layout
        shape = layout.local_shape([reproxied(n) for n in spec.shape])
        placeholder = x._placeholder
        opened = record_collective(
            "gradient", CollectiveOp(partial(_open, layout.static)), placeholder, layout.flat_sizes, shape
        )
        x._local = spec.conform(opened)
        return x._local


def _open(outline: StaticLayout, placeholder: Tensor, numbers: list[int]) -> Transfer:
    local = waited(piece(tensor_state(placeholder).gradient, _layout_of(outline, *numbers)))
    return finished(local.detach().clone(memory_format=torch.contiguous_format))  # the graph may overwrite it


@lru_cache(maxsize=256)
def _layout_of(outline: StaticLayout, *numbers: int) -> Layout:
    return outline.unflatten(MESHES[outline.mesh], iter(numbers))


def traced_gradient(x: ShardTensor) -> ShardTensor:
    if "_placeholder" in vars(x):
        return x
    spec = x._spec
    return _TangentSource(spec.layout.reduced, spec.order).unflatten(
        {"_placeholder": x._local.new_empty(1)}, spec.shape
    )


def _real_gradient(grad: Tensor, context: Any, expected: type | None = None) -> Tensor | None:
    """`grad` as a compiled backward expects it. Torch leaves `expected` out if that is the gradient's own type."""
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
