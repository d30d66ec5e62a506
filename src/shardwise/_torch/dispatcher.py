"""The dispatcher, wrapper subclasses and autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpFamily
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise._torch.addresses import allowing_address

__all__ = ["Op", "OpFamily", "tree_leaves", "tree_map_only"]

# A key that torch leaves unused. It sits above autocast and autograd, and sees inside C++ composites.
_KEY_NAME = "DeferredInit"
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
assert _KEY is not None
_KEYS = torch._C.DispatchKeySet(_KEY)
_BELOW_KEY = torch._C._dispatch_keyset_full_after(_KEY)
_LIBRARIES = {"_": torch.library.Library("_", "IMPL")}
if torch._C._dispatch_has_backend_fallback(_KEY):
    raise ImportError(
        f"shardwise needs torch's dispatch key {_KEY_NAME}, but another library has taken it, as torchdistx does. "
        "The two cannot run in one process, and torch imports torchdistx wherever it is installed. Uninstall it, "
        'and build large models under torch.device("meta") instead.',
        name="shardwise",
    )
_LIBRARIES["_"].fallback(torch.library.fallthrough_kernel, _KEY_NAME)

TRACED_TYPES = (FakeTensor, FunctionalTensor)
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
current_node: Callable[[], Any] = torch._C._current_autograd_node
share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set
select_conv_backend: Callable[..., Any] = torch._C._select_conv_backend  # type: ignore[attr-defined]
without_autocast = torch._C._DisableAutocast
skipping_interception = partial(torch._C._ExcludeDispatchKeyGuard, _KEYS)
intercept_plain_tensors = partial(torch._C._dispatch_tls_set_dispatch_key_included, _KEY)
"""Whether this thread's ops reach the kernel given to `intercept` even without an intercepted tensor."""
without_functions = torch._C.DisableTorchFunction
is_skipping_interception = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _KEY)
# `__torch_dispatch__` runs with this key off. Local views and writes need it on to share and bump
# version counters; otherwise autograd would not notice that a saved piece was overwritten.
tracking_versions = partial(torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey.ADInplaceOrView, False)
make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""From a class, shape, strides, offset, memory format, dtype, layout and device, to a tensor without data."""
forbid_data_ptr: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr
"""Make C++ raise when it asks for the address of this tensor or of an alias, as it does for a fake tensor."""
INTERCEPTED = False, False, None, False, False, _KEYS
"""A wrapper's other arguments, for one whose ops reach the kernel given to `intercept`. Keywords cost more."""


def is_about_missing_memory(error: BaseException) -> bool:
    """Whether C++ has asked for the address of a wrapper."""
    return any(words in str(error) for words in ("its data is not allocated yet", "Cannot access data pointer"))


@contextmanager
def without_modes() -> Iterator[list[Any]]:
    """Gives the dispatch modes that it has turned off, but for those that must not change which path an op takes."""
    with _disable_current_modes() as modes:
        yield [mode for mode in modes if not getattr(mode, "unseen", False)]


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands in for a real one. A wrapper around such a tensor says so by `_traced`."""
    kind = type(tensor)
    return kind is not torch.Tensor and (kind in TRACED_TYPES or getattr(tensor, "_traced", False))


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()` that leaves no node in a graph, for a caller that does not change the result's shape in place."""
    if type(tensor) is not FunctionalTensor:
        return tensor.detach()
    with no_dispatch():
        alias = torch.Tensor._make_subclass(FunctionalTensor, tensor)
    vars(alias).update({name: value for name, value in vars(tensor).items() if name in _FUNCTIONAL_STATE})
    return alias


_FUNCTIONAL_STATE = "elem", "_inference_mode_base"


def make_wrapper(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A contiguous tensor without data."""
    return make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def aten_names() -> list[str]:
    """The name of every overload of every aten op, such as "aten::add.Tensor"."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def op_named(name: str) -> Op:
    namespace, _, rest = name.partition("::")
    family, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), family), overload or "default")


def schema_named(name: str) -> Any:
    family, _, overload = name.partition(".")
    return torch._C._get_schema(family, overload)


def intercept(name: str, kernel: Callable[..., Any]) -> None:
    """Send this op, when it gets an intercepted tensor, to `kernel(keys, *args, **kwargs)`, above autograd.

    One fallback for all ops would be simpler, but torch cannot call a Python fallback for a subclass.
    """
    namespace = name.partition("::")[0]
    if namespace not in _LIBRARIES:
        _LIBRARIES[namespace] = torch.library.Library(namespace, "IMPL")
    _LIBRARIES[namespace].m.impl(name, _KEY_NAME, kernel, True)  # type: ignore[union-attr]


