"""The dispatcher: the key at which shardwise intercepts ops, guards that turn keys off, and the insides of ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS, CustomOpDef, custom_op
from torch._library.utils import has_fake_kernel
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise._torch.dynamo import never_compile

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "has_fake_kernel", "tree_leaves", "tree_map_only"]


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
disabled_torch_function_impl = torch._C._disabled_torch_function_impl
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
AutoDispatchBelowADInplaceOrView: Callable[[], Any] = torch._C._AutoDispatchBelowADInplaceOrView
"""A context in which autograd neither checks nor counts a write."""
DisableAutocast = torch._C._DisableAutocast
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass

skipping_interception = partial(torch._C._ExcludeDispatchKeyGuard, _KEYS)
"""A context in which no op reaches a kernel that was given to `intercept`."""
intercept_plain_tensors = partial(torch._C._dispatch_tls_set_dispatch_key_included, _KEY)
"""Set whether this thread's ops reach the kernels given to `intercept` even without an intercepted tensor."""
is_skipping_interception = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _KEY)
# `__torch_dispatch__` runs with this key off. Local views and writes need it on to share and bump
# version counters; otherwise autograd would not notice that a saved piece was overwritten.
tracking_versions = partial(torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey.ADInplaceOrView, False)
INTERCEPTED = False, False, None, False, False, _KEYS
"""The last arguments of `make_wrapper_subclass` for a tensor whose ops are intercepted. Keywords would cost more."""


@contextmanager
def disable_current_modes() -> Iterator[list[Any]]:
    """Turn all dispatch modes off, and yield them.

    A mode that sets `unseen` is left out of that list, because it must not change which path an op takes.
    """
    with _disable_current_modes() as modes:
        yield [mode for mode in modes if not getattr(mode, "unseen", False)]


def aten_names() -> list[str]:
    """Return the name of every overload of every aten op, such as "aten::add.Tensor"."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def op_named(name: str) -> OpOverload:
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
    library = _LIBRARIES[namespace].m
    assert library is not None
    library.impl(name, _KEY_NAME, kernel, True)


def redispatch(op: OpOverload, keys: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Pass an intercepted call on to the keys below ours. The ops inside a composite are intercepted in turn."""
    return op.redispatch(keys & _BELOW_KEY, *args, **kwargs)


def cpp_binding_of(op: OpOverload) -> Callable[..., Any]:
    """Return the op without its Python wrapper, which costs as much as a small kernel."""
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


def is_composite(op: OpOverload | str) -> bool:
    """Return whether torch defines the op by other ops. Decompositions that only its compiler uses do not count."""
    name = op if isinstance(op, str) else op.name()
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def overload_of(op: Any) -> Any:
    """Return the operator behind a function that `torch.library.custom_op` has made, and anything else as it is."""
    return getattr(op, "_opoverload", op)


def run_generic_kernel(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run torch's device-independent kernel for `op`, which is written in other ops."""
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    if not op.has_kernel_for_dispatch_key(key):
        key = torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional
    return op._op_dk(key, *args, **kwargs)


def before_data_is_taken(hook: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Have `hook(a, b)` called when `a.data = b` runs with a wrapper subclass.

    The hook runs in the check that the two types are compatible, which is the only op on that path.
    """
    _DATA_HOOKS.append(hook)


@never_compile
def _check_data_types(a: torch.Tensor, b: torch.Tensor) -> Any:
    with AutoDispatchBelowADInplaceOrView():
        for hook in _DATA_HOOKS:
            hook(a, b)
    return _DATA_CHECK._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, a, b)


_DATA_HOOKS: list[Callable[[torch.Tensor, torch.Tensor], None]] = []
_DATA_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default
_LIBRARIES["data"] = torch.library.Library("aten", "IMPL")
_LIBRARIES["data"].impl(_DATA_CHECK, _check_data_types, "PythonTLSSnapshot")


@contextmanager
def dispatching_to_subclasses() -> Iterator[None]:
    """Turn on the keys that lead to subclasses, which `torch.tensor` turns off while it reads the items of a list."""
    with ExitStack() as stack:
        for name in ("Python", "PythonTLSSnapshot", "DeferredInit"):
            key: Any = torch._C._parse_dispatch_key(name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def without_function_mode(kind: type) -> AbstractContextManager[Any]:
    """Turn the innermost function mode off if it is of this `kind`. Other modes and subclasses go on working."""
    return _pop_mode_temporarily() if type(_get_current_function_mode()) is kind else nullcontext()


def keep_as_long_as_casts(value: Any, weight: Tensor) -> None:
    """Keep `value` alive until autocast empties its cache. It must be on, with its cache, for this float32 `weight`.

    Torch does not tell when that is. So autocast gets an empty leaf to cast, and the node of that cast takes `value`.
    The op launches no kernel and saves no tensor, so a checkpoint's two runs need not agree on it.
    """
    with disable_current_modes():
        empty = weight.new_empty(0, 0)
        node: Any = empty.detach().requires_grad_().addmm(empty, empty).grad_fn
    node.next_functions[0][0].metadata["kept"] = value


def pickle_op(value: Any) -> Any:
    """Return what `__reduce__` would give for an op or a custom op's definition, and NotImplemented for other values.

    Torch cannot pickle an op, but a script's own ops must reach the ranks of a test.
    """
    if isinstance(value, OpOverload):
        definition = OPDEFS.get(value.name())
        return _named, (value.name(), definition)
    if not isinstance(value, CustomOpDef):
        return NotImplemented
    written = [a.name for a in value._opoverload._schema.arguments if a.alias_info and a.alias_info.is_write]
    # The last three may refer to the op, so they are the state, which pickle writes after it.
    state = value._abstract_fn, value._backward_fn, value._setup_context_fn
    return _defined, (value._qualname, value._init_fn, written, value._schema), state, None, None, _complete


def _named(name: str, definition: Any) -> OpOverload:
    """Look an op up as it is unpickled. Its `definition` is an argument only so that it is unpickled first."""
    return op_named(name)


def _defined(name: str, function: Any, written: list[str], schema: str) -> Any:
    return OPDEFS.get(name) or custom_op(name, function, mutates_args=written, schema=schema)


def _complete(op: Any, state: tuple[Any, ...]) -> None:
    fake, backward, setup_context = state
    if fake and not op._abstract_fn:
        op.register_fake(fake)
    if backward and not op._backward_fn:
        op.register_autograd(backward, setup_context=setup_context)


def select_conv_backend(*arguments: Any) -> Any:
    """Return the backend that torch would choose for a convolution with these arguments."""
    return torch._C._select_conv_backend(*arguments)
