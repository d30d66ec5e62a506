"""The ShardTensor class, with all its methods and the hooks that torch calls, and the functions that make one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.utils.hooks import RemovableHandle

from shardwise._comm.groups import device_mesh_of, mesh_info_of
from shardwise._layout import Layout, MeshInfo
from shardwise._layout.sizes import cuts_of
from shardwise._refusal import refusal
from shardwise._tensor.gathered_arrays import watch_array
from shardwise._tensor.placements import GivenSizes, describe, mesh_key, placements_of, sizes_along
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import Spec, dense_spec, size_tensor_of
from shardwise._tensor.subclasses import constructor, conversion_to
from shardwise._torch.autograd import is_starting_gradient
from shardwise._torch.dispatcher import INTERCEPTED, OpOverload, before_data_is_taken, disabled_torch_function_impl
from shardwise._torch.dynamo import DYNAMIC_DIMS, dynamo_frame, never_compile
from shardwise._torch.fsdp import before_fsdp_shards
from shardwise._torch.tensors import make_wrapper_subclass, set_geometry, set_throw_on_mutable_data_ptr
from shardwise._torch.tracing import bypass_graph_cache, is_traced

if TYPE_CHECKING:
    from shardwise._tensor import materialized


_TO_READ = "Call shardwise.gather(x) or x.full_tensor() on all ranks first, or x.to_local() for this rank's piece."
_TO_STORE = "Store it with shardwise.save(path, x), or a state dict with torch.distributed.checkpoint, on all ranks."
CALL_THROUGH_CLASS = (
    "Call a Function as Class.apply(...), since an alias from before the first mesh may pass its rule by."
)
_TO_TAKE_ADDRESS = (
    "Name the function, autograd Function or module that takes the memory: shardwise.rule(kernel) runs it on whole "
    "tensors, and shardwise.rule(kernel, dims) on the pieces. Both give its weights their gradients. "
    f"{CALL_THROUGH_CLASS}"
)
NEEDS_WHOLE = "needs the whole tensor, but this rank has"
"""These words mark the error of a request for a ShardTensor's memory, also where another library quotes it."""


class PieceSource(Protocol):
    """Supplies a piece that is not at hand: one in flight, a view's copy, or a gradient that enters a graph."""

    def piece(self, x: ShardTensor) -> Tensor: ...


class FlattenContext(Protocol):
    """What `__tensor_flatten__` returns beside the names of the inner tensors. It can build the ShardTensor again."""

    def unflatten(self, inner: dict[str, Tensor], shape: Sequence[int], stride: Sequence[int], /) -> ShardTensor: ...


Step = Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]
"""Runs an op on its arguments, or returns NotImplemented to leave it to torch."""


class _Implementations:
    """The bodies of those methods of `ShardTensor` and `Deferred` that are written in terms of these classes.

    The modules named below import this one, so the classes cannot import them. Instead each fills in its fields of
    `IMPL` when `shardwise` is imported. Reading a field costs no Python call, and Dynamo traces through it.
    """

    # _tensor/conversions.py
    from_local: Callable[[Tensor, str, Sequence[Placement], Any, Sequence[int] | None, bool], ShardTensor]
    to_local: Callable[[ShardTensor, Layout, Sequence[Placement] | None, bool], Tensor]
    redistribute: Callable[[Tensor, MeshInfo, Sequence[Placement] | None, GivenSizes | None, bool], ShardTensor]
    rebalance: Callable[[ShardTensor], ShardTensor]
    from_dtensor: Callable[[DTensor], ShardTensor]
    to_dtensor: Callable[[ShardTensor], DTensor]

    # _tensor/copying.py
    deep_copy: Callable[[ShardTensor, dict[Any, Any]], ShardTensor]

    # _tensor/checkpoint.py
    items_to_save: Callable[[ShardTensor, str], list[WriteItem]]
    chunks_to_load: Callable[[ShardTensor], list[ChunkStorageMetadata]]
    box_at: Callable[[ShardTensor, MetadataIndex], Tensor]

    # _dispatch
    steps_below_autograd: dict[int, Step]
    """By the id of the op, the results of `plan_step_below_autograd`."""
    plan_step_below_autograd: Callable[[OpOverload], Step]
    share_op_error: Callable[[Exception, Sequence[Any], dict[str, Any]], None]
    view_in_place: Callable[[ShardTensor, str, Sequence[Any], dict[str, Any]], Tensor]
    dispatch_deferred: Callable[[OpOverload, Sequence[type], Sequence[Any], dict[str, Any]], Any]

    # _compile
    flatten: Callable[[ShardTensor], tuple[list[str], FlattenContext]]
    traced_view: Callable[[ShardTensor, Tensor, Callable[[int], int], Callable[[Tensor], Tensor]], Tensor]
    traced_gradient: Callable[[ShardTensor], ShardTensor]
    real_gradient: Callable[[Tensor, Any, type | None], Tensor | None]
    is_dynamic: Callable[[ShardTensor], bool]


