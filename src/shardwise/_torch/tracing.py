"""Tracing by AOTAutograd: fake and functional tensors, symbolic sizes, and how a subclass passes through it."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import islice, product
from typing import Any, NoReturn
from weakref import ref

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._mode_utils import no_dispatch

from shardwise._torch.dispatcher import AutoDispatchBelowADInplaceOrView
from shardwise._torch.patches import STAGES, changes, needed_for
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import storage_id
from shardwise._torch.versions import before

__all__ = ["detect_fake_mode", "no_python_dispatcher", "unset_fake_temporarily"]


TRACED_TYPES = (FakeTensor, FunctionalTensor)


def is_traced(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a fake or functional one of a trace. A wrapper around one says so by `_traced`."""
    kind = type(tensor)
    return kind is not torch.Tensor and (kind in TRACED_TYPES or getattr(tensor, "_traced", False))


def untraced_detach(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor.detach()` without a node in the traced graph. The result's shape must not be changed in place."""
    if type(tensor) is not FunctionalTensor:
        return tensor.detach()
    with no_dispatch():
        alias = torch.Tensor._make_subclass(FunctionalTensor, tensor)
    vars(alias).update({name: value for name, value in vars(tensor).items() if name in _FUNCTIONAL_STATE})
    return alias


_FUNCTIONAL_STATE = "elem", "_inference_mode_base"


def uncached_fake_mode() -> FakeTensorMode:
    """Return a fake mode for eager code, without torch's cache, which all modes share and which keeps every shape."""
    mode = FakeTensorMode()
    mode.cache_enabled = False
    return mode


@contextmanager
def shapes_only(traced: Iterable[Any]) -> Iterator[None]:
    """Work on fake tensors without leaving nodes in the traced graph. No outside tensor may be used."""
    from torch._higher_order_ops.utils import suspend_functionalization
    from torch._subclasses.functional_tensor import disable_functional_mode

    mode: Any = detect_fake_mode(list(traced))
    with (
        disable_proxy_modes_tracing(),
        suspend_functionalization(),
        disable_functional_mode(),
        mode,
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        torch.no_grad(),
    ):
        yield


def _shape_env_of(*tensors: Tensor) -> symbolic_shapes.ShapeEnv:
    """Return the shape environment of the running trace, or else of these fake tensors."""
    mode = detect_fake_mode(tensors)
    assert mode is not None and mode.shape_env is not None
    return mode.shape_env


def new_unbacked_symint() -> Any:
    """Return a symbol for an integer of any sign that only the real call knows. A fake mode must be active."""
    return _shape_env_of().create_unbacked_symint()


def mutation_count(x: Tensor) -> int:
    """Return how often the traced graph has written to `x`, also unseen by autograd. Outside AOTAutograd it is 0."""
    return torch._functionalize_mutation_counter(x.elem) if type(x) is FunctionalTensor else 0


_PARAMETERS = "_shardwise_parameters"


def is_traced_parameter(x: torch.Tensor | None) -> bool:
    """Return whether `x`, in the graph that AOTAutograd is tracing, has the memory of an input that is a Parameter."""
    if type(x) is not FunctionalTensor:
        return False
    fake: Any = torch._from_functional_tensor(x.elem)
    known = vars(fake.fake_mode)
    if _PARAMETERS not in known:  # the traced inputs are detached from those that the fake mode has converted
        inputs = fake.fake_mode.fake_tensor_converter.tensor_memo.values()
        dense = (t for t in inputs if t.layout is torch.strided)
        known[_PARAMETERS] = {storage_id(t) for t in dense if isinstance(t, torch.nn.Parameter)}
    return fake.layout is torch.strided and storage_id(fake) in known[_PARAMETERS]


def active_fake_mode() -> Any:
    """Return the fake mode under which ops now run, as they do while a backend traces a graph, or None."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def traced_snapshot(x: torch.Tensor) -> torch.Tensor:
    """Return a traced tensor that later writes to `x` do not reach. A functionalized graph needs no copy for that."""
    return FunctionalTensor.to_functional(x.from_functional()) if type(x) is FunctionalTensor else x.clone()


def is_traced_weight(x: torch.Tensor) -> bool:
    """Return whether `x` is a traced Parameter or a view of one, which AOTAutograd's functional wrapper hides."""
    base = x if x._base is None else x._base
    return type(base) is FunctionalTensor and isinstance(base.from_functional(), torch.nn.Parameter)


def functional_mode_for(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Return the mode that ops on `tensor` need. AOTAutograd flattens its results after it has left its own."""
    is_off = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is None
    if is_off and type(tensor) is FunctionalTensor:
        return torch._subclasses.functional_tensor.FunctionalTensorMode()
    return nullcontext()


def note_differentiable_write(local: torch.Tensor) -> None:
    """Make AOTAutograd see a write to `local` with gradients on.

    It gives a written input no gradient if all the writes to its inner tensors were under `no_grad`.
    """
    if type(local) is FunctionalTensor and torch._functionalize_are_all_mutations_under_no_grad_or_inference_mode(
        local.elem
    ):
        with AutoDispatchBelowADInplaceOrView():
            local.copy_(local)


def register_ordered_effect(library: torch.library.Library, name: str) -> None:
    """Chain an op's calls in every graph, so that none is merged, dropped, reordered or recomputed."""
    with needed_for(STAGES["compiler"]):
        from torch._library.effects import EffectType

        library._register_effectful_op(name, EffectType.ORDERED)


def new_unbacked_size() -> Any:
    """Return, in a fake kernel, a symbol for a size that only the real call knows.

    The public `new_dynamic_size` refuses unless fullgraph=True or a config flag is set.
    """
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def size_hint(size: int | torch.SymInt) -> int:
    """Return a plausible value of `size` without adding a guard, for choices that are right whatever the value is."""
    if type(size) is int:
        return size
    if before("2.12"):
        return symbolic_shapes.size_hint(size, fallback=4096)  # type: ignore[attr-defined]
    return symbolic_shapes.optimization_hint(size, fallback=4096)


def reproxied(size: Any) -> Any:
    """Return `size` with a node in the graph being traced, by computing it again from values that the tracer has seen.

    Sizes from a shape-only run, or from an earlier trace, have no node in the graph. Torch would rebuild them itself,
    but emits a broken node for a product of three factors.
    """
    mode = get_proxy_mode()
    if mode is None or not isinstance(size, torch.SymInt):
        return size
    tracked: Any = mode.tracer.symnode_tracker.sym_node_dict
    if size.node in tracked:
        return size

    from torch.utils._sympy.interp import _run_sympy_handler

    built = vars(mode.tracer).setdefault("_shardwise_sizes", {})

    def build(expr: Any) -> Any:
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        if built.get(expr) is None:
            if expr.is_Symbol:
                # The first is an input. Torch itself takes the latest, which may depend on a gradient, or on `size`.
                built[expr] = next((torch.SymInt(node) for node in tracked if node.expr == expr), None)
            elif all(build(part) is not None for part in expr.args):
                built[expr] = _run_sympy_handler(_arithmetic(), list(map(build, expr.args)), expr)
        return built.get(expr)

    found = build(size.node.expr)
    return size if found is None else found


@cache
def _arithmetic() -> type:
    """Return the handlers with which `reproxied` evaluates a sympy expression on SymInts."""
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class Arithmetic(PythonReferenceAnalysis):
        """Torch's handlers, but for two that would answer with sympy expressions."""

        int_truediv = staticmethod(operator.truediv)
        trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))

    return Arithmetic


class _Pinned(tuple[Any, ...]):
    """Fixed sizes or strides, which can be called like the method `size` or `stride` that they replace."""

    def __call__(self, dim: int | None = None) -> Any:
        return self if dim is None else self[dim]


def force_symbolic(wrapper: torch.Tensor, *inner: torch.Tensor) -> None:
    """Have `size()` and `stride()` answer with SymInts only, even for constants.

    AOTAutograd gives a subclass one more graph input or output for each SymInt in those answers. It counts them in
    one run and emits them in another, and a symbol whose value is fixed in between would shift all that follow.
    """
    from torch.utils._thunk import Thunk

    mode = get_proxy_mode()
    # Not from the wrapper, which this would flatten again.
    shape_env = _shape_env_of(*inner)

    def symbolic(n: Any) -> torch.SymInt:
        if isinstance(n, torch.SymInt):
            return n
        constant = torch.SymInt(SymNode(sympy.Integer(n), shape_env, int, n, constant=n))
        if mode is not None:
            proxy = mode.tracer.create_proxy("call_function", operator.add, (n, 0), {})  # an output must be a node
            proxy.node.meta["val"] = constant
            mode.tracer.symnode_tracker[constant] = Thunk(lambda: proxy)
        return constant

    for x, name in product((wrapper, *inner), ("size", "stride")):
        vars(x)[name] = _Pinned(symbolic(reproxied(n)) for n in getattr(x, name)())


def keep_strides_in_views(x: torch.Tensor) -> None:
    """Have `x.view` give strides of 0.

    AOTAutograd views each inner tensor of an output as itself. If that is empty, torch would work out dense strides.
    """
    vars(x)["view"] = lambda shape: x.as_strided(shape, (0,) * len(shape))


def is_decomposing() -> bool:
    """Return whether ops are being recorded for a backend that decomposes torch's own, as Inductor does."""
    mode = get_proxy_mode()
    if mode is None:
        return False
    # On older versions the table is a global.
    table = getattr(mode, "decomposition_table", None) or vars(proxy_tensor).get("CURRENT_DECOMPOSITION_TABLE", {})
    return torch.ops.aten.native_layer_norm_backward.default in table


def first_wrapper_of(inner: torch.Tensor, wrapper: torch.Tensor) -> torch.Tensor:
    """Return, of the fake tensors for a graph's inputs, the first that wraps the same memory as `wrapper`."""
    if type(inner) is not FakeTensor or get_proxy_mode() is not None:
        return wrapper
    state, start = storage_state(inner), size_hint(inner.storage_offset())
    first = state.first_wrappers[start]() if start in state.first_wrappers else None
    if first is None:
        state.first_wrappers = {**state.first_wrappers, start: ref(wrapper)}
    return wrapper if first is None else first


def replay_view(view: torch.Tensor, base: torch.Tensor, *converters: Callable[[Any], Any]) -> torch.Tensor:
    """Apply the ops that made `view` to `base`, which is how torch makes the fake tensor for a subclass's view."""
    return torch.Tensor._view_func_unsafe(view, base, *converters)


def bypass_graph_cache(reason: str) -> NoReturn:
    """Keep the graph whose key is being computed out of AOTAutograd's cache."""
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    raise BypassAOTAutogradCache(reason)


def without_graph_cache() -> Any:
    """Return a context in which AOTAutograd neither loads nor stores a graph."""
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def coerce_plain_tangents(coerce: Callable[..., Any]) -> None:
    """Have AOTAutograd ask `coerce(grad, context, expected)` for a gradient that is not of the type that it expects.

    Another library's subclass inherits the method. If `coerce` answers None, torch raises its usual error.
    """
    changes("tangents")(lambda missing: coerce)


def graph_being_traced() -> object | None:
    """Return an object that identifies the graph being recorded, or None in a run that only finds shapes."""
    mode = get_proxy_mode()
    return None if mode is None else vars(mode.tracer).setdefault("_shardwise_token", object())


def watch_for_draws() -> None:
    """Mark the end of the graph being recorded, if there is one, for `has_traced_a_draw`."""
    if (mode := get_proxy_mode()) is not None:
        vars(mode.tracer)["_shardwise_watched_from"] = len(mode.tracer.graph.nodes)


def has_traced_a_draw(in_custom_ops: bool) -> bool:
    """Return whether an op that was recorded since `watch_for_draws` draws random numbers, to judge by its tag."""
    if (mode := get_proxy_mode()) is None:
        return False
    nodes = mode.tracer.graph.nodes
    recent = islice(reversed(nodes), len(nodes) - vars(mode.tracer)["_shardwise_watched_from"])
    return any(_draws(node) and (in_custom_ops or node.target.namespace in ("aten", "prims")) for node in recent)


_DROPOUT_SWITCHES = "dropout_p", "p_dropout", "dropout", "p", "train", "training"


def _draws(node: torch.fx.Node) -> bool:
    """Attention and its like have the tag of random ops even while an argument turns their dropout off."""
    op: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    arguments = defaults | dict(zip(defaults, node.args)) | node.kwargs
    return all(value != 0 for name, value in arguments.items() if name in _DROPOUT_SWITCHES)


_MEMO = "_shardwise_memo"


def compilation_memo(fake_mode: Any) -> dict[Hashable, Any]:
    """Return a dict that lasts for one compilation, in which Dynamo runs each op once and AOTAutograd thrice."""
    if fake_mode.shape_env is None:
        return {}
    return vars(fake_mode.shape_env).setdefault(_MEMO, {})


def has_memo(shape_env: Any) -> bool:
    """Return whether this compilation has used its `compilation_memo`, as it has once an op has met a ShardTensor."""
    return hasattr(shape_env, _MEMO)


def symbolic_key(value: Any) -> Any:
    """Return a key that is equal for arguments whose sizes are equal expressions. Unlike `==`, it adds no guard."""
    if isinstance(value, Tensor):
        shape, stride = value.shape, value.stride()
        # Eager code pays no call for each size. Torch's own flag for this misses a SymInt that is a constant.
        if torch.SymInt not in map(type, (*shape, *stride)):
            return shape, stride, value.dtype, value.device
        return symbolic_key(shape), symbolic_key(stride), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(symbolic_key, value))
    return type(value), value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def expression_of(size: int) -> Any:
    """Return a size, symbolic or not, as a sympy expression."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
