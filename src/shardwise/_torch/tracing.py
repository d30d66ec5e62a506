"""Dynamo, AOTAutograd and symbolic sizes."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product
from traceback import FrameSummary
from typing import Any, NoReturn
from weakref import ref

import sympy
import torch
from torch._dynamo.exc import TorchDynamoException as CompilerError
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._dynamo.symbolic_convert import tls as dynamo_state
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as untraced
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

from shardwise._torch.patches import STAGES, changes, needed_for, replaces
from shardwise._torch.versions import before

__all__ = ["CompilerError", "FakeTensorMode", "GraphBreak", "dynamo_state", "untraced"]

DYNAMIC_DIMS = "_dynamo_weak_dynamic_indices" if before("2.13") else "_dynamo_propagated_dynamic_indices"
"""The attribute with the dims that Dynamo should treat as dynamic from the first compilation on."""

runtime_check: Callable[[Any], None] = torch._check


def no_python_dispatcher() -> AbstractContextManager[Any]:
    return torch._C._DisablePythonDispatcher()


def fake_mode_of(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[Any] | None:
    return torch._guards.detect_fake_mode(list(tensors))


def tracing_mode() -> Any:
    """The fake mode under which ops now run, as they do while a backend traces a graph, or None."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def current_value(x: torch.Tensor) -> torch.Tensor:
    """A traced tensor that later writes to `x` do not reach. A graph without writes needs no copy for that."""
    return FunctionalTensor.to_functional(x.from_functional()) if type(x) is FunctionalTensor else x.clone()


def is_traced_weight(x: torch.Tensor) -> bool:
    """Or a view of one. AOTAutograd's wrapper hides that a tensor is a Parameter."""
    base = x if x._base is None else x._base
    return type(base) is FunctionalTensor and isinstance(base.from_functional(), torch.nn.Parameter)


def mode_for(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """What ops on `tensor` need. AOTAutograd flattens its results after it has left its own mode."""
    is_off = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is None
    if is_off and type(tensor) is FunctionalTensor:
        return torch._subclasses.functional_tensor.FunctionalTensorMode()
    return nullcontext()


def note_differentiable_write(local: torch.Tensor) -> None:
    """AOTAutograd gives a written input no gradient if all the writes to its inner tensors were under `no_grad`."""
    if type(local) is FunctionalTensor and torch._functionalize_are_all_mutations_under_no_grad_or_inference_mode(
        local.elem
    ):
        with uncounted_writes():
            local.copy_(local)


def order_calls(library: torch.library.Library, name: str) -> None:
    """Chain an op's calls in every graph, so that none is merged, dropped, reordered or recomputed."""
    with needed_for(STAGES["compiler"]):
        from torch._library.effects import EffectType

        library._register_effectful_op(name, EffectType.ORDERED)


def unknown_size() -> Any:
    """In a fake kernel, a size that only the real call knows.

    The public `new_dynamic_size` refuses unless fullgraph=True or a config flag is set.
    """
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    runtime_check(size >= 0)
    return size


def size_hint(size: int) -> int:
    """A plausible value, with no guard. For choices that are right whatever the value is."""
    if type(size) is int:
        return size
    if before("2.12"):
        return symbolic_shapes.size_hint(size, fallback=4096)  # type: ignore[attr-defined]
    return symbolic_shapes.optimization_hint(size, fallback=4096)


def reproxied(size: Any) -> Any:
    """`size`, computed again from values that the tracer has seen.

    Sizes from a shape-only run, or from an earlier trace, have no node in the graph. Torch would
    rebuild them itself, but emits a broken node for a product of three factors.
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
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class Arithmetic(PythonReferenceAnalysis):
        """Torch's own would answer these two with sympy expressions."""

        int_truediv = staticmethod(operator.truediv)
        trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))

    return Arithmetic


class _Pinned(tuple[Any, ...]):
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
    shape_env = torch._guards.detect_fake_mode(inner).shape_env  # type: ignore[union-attr]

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
    """AOTAutograd views each inner tensor of an output as itself. If that is empty, torch works out dense strides."""
    vars(x)["view"] = lambda shape: x.as_strided(shape, (0,) * len(shape))


def is_past_dynamo() -> bool:
    """Whether the backend has taken over the graph."""
    frame = dynamo_frame()
    return frame is None or bool(frame.output.should_exit)


def is_tracing_whole_graph() -> bool:
    """Whether the backend is tracing a graph of `fullgraph=True`."""
    frame = dynamo_frame()
    return frame is not None and bool(frame.one_graph and frame.output.should_exit)


def asks_for_dynamic_shapes() -> bool | None:
    """The option `dynamic` of the running compilation."""
    config = torch._dynamo.config
    return True if not config.assume_static_by_default else None if config.automatic_dynamic_shapes else False