IMPL = _Implementations()


class _PieceFromSource:
    """`ShardTensor._local` for a tensor without a piece. It has no `__set__`, so an instance's own piece hides it."""

    @never_compile
    def __get__(self, x: ShardTensor | None, owner: type) -> Any:
        return self if x is None else x._source.piece(x)


class _CheckedPiece:
    """`ShardTensor._local` while reads are checked. It has a `__set__`, so it comes before an instance's own piece."""

    def __init__(self, check: Callable[[ShardTensor], None]) -> None:
        self._check = check

    @never_compile
    def __get__(self, x: ShardTensor | None, owner: type) -> Any:
        if x is None:
            return self
        self._check(x)
        return vars(x)["_local"] if "_local" in vars(x) else x._source.piece(x)

    @never_compile
    def __set__(self, x: ShardTensor, local: Tensor) -> None:
        vars(x)["_local"] = local


def _in_place_view(name: str) -> Callable[..., Any]:
    """The method that applies the view `name` in place, such as `t_` for "t"."""

    @wraps(getattr(Tensor, f"{name}_"))
    @never_compile
    def method(self: ShardTensor, *args: Any, **kwargs: Any) -> Tensor:
        return IMPL.view_in_place(self, name, args, kwargs)

    return method


class ShardTensor(Tensor):
    """A tensor that is split over the ranks of a mesh, and acts as the whole tensor would in one process."""

    __module__ = "shardwise"
    __torch_function__ = disabled_torch_function_impl  # type: ignore[assignment]

    _spec: Spec
    """The shape, strides, dtype and layout of the whole tensor."""
    _local: Tensor = _PieceFromSource()  # type: ignore[assignment]
    """This rank's piece. It never requires a gradient, since the wrapper has the history."""
    _source: PieceSource
    """Where the piece comes from, for a tensor that has no `_local` of its own."""
    _materialized: materialized.MaterializedView | materialized.ReadOnly | None = None
    """For a view across cuts, what keeps its copy in step with its base."""
    _tracked: tuple[Any, Any, Any] = None, None, None
    """The cache of `shared_local`: a `grad_fn` and a piece that it has had, and that piece with that history."""
    _placeholder: Tensor
    """For a gradient that enters a compiled backward, the inner tensor that takes the place of the piece."""
    _was_viewed = False
    """Whether a view has been taken of this tensor, which an op such as `t_` would then break."""
    _layout_hook: RemovableHandle | None = None
    """For a leaf, the hook that brings its gradient into its own layout."""

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardTensor:
        raise refusal("A ShardTensor is made by ShardTensor.from_local or shardwise.redistribute.")

    # Making, moving and unwrapping.

    @staticmethod
    @never_compile
    def from_local(
        local: Tensor,
        device_mesh: DeviceMesh,
        placements: Sequence[Placement],
        sharding_shapes: Literal["infer"] | GivenSizes = "infer",
        global_shape: Sequence[int] | None = None,
    ) -> ShardTensor:
        """Return the ShardTensor that the ranks' pieces form.

        Args:
            local: This rank's piece. The result shares its memory if it is contiguous and autograd has not computed it,
                and has a copy otherwise.
            device_mesh: The ranks that hold the pieces.
            placements: A `Shard`, `Replicate` or `Partial` for each mesh dim.
            sharding_shapes: The sizes of the pieces. "infer" finds and checks them with one small collective, and
                "chunk" means `torch.chunk`'s sizes of `global_shape`. Explicit sizes are a list with an entry for each
                rank, or a dict of such lists by mesh dim. Only "infer" communicates.
            global_shape: The shape of the whole tensor. Chunks need it, and inferred sizes are checked against it.
        """
        return IMPL.from_local(local, mesh_key(device_mesh), placements, sharding_shapes, global_shape, True)

    @staticmethod
    @never_compile
    def from_dtensor(dtensor: DTensor) -> ShardTensor:
        """Convert a DTensor to a ShardTensor with the same pieces.

        This is differentiable, and shares memory where `from_local` would. Placements that shardwise lacks are
        redistributed first.
        """
        return IMPL.from_dtensor(dtensor)

    @never_compile
    def to_dtensor(self) -> DTensor:
        """Convert this tensor to a DTensor, whose pieces have `torch.chunk`'s sizes.

        This is differentiable. It takes one exchange, unless the pieces have those sizes already.
        """
        return IMPL.to_dtensor(self)

    @never_compile
    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        sizes: GivenSizes | None = None,
        async_op: bool = False,
    ) -> ShardTensor:
        """Return this tensor in another layout, or the tensor itself if nothing changes.

        Args:
            device_mesh: The result's mesh, by default this tensor's. It must have the same shape and ranks, or be a
                sub-mesh of the same mesh.
            placements: A `Shard`, `Replicate` or `Partial` for each mesh dim.
            sizes: "chunk" or explicit sizes, as for `from_local`. By default a split that stays keeps its sizes, and a
                new one gets `torch.chunk`'s.
            async_op: Whether to return at once, with a result that waits at first use. Pass the same on all ranks.
        """
        mesh = self._spec.layout.mesh if device_mesh is None else mesh_info_of(device_mesh)
        return IMPL.redistribute(self, mesh, placements, sizes, async_op)

    @never_compile
    def rebalance(self) -> ShardTensor:
        """Return this tensor in pieces whose sizes differ by at most 1, with the larger ones first.

        If it has such pieces already, the result is the tensor itself.
        """
        return IMPL.rebalance(self)

    @never_compile
    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Return this rank's piece as a plain tensor that shares its memory.

        Along a mesh dim on which the tensor is replicated, the piece's gradient is assumed to be equal on all ranks. To
        have the ranks' gradients summed instead, put `Partial()` there in `grad_placements`.
        """
        return IMPL.to_local(self, self._spec.layout, grad_placements, False)

    @never_compile
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Return the whole tensor as a plain one, on every rank.

        Its gradient is assumed to be equal on all ranks. If each rank uses the result differently, pass
        `grad_placements` with `Partial()` for each such mesh dim, to have the gradients summed.
        """
        return IMPL.to_local(self, self._spec.layout.mesh.whole, grad_placements, True)

    # Describing.

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh over whose ranks the tensor is split."""
        return device_mesh_of(self._spec.layout.mesh)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The `Shard`, `Replicate` or `Partial` placement for each mesh dim, as for a DTensor."""
        return placements_of(self._spec.layout)

    @never_compile
    def piece_sizes(self, mesh_dim: int | str = 0) -> tuple[int, ...] | None:
        """Return the size of each piece along the dim that `mesh_dim` splits, or None if it splits none.

        `mesh_dim` is an index or a name. If several mesh dims split one dim, each of them gives the sizes of all its
        pieces, in row-major order.
        """
        return sizes_along(self._spec.layout, mesh_dim)

    @never_compile
    def piece_offsets(self, mesh_dim: int | str = 0) -> tuple[int, ...] | None:
        """Return the index at which each piece starts, in the form of `piece_sizes`."""
        sizes = self.piece_sizes(mesh_dim)
        return sizes and tuple(cuts_of(sizes)[:-1])

    def __repr__(self) -> str:  # type: ignore[override]
        origin = f", grad_fn=<{self.grad_fn.name()}>" if self.grad_fn else ", requires_grad=True"
        where = describe(self._spec.layout)
        return f"ShardTensor(shape={tuple(self.shape)}, dtype={self.dtype}, {where}{origin * self.requires_grad})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec and not self.ndim else repr(self)

    # Dispatch. Most ops are intercepted above autograd, by `_dispatch`, and never get here.

    @classmethod
    @never_compile
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run an op below autograd. Views and writes arrive here, so that autograd keeps its own record of them."""
        kwargs, steps = kwargs or {}, IMPL.steps_below_autograd
        try:
            step = steps.get(id(op)) or steps.setdefault(id(op), IMPL.plan_step_below_autograd(op))
            result = step(op, args, kwargs)
            return op.decompose(*args, **kwargs) if result is NotImplemented else result
        except Exception as error:
            IMPL.share_op_error(error, args, kwargs)
            raise

    # Autograd's record of a subclass's view would go wrong if torch's own versions of these changed its shape.
    t_, transpose_ = _in_place_view("t"), _in_place_view("transpose")
    swapaxes_, swapdims_ = _in_place_view("swapaxes"), _in_place_view("swapdims")
    squeeze_, unsqueeze_ = _in_place_view("squeeze"), _in_place_view("unsqueeze")
    as_strided_ = _in_place_view("as_strided")

    # Aliases, copies and conversions.

    @never_compile
    def detach(self) -> Tensor:
        """Torch's `detach`, marked as the program's own call. `is_adopting_gradient` tells the two apart."""
        return _detach_for_python(Tensor.detach, self)

    @never_compile
    def detach_(self) -> Tensor:
        """Torch's `detach_`, which also drops the cached piece that would keep the graph alive."""
        vars(self).pop("_tracked", None)
        return Tensor.detach_(self)

    @property
    def data(self) -> Tensor:
        """An alias outside autograd. Assigning a ShardTensor to it takes over that tensor's layout and piece."""
        alias = _detach_for_python(Tensor.data.__get__, self)  # type: ignore[attr-defined]
        if "_local" in vars(alias) and not self._spec.traced:
            # Ops save the piece for backward, so its version too must miss a write through this alias.
            vars(alias)["_local"] = vars(alias)["_local"].data
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        if type(other) is not ShardTensor:
            raise refusal(f"The data of {self!r} must be a ShardTensor. Use copy_() to write a plain tensor to it.")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        with torch.no_grad():
            make_alias_of(self, other)

    @never_compile
    def __copy__(self) -> Tensor:
        """A leaf that shares this tensor's memory, as `copy.copy` gives for a plain tensor."""
        alias = self.data.requires_grad_(self.requires_grad)
        vars(alias).update(user_attributes(self))
        return alias

    @never_compile
    def __deepcopy__(self, memo: dict[Any, Any]) -> ShardTensor:
        """A copy of each rank's piece, without traffic. The copies of aliases are aliases of each other."""
        return IMPL.deep_copy(self, memo)

    def as_subclass(self, cls: type) -> ShardTensor:  # type: ignore[override]
        """Return the tensor itself. A subclass such as MONAI's MetaTensor calls this on the results of its ops."""
        return self

    new, new_tensor = constructor("new"), constructor("new_tensor")
    __float__, __complex__ = conversion_to("float"), conversion_to("complex")
    __int__, __index__, __bool__ = conversion_to("int"), conversion_to("index"), conversion_to("bool")

    # Access to memory. Torch's own versions would read the wrapper's memory, which is empty, or store one piece.

    def tolist(self) -> Any:
        """The values as nested lists. A split tensor is gathered inside a split model, and refused elsewhere."""
        return self._readable("tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The values as an array. A split tensor is gathered inside a split model, and refused elsewhere."""
        values = self._readable("Conversion to numpy")
        array = values.numpy(force=force)
        if not self._spec.layout.is_whole:
            watch_array(self, array, values)
        return array

    def __dlpack__(self, **options: Any) -> Any:
        """Export a tensor that each rank holds whole. Any other is refused."""
        return self._addressable("DLPack").__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a tensor that each rank holds whole as a plain tensor. Any other is refused."""
        return self._held_whole("torch.save or pickle", _TO_STORE).__reduce_ex__(protocol)

    def data_ptr(self) -> int:
        """The address of a tensor that each rank holds whole. Any other is refused."""
        return self._addressable("data_ptr()").data_ptr()

    const_data_ptr = data_ptr

    def apply_(self, function: Any) -> NoReturn:
        raise refusal(f"apply_() cannot reach the memory of {self!r}. Call it on to_local().")

    def share_memory_(self) -> NoReturn:
        raise refusal(f"share_memory_() cannot reach the memory of {self!r}. Share to_local() or full_tensor().")

    def _readable(self, use: str) -> Tensor:
        """All values as a plain tensor. Gathering is safe in a split model, whose code runs on all ranks."""
        if SCOPE.read and not self._spec.layout.is_whole:
            return SCOPE.read(self, use)
        return self._held_whole(use, _TO_READ)

    def _addressable(self, use: str) -> Tensor:
        """The tensor's own memory. A view across cuts is refused, since its base would miss a write to the copy."""
        if self._materialized is not None:
            raise refusal(f"{use} {NEEDS_WHOLE} only a copy of the view {self!r}. {_TO_TAKE_ADDRESS}")
        return self._held_whole(use, _TO_TAKE_ADDRESS)

    def _held_whole(self, use: str, fix: str) -> Tensor:
        """The piece, if that is the whole tensor. Otherwise raise an error that names `use` and its `fix`."""
        if not self._spec.layout.is_whole:
            raise refusal(f"{use} {NEEDS_WHOLE} a part of {self!r}. {fix}")
        return self._local.detach().requires_grad_(self.requires_grad)

    # The hooks of torch.compile.

    @cached_property
    def _size_tensor(self) -> Tensor:
        """The inner tensor whose shape carries the pieces' sizes into a graph."""
        return size_tensor_of(self._spec, self._local)

    @never_compile
    def __tensor_flatten__(self) -> tuple[list[str], FlattenContext]:
        """Name the inner tensors that a graph takes in place of this one, and give the static rest."""
        return IMPL.flatten(self)

    @staticmethod
    @never_compile
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: FlattenContext, shape: Sequence[int], stride: Sequence[int]
    ) -> ShardTensor:
        """Build a ShardTensor from what `__tensor_flatten__` took apart."""
        return context.unflatten(inner, shape, stride)

    @never_compile
    def _view_func_unsafe(self, base: Tensor, symbol: Callable[[int], int], fake: Callable[[Tensor], Tensor]) -> Tensor:
        """Make the fake tensor for an input that is a view, given the fake tensor for its base."""
        return IMPL.traced_view(self, base, symbol, fake)

    def __coerce_tangent_metadata__(self) -> ShardTensor:
        """Give the gradient with which AOTAutograd traces the backward of this output."""
        return IMPL.traced_gradient(self)

    @never_compile  # `autograd.grad` may run it from a compiled function, after a graph break
    def __coerce_same_metadata_as_tangent__(self, context: Any, expected: type | None = None) -> Tensor | None:
        """Convert this gradient to what a compiled backward expects, even that of a graph without shardwise."""
        return IMPL.real_gradient(self, context, expected)

    def _stable_hash_for_caching(self) -> NoReturn:
        """Bypass AOTAutograd's cache, which would lose the guards on the pieces' sizes.

        Torch asks for this hash only where shardwise's own cache key is not in use.
        """
        bypass_graph_cache("an input is a ShardTensor")

    def _get_dynamic_dims(self) -> set[int]:
        """The dims that Dynamo makes symbolic. Between compilations, torch adds marks of its own to this set."""
        if dynamo_frame() is None:
            return vars(self).setdefault(DYNAMIC_DIMS, set())
        return {*vars(self).get(DYNAMIC_DIMS, ()), *(self._spec.layout.split_dims if IMPL.is_dynamic(self) else ())}

    def _set_dynamic_dims(self, dims: set[int]) -> None:
        vars(self)[DYNAMIC_DIMS] = dims

    locals()[DYNAMIC_DIMS] = property(_get_dynamic_dims, _set_dynamic_dims)  # its name depends on torch's version

    # The hooks of torch.distributed.checkpoint.

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        """List the boxes of the whole tensor that this rank can save."""
        return IMPL.items_to_save(self, name)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        """List the boxes of the whole tensor that this rank must load."""
        return IMPL.chunks_to_load(self)

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        """Give one of those boxes, as a view of the piece."""
        return IMPL.box_at(self, index)


