"""The private state of tensors and storages: wrapper subclasses, aliases, addresses, and the parts of sparse ones."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._mode_utils import no_dispatch

from shardwise._torch.dispatcher import disabled_torch_function_impl, skipping_interception
from shardwise._torch.patches import changes
from shardwise._torch.state import STATE_KEY, StorageState
from shardwise._torch.versions import before

make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""Make a tensor without data from a class, shape, strides, offset, memory format, dtype, layout and device."""


share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set
"""Give the first tensor the storage of the second, unseen by autograd, and leave its shape as it is."""


def copy_lazy_signs(wrapper: torch.Tensor, local: torch.Tensor) -> None:
    """Give `wrapper` the flags with which `local` is lazily conjugated or negated."""
    torch._C._set_conj(wrapper, local.is_conj())
    torch._C._set_neg(wrapper, local.is_neg())


def set_geometry(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give `wrapper` the storage, shape, strides and offset of another wrapper, unseen by autograd."""
    with (
        no_dispatch(),
        skipping_interception(),
        _meta_kernels(),
        allowing_data_ptr(like),
        allowing_data_ptr(wrapper),
    ):
        torch.ops.aten.set_.source_Storage_storage_offset(
            wrapper, torch.Tensor.untyped_storage(like), like.storage_offset(), like.shape, like.stride()
        )


@contextmanager
def _meta_kernels() -> Iterator[None]:
    """Run ops with their meta kernels, whatever the device of their tensors."""
    before = torch._C._meta_in_tls_dispatch_include()
    torch._C._set_meta_in_tls_dispatch_include(True)
    try:
        yield
    finally:
        torch._C._set_meta_in_tls_dispatch_include(before)


def is_torch_function_subclass(kind: type[Tensor]) -> bool:
    """Return whether `kind` overrides only `__torch_function__`.

    The results of ops take on such a type, but its tensors hold their data as plain ones do.
    """
    return (
        kind is not torch.Tensor
        and kind.__torch_function__ is not disabled_torch_function_impl
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def allow_foreach(kind: type) -> None:
    """Let optimizers and gradient clipping use foreach ops on parameters of this type, as they do on DTensors."""

    @changes("foreach in optimizers", "foreach in clipping")
    def add(types: list[type]) -> list[type]:
        types.append(kind)
        return types


flatten_dense_tensors: Callable[..., torch.Tensor] = torch._C._nn.flatten_dense_tensors
"""Join the elements of some tensors in one vector. For a single contiguous tensor that is a view."""
unflatten_dense_tensors: Callable[..., list[torch.Tensor]] = torch._C._nn.unflatten_dense_tensors
"""Divide a vector into consecutive views that have the shapes of some other tensors."""

_HOLDERS_OF_A_GRADIENT = 2 if before("2.13") else 1
"""How many refer to a gradient that only one backward function has: Python, and on older versions the engine too."""


def storage_id(x: Tensor) -> int:
    """Return a number that all aliases of `x` share. Unlike an address, it tells empty tensors and wrappers apart."""
    return x.untyped_storage()._cdata


def version_or_zero(x: Tensor) -> int:
    """Return the version of `x`. An inference tensor has none, so its writes do not show here."""
    return 0 if x.is_inference() else x._version


def with_version(x: Tensor) -> Tensor:
    """Return `x`, or for an inference tensor an ordinary alias, whose version counts writes in inference mode too."""
    if not x.is_inference():
        return x
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=x.dtype, device=x.device)
        return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def has_aliases(x: Tensor) -> bool:
    """Return whether another tensor has the storage of `x`."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `x` and `storage`


def is_shared_gradient(grad: Tensor) -> bool:
    """In a Function's backward, return whether another node of the graph may have been given this memory too."""
    if grad._use_count() > _HOLDERS_OF_A_GRADIENT:
        return True
    base, storage = grad._base, grad.untyped_storage()
    if base is not None and base._use_count() > 2:  # the view and Python
        return True
    return torch._C._storage_Use_Count(storage._cdata) > (2 if base is None else 3)


def is_kept_gradient(grad: Tensor, other: object) -> bool:
    """In a Function's backward, return whether Python code has kept its argument `grad`, or the base of that view.

    `other` is any object to which only a variable of that backward refers. It is the baseline, since versions of Python
    count such references differently.
    """
    base, own = grad._base, object()
    if sys.getrefcount(grad) > sys.getrefcount(other) + _HOLDERS_OF_A_GRADIENT:  # the arguments, and the engine
        return True
    return base is not None and sys.getrefcount(base) > sys.getrefcount(own) + 1  # the view


def is_held_by_torch(x: Tensor, views: int = 0) -> bool:
    """Return whether C++ refers to this very tensor, beyond `views` known views.

    Each view of it does, and so does an op that is running on it.
    """
    return x._use_count() > 1 + views


def lazy_clone(x: Tensor) -> Tensor | None:
    """Return a clone that shares the memory until either is written, or None if torch cannot share this memory."""
    try:
        return torch._lazy_clone(x)
    except RuntimeError:
        return None


is_cow_tensor: Callable[[Tensor], bool] = torch._C._is_cow_tensor
"""Whether a tensor still shares a lazy clone's memory. A write ends that, as does taking a writable address."""


def swap_tensor_impl(a: Tensor, b: Tensor) -> None:
    """Have two Python objects stand for each other's tensor. Their attributes stay, as do references from C++."""
    torch._C._swap_tensor_impl(a, b)


def preserve_version_counters(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def inner_tensors(x: Tensor) -> list[Tensor]:
    """Return the tensors that hold the data of `x`, which may be a wrapper such as a DTensor."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


set_throw_on_mutable_data_ptr: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr
"""Make C++ raise when it asks for the address of this tensor or of an alias, as it does for a fake tensor."""


def is_about_missing_memory(error: BaseException) -> bool:
    """Return whether `error` says that C++ has asked for the address of a wrapper."""
    return any(words in str(error) for words in ("its data is not allocated yet", "Cannot access data pointer"))


CAN_REFUSE_DATA_PTR = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
"""Whether `set_data_ptr_refusal` works. It needs torch's CUDA bindings, and the oldest supported versions lack it."""


def set_data_ptr_refusal(storage: UntypedStorage, refuses: bool) -> bool:
    """Set whether `const_data_ptr()` without a type raises in C++ for `storage`, and return whether it did before.

    For a wrapper, torch checks only the other ways to an address. This cannot stay on, because torch's own code reads
    the address in that way when it gives a storage to another tensor.
    """
    state: StorageState = vars(storage).setdefault(STATE_KEY, StorageState())
    before, state.refuses_address = state.refuses_address, refuses and CAN_REFUSE_DATA_PTR
    if state.refuses_address:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "Cannot access data pointer of a ShardTensor.")
    elif before:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    return before


@contextmanager
def allowing_data_ptr(wrapper: Tensor) -> Iterator[None]:
    """Lift the refusal of `set_data_ptr_refusal` from the storage of `wrapper` for a while."""
    storage = Tensor.untyped_storage(wrapper)  # a subclass's own method may compute or wait
    before = set_data_ptr_refusal(storage, False)
    try:
        yield
    finally:
        set_data_ptr_refusal(storage, before)


NO_VALUES = "This tensor was made by shardwise.plan, and has no values."
_ADDRESS = 64
"""The address of every dataless storage. Nothing is ever read from it."""


def can_forbid_reading() -> bool:
    """Return whether `forbid_reading` works. It needs a CUDA build of torch, but no GPU."""
    return hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")


def make_dataless(x: Tensor, shape: Sequence[int], stride: Sequence[int], nbytes: int) -> Tensor:
    """Give `x` a storage that claims `nbytes` and has no memory. Views work, and asking for its address raises."""
    storage = torch._C._construct_storage_from_data_pointer(_ADDRESS, x.device, nbytes)
    x.set_(storage, 0, shape, stride)
    if nbytes:
        forbid_reading(x.untyped_storage())
    return x


def dataless_like(x: Tensor) -> Tensor:
    """Return a plain tensor with the device, shape, strides and offset of `x`, and no memory."""
    count = int(x.storage_offset()) + sum(max(n - 1, 0) * step for n, step in zip(x.shape, x.stride())) + 1
    flat = make_dataless(torch.empty(0, dtype=x.dtype, device=x.device), [count], [1], count * x.itemsize)
    return flat.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Swap what two tensors hold, and let each keep its hooks.

    The dicts of hooks stay with the Python objects, but it is the contents that call them, so they are set again.
    """
    swap_tensor_impl(a, b)
    for x in (a, b):
        if x.requires_grad and x._backward_hooks is not None:
            x._backward_hooks = x._backward_hooks
        if x.requires_grad and x._post_accumulate_grad_hooks is not None:
            x._post_accumulate_grad_hooks = x._post_accumulate_grad_hooks


def forbid_reading(storage: UntypedStorage) -> None:
    """Make every request for the address of `storage` raise an error with the message `NO_VALUES`."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, NO_VALUES)


def set_version(x: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))


