"""The ShardTensor class: what users see of it, and the hooks that torch calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwise._comm.groups import device_mesh_of
from shardwise._layout import Layout
from shardwise._layout.sizes import cuts_of
from shardwise._refusal import refusal
from shardwise._tensor import placements as described
from shardwise._tensor.gathered_arrays import watch_array
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import Spec, dense_spec, size_tensor_of
from shardwise._tensor.subclasses import constructor, conversion_to
from shardwise._torch.autograd import is_starting_gradient
from shardwise._torch.dispatcher import INTERCEPTED, before_data_is_taken, disabled_torch_function_impl
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tensors import make_wrapper_subclass, set_geometry, set_throw_on_mutable_data_ptr
from shardwise._torch.tracing import is_traced

if TYPE_CHECKING:
    from shardwise._tensor import materialized

F = TypeVar("F", bound=Callable[..., Any])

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
    """Stands in for a piece that is not at hand: one in flight, a moved copy, or an unopened gradient."""

    def piece(self, x: ShardTensor) -> Tensor: ...


class _FromSource:
    """Without `__set__`, this costs nothing once the instance has a piece of its own."""

    @never_compile
    def __get__(self, x: ShardTensor | None, owner: type) -> Any:
        return self if x is None else x._source.piece(x)


class ShardTensor(Tensor):
    """A tensor that is split over the ranks of a mesh, and acts as the whole tensor would in one process."""

    __module__ = "shardwise"
    __torch_function__ = disabled_torch_function_impl  # type: ignore[assignment]

    _spec: Spec
    _source: PieceSource
    _local: Tensor = _FromSource()  # type: ignore[assignment]
    _materialized: materialized.MaterializedView | materialized.ReadOnly | None = None
    _was_viewed = False
    _tracked: tuple[Any, Any, Any] = None, None, None
    """A `grad_fn` and a piece that this tensor has had, and the piece with that history."""

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardTensor:
        raise refusal("A ShardTensor is made by ShardTensor.from_local or shardwise.redistribute.")

    if TYPE_CHECKING:  # `methods.py` adds these, since their bodies need the class
        to_dtensor: Callable[..., DTensor]
        redistribute: Callable[..., ShardTensor]
        rebalance: Callable[..., ShardTensor]
        to_local: Callable[..., Tensor]
        full_tensor: Callable[..., Tensor]
        from_local: Callable[..., ShardTensor]
        from_dtensor: Callable[..., ShardTensor]

    @property
    def device_mesh(self) -> DeviceMesh:
        return device_mesh_of(self._spec.layout.mesh)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return described.placements_of(self._spec.layout)

    @never_compile
    def piece_sizes(self, mesh_dim: int | str = 0) -> tuple[int, ...] | None:
        """The size of each piece along the dim that `mesh_dim` splits, or None if it splits none.

        Where one dim is split over several mesh dims, each lists all its pieces, in row-major order.
        """
        return described.sizes_along(self._spec.layout, mesh_dim)

    @never_compile
    def piece_offsets(self, mesh_dim: int | str = 0) -> tuple[int, ...] | None:
        """Where each piece starts, in the form of `piece_sizes`."""
        sizes = self.piece_sizes(mesh_dim)
        return sizes and tuple(cuts_of(sizes)[:-1])

    def __repr__(self) -> str:  # type: ignore[override]
        origin = f", grad_fn=<{self.grad_fn.name()}>" if self.grad_fn else ", requires_grad=True"
        where = described.describe(self._spec.layout)
        return f"ShardTensor(shape={tuple(self.shape)}, dtype={self.dtype}, {where}{origin * self.requires_grad})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec and not self.ndim else repr(self)

    new, new_tensor = constructor("new"), constructor("new_tensor")

    def as_subclass(self, cls: type) -> ShardTensor:  # type: ignore[override]
        """Itself. A subclass such as MONAI's MetaTensor asks this of every result of an op that it takes part in."""
        return self

    __float__, __complex__ = conversion_to("float"), conversion_to("complex")
    __int__, __index__, __bool__ = conversion_to("int"), conversion_to("index"), conversion_to("bool")

    # Torch's own versions of these read the wrapper's memory, which is empty, or would store one piece.

    def tolist(self) -> Any:
        return self._readable("tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self._readable("Conversion to numpy")
        array = values.numpy(force=force)
        if not self._spec.layout.is_whole:
            watch_array(self, array, values)
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self._addressable("DLPack").__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._held_whole("torch.save or pickle", _TO_STORE).__reduce_ex__(protocol)

    def data_ptr(self) -> int:
        return self._addressable("data_ptr()").data_ptr()

    const_data_ptr = data_ptr

    def apply_(self, function: Any) -> NoReturn:
        raise refusal(f"apply_() cannot reach the memory of {self!r}. Call it on to_local().")

    def share_memory_(self) -> NoReturn:
        raise refusal(f"share_memory_() cannot reach the memory of {self!r}. Share to_local() or full_tensor().")

    def _readable(self, use: str) -> Tensor:
        """A split model's own code knows nothing of pieces, and runs on all ranks."""
        if SCOPE.read and not self._spec.layout.is_whole:
            return SCOPE.read(self, use)
        return self._held_whole(use, _TO_READ)

    def _addressable(self, use: str) -> Tensor:
        """A view across cuts may be whole, but it is a copy, and its base would miss a write through the address."""
        if self._materialized is not None:
            raise refusal(f"{use} {NEEDS_WHOLE} only a copy of the view {self!r}. {_TO_TAKE_ADDRESS}")
        return self._held_whole(use, _TO_TAKE_ADDRESS)

    def _held_whole(self, use: str, fix: str) -> Tensor:
        if not self._spec.layout.is_whole:
            raise refusal(f"{use} {NEEDS_WHOLE} a part of {self!r}. {fix}")
        return self._local.detach().requires_grad_(self.requires_grad)

    # FSDP2 calls these if it was given a split parameter, whose pieces it would take for the whole.

    def fsdp_pre_all_gather(self, *args: Any) -> NoReturn:
        raise refusal(
            "fully_shard cannot shard a parameter that is a ShardTensor. Pass those as ignored_params, and split "
            "the batch over FSDP2's mesh as a ShardTensor, so that their gradients are summed over it."
        )

    fsdp_post_all_gather = fsdp_pre_all_gather

    @never_compile
    def detach(self) -> Tensor:
        return asked_by_python(Tensor.detach, self)

    @property
    def data(self) -> Tensor:
        alias = asked_by_python(Tensor.data.__get__, self)  # type: ignore[attr-defined]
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

    @cached_property
    def _size_tensor(self) -> Tensor:
        return size_tensor_of(self._spec, self._local)


_STATE = ("_spec", "_source", "_local", "_materialized", "_tracked", "_size_tensor", "_placeholder", "size", "stride")


def method(function: F) -> F:
    """Make `function` a method of ShardTensor."""
    function.__qualname__ = f"ShardTensor.{function.__name__}"
    setattr(ShardTensor, function.__name__, function)
    return function


def static_method(function: F) -> F:
    setattr(ShardTensor, function.__name__, staticmethod(method(function)))
    return function


def _refuse_as_plain_data(target: Tensor, source: Tensor) -> None:
    if type(source) is ShardTensor and type(target) is not ShardTensor:
        raise refusal(f"{source!r} cannot be the data of a plain tensor. Wrap it in a new nn.Parameter instead.")


before_data_is_taken(_refuse_as_plain_data)


def bare_wrapper(spec: Spec, device: torch.device) -> ShardTensor:
    """A ShardTensor that has yet to be given its `_local` or `_source`."""
    x: ShardTensor = make_wrapper_subclass(ShardTensor, *spec.geometry, device, *INTERCEPTED)
    set_throw_on_mutable_data_ptr(x)  # which would be null
    x._spec = spec
    return x


def wrap(local: Tensor, spec: Spec) -> ShardTensor:
    """Outside autograd: `local` must not require a gradient."""
    x: ShardTensor = make_wrapper_subclass(ShardTensor, *spec.geometry, local.device, *INTERCEPTED)
    set_throw_on_mutable_data_ptr(x)
    x._spec, x._local = spec, local
    return x


def from_piece(local: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """A leaf from this rank's new piece: plain, if nothing is split."""
    return wrap(local, dense_spec(shape, None, local.dtype, layout, is_traced(local))) if layout.splits else local


def make_alias_of(x: ShardTensor, other: ShardTensor) -> None:
    """Make `x` an alias of `other`."""
    set_geometry(x, other)
    take_state(x, vars(other))


def user_attributes(x: ShardTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in (*_STATE, "_placer", "_was_viewed")}


def take_state(x: ShardTensor, attributes: Mapping[str, Any]) -> None:
    """Give `x` the spec and the piece among another tensor's attributes. It keeps those that users gave it."""
    if "_placer" in vars(x):  # this hook knows the old layout
        vars(x).pop("_placer").remove()
    for name in _STATE:
        vars(x).pop(name, None)
    vars(x).update({name: value for name, value in attributes.items() if name in _STATE})


class _Asked(threading.local):
    by_python = False


_ASKED = _Asked()


def is_adopting_gradient() -> bool:
    return is_starting_gradient() and not _ASKED.by_python


def asked_by_python(detach: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    before, _ASKED.by_python = _ASKED.by_python, True
    try:
        return detach(x)
    finally:
        _ASKED.by_python = before