_STATE = ("_spec", "_source", "_local", "_materialized", "_tracked", "_size_tensor", "_placeholder", "size", "stride")
"""The attributes that say which values a tensor has. While tracing, `force_symbolic` sets the last two."""


def check_piece_reads(check: Callable[[ShardTensor], None] | None) -> None:
    """Call `check(x)` whenever the piece of any ShardTensor `x` is read. With None, reading is free again."""
    ShardTensor._local = _PieceFromSource() if check is None else _CheckedPiece(check)  # type: ignore[assignment]


def _refuse_as_plain_data(target: Tensor, source: Tensor) -> None:
    """Refuse `plain.data = shard_tensor`, which would leave the plain tensor without memory."""
    if type(source) is ShardTensor and type(target) is not ShardTensor:
        raise refusal(f"{source!r} cannot be the data of a plain tensor. Wrap it in a new nn.Parameter instead.")


def _refuse_under_fsdp(name: str, parameter: Tensor) -> None:
    if type(parameter) is ShardTensor:
        raise refusal(
            f"fully_shard cannot shard the parameter {name!r}, which is {parameter!r}. Pass split parameters as "
            "ignored_params, and split the batch over FSDP2's mesh, so that their gradients are summed over it."
        )


before_data_is_taken(_refuse_as_plain_data)
before_fsdp_shards(_refuse_under_fsdp)


