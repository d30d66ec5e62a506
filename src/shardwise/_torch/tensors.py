"""The private state of tensors and their storages."""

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
"""From a class, shape, strides, offset, memory format, dtype, layout and device, to a tensor without data."""


def make_wrapper(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A contiguous tensor without data."""
    return make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set


def copy_lazy_signs(wrapper: torch.Tensor, local: torch.Tensor) -> None:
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
    before = torch._C._meta_in_tls_dispatch_include()
    torch._C._set_meta_in_tls_dispatch_include(True)
    try:
        yield
    finally:
        torch._C._set_meta_in_tls_dispatch_include(before)


def is_torch_function_subclass(kind: type) -> bool:
    """Whether the results of ops take on this type, although its tensors hold their data as ordinary ones do."""
    return (
        kind is not torch.Tensor
        and kind.__torch_function__ is not disabled_torch_function_impl  # type: ignore[attr-defined]
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    )


def allow_foreach(kind: type) -> None:
    """As DTensor does. Otherwise one such parameter puts optimizers and clipping on their slow loops."""

    @changes("foreach in optimizers", "foreach in clipping")
    def add(types: list[type]) -> list[type]:
        types.append(kind)
        return types


flatten_dense_tensors: Callable[..., torch.Tensor] = torch._C._nn.flatten_dense_tensors
"""The elements of all, in one vector. It is a view if there is one tensor, and that is contiguous."""
unflatten_dense_tensors: Callable[..., list[torch.Tensor]] = torch._C._nn.unflatten_dense_tensors
"""Consecutive views of a vector, with the shapes of the other tensors."""

_HOLDERS_OF_A_GRADIENT = 2 if before("2.13") else 1
"""Python, and on older versions the engine too."""


def storage_id(x: Tensor) -> int:
    """Equal for all aliases of `x`. Unlike an address, it also tells empty tensors and wrappers apart."""
    return x.untyped_storage()._cdata


def has_aliases(x: Tensor) -> bool:
    """Whether another tensor has the storage of `x`."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `x` and `storage`


def is_shared_gradient(grad: Tensor) -> bool:
    """In a Function's backward: whether another node of the graph may have been given this memory too."""
    if grad._use_count() > _HOLDERS_OF_A_GRADIENT:
        return True
    base, storage = grad._base, grad.untyped_storage()
    if base is not None and base._use_count() > 2:  # the view and Python
        return True
    return torch._C._storage_Use_Count(storage._cdata) > (2 if base is None else 3)


def is_kept_gradient(grad: Tensor, other: object) -> bool:
    """In a Function's backward: whether Python code has kept its argument `grad`, or the tensor that this views.

    `other` is any object to which only a variable of that backward refers. Versions of Python count those differently.
    """
    base, own = grad._base, object()
    if sys.getrefcount(grad) > sys.getrefcount(other) + _HOLDERS_OF_A_GRADIENT:  # the arguments, and the engine
        return True
    return base is not None and sys.getrefcount(base) > sys.getrefcount(own) + 1  # the view


def is_held_by_torch(x: Tensor, views: int = 0) -> bool:
    """Whether C++ refers to this very tensor, as each view does beyond these `views`. So does an op that runs on it."""
    return x._use_count() > 1 + views


def lazy_clone(x: Tensor) -> Tensor | None:
    """A clone that shares the memory until either is written. None if torch cannot do that with this memory."""
    try:
        return torch._lazy_clone(x)
    except RuntimeError:
        return None


is_cow_tensor: Callable[[Tensor], bool] = torch._C._is_cow_tensor
"""True until the tensor is written, or its address is taken in a way that allows a write."""


swap_tensor_impl: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl


def preserve_version_counters(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def inner_tensors(x: Tensor) -> list[Tensor]:
    """The tensors that hold the data of `x`, which may be a wrapper such as a DTensor."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


set_throw_on_mutable_data_ptr: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr
"""Make C++ raise when it asks for the address of this tensor or of an alias, as it does for a fake tensor."""


def is_about_missing_memory(error: BaseException) -> bool:
    """Whether C++ has asked for the address of a wrapper."""
    return any(words in str(error) for words in ("its data is not allocated yet", "Cannot access data pointer"))


CAN_REFUSE_DATA_PTR = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
"""Torch has this in its CUDA bindings, and its oldest supported versions lack it."""


def set_data_ptr_refusal(storage: UntypedStorage, refuses: bool) -> bool:
    """Have the wrappers with this storage refuse or not. Returns whether they did."""
    state: StorageState = vars(storage).setdefault(STATE_KEY, StorageState())
    before, state.refuses_address = state.refuses_address, refuses and CAN_REFUSE_DATA_PTR
    if state.refuses_address:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "Cannot access data pointer of a ShardTensor.")
    elif before:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    return before


@contextmanager
def allowing_data_ptr(wrapper: Tensor) -> Iterator[None]:
    storage = Tensor.untyped_storage(wrapper)  # a subclass's own method may compute or wait
    before = set_data_ptr_refusal(storage, False)
    try:
        yield
    finally:
        set_data_ptr_refusal(storage, before)


NO_VALUES = "This tensor was made by shardwise.plan, and has no values."
_ADDRESS = 64


def can_forbid_reading() -> bool:
    """Torch has this in its CUDA bindings, although it needs no GPU."""
    return hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")


def make_dataless(x: Tensor, shape: Sequence[int], stride: Sequence[int], nbytes: int) -> Tensor:
    """Give `x` a storage of `nbytes` that is not there. Views work, and whatever asks for its address raises."""
    storage = torch._C._construct_storage_from_data_pointer(_ADDRESS, x.device, nbytes)
    x.set_(storage, 0, shape, stride)
    if nbytes:
        forbid_reading(storage)  # type: ignore[arg-type]
    return x


def dataless_like(x: Tensor) -> Tensor:
    """A tensor with the shape, strides and offset of `x`, and no memory."""
    count = int(x.storage_offset()) + sum(max(n - 1, 0) * step for n, step in zip(x.shape, x.stride())) + 1
    flat = make_dataless(torch.empty(0, dtype=x.dtype, device=x.device), [count], [1], count * x.itemsize)
    return flat.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Each keeps its hooks. Their dicts stay with the Python object, but it is the contents that call them."""
    torch._C._swap_tensor_impl(a, b)
    for x in (a, b):
        if x.requires_grad and x._backward_hooks is not None:
            x._backward_hooks = x._backward_hooks
        if x.requires_grad and x._post_accumulate_grad_hooks is not None:
            x._post_accumulate_grad_hooks = x._post_accumulate_grad_hooks


def forbid_reading(storage: UntypedStorage) -> None:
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
    """Whether `x` is a matrix of numbers in COO, CSR or CSC."""
    return x.layout in _INDICES and x.ndim == x.sparse_dim() == 2


def stored_indices(matrix: Tensor) -> list[Tensor]:
    """The index tensors, with the version counters of those that the matrix was made from.

    The public methods give them the matrix's own counter, which does not see a write to the originals.
    """
    keys = torch._C._dispatch_keys(matrix) & _BELOW_VIEWS
    return [op.redispatch(keys, matrix) for op in _INDICES[matrix.layout]]


def stored_values(matrix: Tensor) -> Tensor:
    """Those of a COO matrix that is not coalesced have no gradient."""
    return matrix._values() if matrix.is_sparse and not matrix.is_coalesced() else matrix.values()


def reads_gradient_at_entries(matrix: Tensor) -> bool:
    """Whether the matrix was made from a vector of values, so that backward drops the rest of a dense gradient."""
    node: Any = matrix.grad_fn
    while node is not None and node.name().startswith((*_KEEP_ENTRIES, *_CONVERSIONS)):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_CONSTRUCTORS)