def marked_dims(x: torch.Tensor) -> set[int]:
    """The dims that `mark_dynamic`, `maybe_mark_dynamic` or an earlier graph has marked as dynamic."""
    names = "_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", DYNAMIC_DIMS
    return {dim for name in names for dim in vars(x).get(name, ())}


def state_of_function() -> dict[str, Any] | None:
    """What Dynamo keeps for the function that it is compiling, from graph to graph, until `torch.compiler.reset()`.

    Other tracers, and `torch.export`, keep nothing.
    """
    frame = dynamo_frame()
    return None if frame is None else frame.output.frame_state


def graph_number() -> int | None:
    """How many graphs Dynamo has compiled so far of the function that it is compiling."""
    compilation = torch._guards.CompileContext.current_compile_id()
    return None if compilation is None else compilation.frame_compile_id


def frame_number() -> int | None:
    """Dynamo's number for the function that it is compiling."""
    compilation = torch._guards.CompileContext.current_compile_id()
    return None if compilation is None else compilation.frame_id


def is_decomposing() -> bool:
    """Whether ops are being recorded for a backend that takes torch's own apart."""
    mode = get_proxy_mode()
    if mode is None:
        return False
    # On older versions the table is a global.
    table = getattr(mode, "decomposition_table", None) or vars(proxy_tensor).get("CURRENT_DECOMPOSITION_TABLE", {})
    return torch.ops.aten.native_layer_norm_backward.default in table


def first_wrapper_of(inner: torch.Tensor, wrapper: torch.Tensor) -> torch.Tensor:
    """Among the stand-ins for a graph's inputs, the first that wraps the same memory as `wrapper`."""
    if type(inner) is not FakeTensor or get_proxy_mode() is not None:
        return wrapper
    seen, start = vars(inner.untyped_storage()).setdefault("_shardwise", {}), size_hint(inner.storage_offset())  # type: ignore[arg-type]
    first: torch.Tensor | None = seen[start]() if start in seen else None
    if first is None:
        seen[start] = ref(wrapper)
    return wrapper if first is None else first


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def replay_view(view: torch.Tensor, base: torch.Tensor, *stand_ins: Callable[[Any], Any]) -> torch.Tensor:
    """The ops that made `view`, applied to `base`. That is how torch makes the stand-in for a subclass's view."""
    return torch.Tensor._view_func_unsafe(view, base, *stand_ins)


def uncounted_writes() -> AbstractContextManager[Any]:
    """Autograd neither checks nor counts a write inside."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def bypass_graph_cache(reason: str) -> NoReturn:
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    raise BypassAOTAutogradCache(reason)


def without_graph_cache() -> Any:
    """Inside, AOTAutograd neither loads nor stores a graph."""
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def dynamo_frame() -> Any:
    """Dynamo's state for the frame that it is tracing, or None."""
    return getattr(dynamo_state, "current_tx", None)


def forbids_graph_breaks(frame: Any) -> bool:
    return bool(frame.one_graph or frame.error_on_graph_break)


def traced_stack() -> list[FrameSummary]:
    """The user's frames while Dynamo traces them, outermost first. Empty otherwise."""
    return list(torch._guards.TracingContext.extract_stack()) if dynamo_frame() else []


def stack_of_graph_node() -> list[FrameSummary]:
    """The frames that Dynamo noted for the node that the backend is tracing, outermost first."""
    noted = torch.fx.traceback.get_current_meta().get("stack_trace") or ""
    frames = re.findall(r'File "(.+)", line (\d+), in (.+)', noted)
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in frames]


def coerce_plain_tangents(coerce: Callable[..., Any]) -> None:
    """Have AOTAutograd ask `coerce(grad, context, expected)` for a gradient that is not of the type that it expects.

    Another library's subclass inherits the method. If `coerce` answers None, torch raises its usual error.
    """
    changes("tangents")(lambda missing: coerce)


def answer_hasattr(cls: type) -> None:
    """Have Dynamo know the methods of `cls`, also for a tensor that is made inside the graph."""

    @replaces("hasattr")
    def has_attribute(original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if variable.python_type() is cls and any(type(a) is str and a in vars(cls) for a in (*args, *kwargs.values())):
            return torch._dynamo.variables.ConstantVariable.create(True)
        return original(variable, *args, **kwargs)


def graph_being_traced() -> object | None:
    """A token for the graph that is being recorded, or None in a run that only finds shapes."""
    mode = get_proxy_mode()
    return None if mode is None else vars(mode.tracer).setdefault("_shardwise_token", object())


assert_on_device: Callable[[torch.Tensor, str], None] = torch._assert_async
"""Fail with the message unless the tensor is true. The host does not wait for a GPU."""