def redispatch(op: Op, keys: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Go on to autograd. The ops inside a composite are intercepted in turn."""
    return op.redispatch(keys & _BELOW_KEY, *args, **kwargs)


def schema_of(op: Op) -> Any:
    return op._schema


def unwrapped(op: Op) -> Callable[..., Any]:
    """The op without its Python wrapper, which costs as much as a small kernel."""
    return _BINDINGS.get(op.name(), op._op)


_BINDINGS: dict[str, Callable[..., Any]] = {
    "aten::add.Tensor": torch.add,
    "aten::gelu": torch._C._nn.gelu,
    "aten::linear": torch._C._nn.linear,
    "aten::mul.Tensor": torch.mul,
    "aten::permute": torch.permute,
    "aten::relu": torch.relu,
    "aten::silu": torch._C._nn.silu,
    "aten::softmax.int": torch.softmax,
    "aten::transpose.int": torch.transpose,
}
"""Torch's own functions for the commonest ops. They take the op's arguments, and parse them a microsecond sooner."""


def is_composite(op: Op | str) -> bool:
    """Whether torch defines the op by other ops. Definitions that only its compiler uses do not count."""
    name = op if isinstance(op, str) else op.name()
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def op_of(op: Any) -> Any:
    """The operator behind a function made by `torch.library.custom_op`; anything else as it is."""
    return getattr(op, "_opoverload", op)


def family_name(family: OpFamily) -> str:
    return family._qualified_op_name


def run_generic_kernel(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run torch's device-independent kernel for `op`, which is written in other ops."""
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    if not op.has_kernel_for_dispatch_key(key):
        key = torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional
    return op._op_dk(key, *args, **kwargs)


flattened: Callable[..., torch.Tensor] = torch._C._nn.flatten_dense_tensors
"""The elements of all, in one vector. It is a view if there is one tensor, and that is contiguous."""
unflattened: Callable[..., list[torch.Tensor]] = torch._C._nn.unflatten_dense_tensors
"""Consecutive views of a vector, with the shapes of the other tensors."""
copy_all, add_all = torch._foreach_copy_, torch._foreach_add_
lerp_all, multiply_all = torch._foreach_lerp_, torch._foreach_mul_
"""In place, on lists of tensors. A GPU takes one launch for all that are dense."""


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def copy_lazy_signs(wrapper: torch.Tensor, local: torch.Tensor) -> None:
    torch._C._set_conj(wrapper, local.is_conj())
    torch._C._set_neg(wrapper, local.is_neg())


def set_geometry(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give `wrapper` the storage, shape, strides and offset of another wrapper, unseen by autograd."""
    with (
        no_dispatch(),
        skipping_interception(),
        _meta_kernels(),
        allowing_address(like),
        allowing_address(wrapper),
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


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_function_forward() -> bool:
    """Whether the `forward` of an autograd Function is running. Only that turns both kinds of AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def applier(function: type[torch.autograd.Function], direct: bool = False) -> Callable[..., Any]:
    """`function.apply`, with the function's frames hidden from Dynamo.

    `direct` skips its Python half, which serves `torch.func`. Ops reach us beneath all transforms.
    """
    never_compile(function.forward)
    never_compile(function.backward)
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]  # skips a layer of checks
    return super(torch.autograd.Function, function).apply if direct else function.apply  # type: ignore[misc]


def node_type(function: type[torch.autograd.Function]) -> type:
    """The type of the `grad_fn` that `function` leaves."""
    return function._backward_cls


def never_compile(function: Any) -> Any:
    """Keep Dynamo from compiling this function and its callees when eager code calls it after a graph break.

    Unlike `torch.compiler.disable`, this adds no wrapper, and a traced caller can still record the call.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def is_never_compiled(function: Any) -> bool:
    """Whether this is a wrapper that `torch.compiler.disable` has made."""
    return bool(vars(function).get("_torchdynamo_disable"))


def before_data_is_taken(hook: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Call `hook(a, b)` when `a.data = b` runs with a wrapper subclass. This check is the only op on that path."""
    _DATA_HOOKS.append(hook)


@never_compile
def _check_data_types(a: torch.Tensor, b: torch.Tensor) -> Any:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        for hook in _DATA_HOOKS:
            hook(a, b)
    return _DATA_CHECK._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, a, b)


_DATA_HOOKS: list[Callable[[torch.Tensor, torch.Tensor], None]] = []
_DATA_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default
_LIBRARIES["data"] = torch.library.Library("aten", "IMPL")
_LIBRARIES["data"].impl(_DATA_CHECK, _check_data_types, "PythonTLSSnapshot")