_aten = torch.ops.aten
_INDICES = {
    torch.sparse_coo: (_aten._indices.default,),
    torch.sparse_csr: (_aten.crow_indices.default, _aten.col_indices.default),
    torch.sparse_csc: (_aten.ccol_indices.default, _aten.row_indices.default),
}
_BELOW_VIEWS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.ADInplaceOrView)
_KEEP_ENTRIES = "CoalesceBackward", "TBackward", "TransposeBackward", "ToCopyBackward"
_CONVERSIONS = "ToSparseBackward", "ToSparseCsrBackward", "ToSparseCscBackward"
_CONSTRUCTORS = "SparseCooTensorWithDimsAndTensorsBackward", "SparseCompressedTensorBackward"


def is_sparse_matrix(x: Tensor) -> bool:
    """Return whether `x` is a matrix of numbers in COO, CSR or CSC."""
    return x.layout in _INDICES and x.ndim == x.sparse_dim() == 2


def stored_indices(matrix: Tensor) -> list[Tensor]:
    """Return a sparse matrix's index tensors, with the version counters of those that it was made from.

    The public methods give them the matrix's own counter, which does not see a write to the originals.
    """
    keys = torch._C._dispatch_keys(matrix) & _BELOW_VIEWS
    return [op.redispatch(keys, matrix) for op in _INDICES[matrix.layout]]


def stored_values(matrix: Tensor) -> Tensor:
    """Return a sparse matrix's values. Those of a COO matrix that is not coalesced have no gradient."""
    return matrix._values() if matrix.is_sparse and not matrix.is_coalesced() else matrix.values()


def reads_gradient_at_entries(matrix: Tensor) -> bool:
    """Return whether a sparse matrix was made from a vector of values, so that backward reads only those entries.

    The rest of a dense gradient is then dropped.
    """
    node: Any = matrix.grad_fn
    while node is not None and node.name().startswith((*_KEEP_ENTRIES, *_CONVERSIONS)):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_CONSTRUCTORS)