def bare_wrapper(spec: Spec, device: torch.device) -> ShardTensor:
    """Make a ShardTensor that has yet to be given its `_local` or `_source`."""
    x: ShardTensor = make_wrapper_subclass(ShardTensor, *spec.geometry, device, *INTERCEPTED)
    set_throw_on_mutable_data_ptr(x)  # which would be null
    x._spec = spec
    return x


def wrap(local: Tensor, spec: Spec) -> ShardTensor:
    """Make a ShardTensor around the piece `local`, outside autograd. The piece must not require a gradient."""
    x: ShardTensor = make_wrapper_subclass(ShardTensor, *spec.geometry, local.device, *INTERCEPTED)
    set_throw_on_mutable_data_ptr(x)
    x._spec, x._local = spec, local
    return x


def from_piece(local: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Make a leaf from this rank's new piece. It is a plain tensor if the layout splits nothing."""
    return wrap(local, dense_spec(shape, None, local.dtype, layout, is_traced(local))) if layout.splits else local


def make_alias_of(x: ShardTensor, other: ShardTensor) -> None:
    """Give `x` the shape, storage, layout and piece of `other`, in place."""
    set_geometry(x, other)
    take_state(x, vars(other))


def user_attributes(x: ShardTensor) -> dict[str, Any]:
    """The attributes that other code has set on `x`, which a copy must get too."""
    return {name: value for name, value in vars(x).items() if name not in (*_STATE, "_layout_hook", "_was_viewed")}


def take_state(x: ShardTensor, attributes: Mapping[str, Any]) -> None:
    """Give `x` the spec and the piece from another tensor's `attributes`. It keeps those that users gave it."""
    if x._layout_hook is not None:  # it knows the old layout
        x._layout_hook.remove()
        del x._layout_hook
    for name in _STATE:
        vars(x).pop(name, None)
    vars(x).update({name: value for name, value in attributes.items() if name in _STATE})


class _Asked(threading.local):
    """Whether this thread is inside a `detach` or `.data` that Python code has called."""

    by_python = False


_ASKED = _Asked()


def is_adopting_gradient() -> bool:
    """Whether the running `detach` is the one by which autograd takes a tensor over as a leaf's `.grad`.

    A hook may call `detach` at the same point of backward, so the calls that come from Python are marked.
    """
    return is_starting_gradient() and not _ASKED.by_python


def _detach_for_python(detach: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    before, _ASKED.by_python = _ASKED.by_python, True
    try:
        return detach(x)
    finally:
        _ASKED.by_python = before
