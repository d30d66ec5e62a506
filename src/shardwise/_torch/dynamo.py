"""Dynamo: the frame that it is tracing, guards on values that it cannot see, and the call of its backend.

A compilation is *marked* once it has met a ShardTensor, a mesh or a process group of ours. Only then are the compiler's
patches installed, and only a marked compilation runs the steps given to `around_backends`.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from traceback import FrameSummary
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import TorchDynamoException, Unsupported
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import tls as dynamo_state
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from shardwise._errors import ShardError
from shardwise._torch.patches import install, replaces
from shardwise._torch.versions import before

__all__ = ["TorchDynamoException", "Unsupported"]


def never_compile(function: Any) -> Any:
    """Keep Dynamo from compiling this function and its callees when eager code calls it after a graph break.

    Unlike `torch.compiler.disable`, this adds no wrapper, and a traced caller can still record the call.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def is_never_compiled(function: Any) -> bool:
    """Return whether `function` is a wrapper that `torch.compiler.disable` has made."""
    return bool(vars(function).get("_torchdynamo_disable"))


DYNAMIC_DIMS = "_dynamo_weak_dynamic_indices" if before("2.13") else "_dynamo_propagated_dynamic_indices"
"""The name of a tensor's attribute with the dims that Dynamo treats as dynamic from the first compilation on."""


def dynamo_frame() -> Any:
    """Return Dynamo's translator for the frame that it is tracing, or None."""
    return getattr(dynamo_state, "current_tx", None)


def forbids_graph_breaks(frame: Any) -> bool:
    return bool(frame.one_graph or frame.error_on_graph_break)


def is_past_dynamo() -> bool:
    """Return whether Dynamo has handed its graph to the backend, or is not running at all."""
    frame = dynamo_frame()
    return frame is None or bool(frame.output.should_exit)


def is_tracing_whole_graph() -> bool:
    """Return whether the backend is tracing a graph of `fullgraph=True`."""
    frame = dynamo_frame()
    return frame is not None and bool(frame.one_graph and frame.output.should_exit)


def dynamic_option() -> bool | None:
    """Return the option `dynamic` of the running `torch.compile`."""
    config = torch._dynamo.config
    return True if not config.assume_static_by_default else None if config.automatic_dynamic_shapes else False


def marked_dims(x: torch.Tensor) -> set[int]:
    """Return the dims of `x` that `mark_dynamic`, `maybe_mark_dynamic` or an earlier graph has marked as dynamic."""
    names = "_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", DYNAMIC_DIMS
    return {dim for name in names for dim in vars(x).get(name, ())}


def frame_state() -> dict[str, Any] | None:
    """Return the dict that Dynamo keeps for the function that it is compiling, until `torch.compiler.reset()`.

    Other tracers, and `torch.export`, keep nothing from graph to graph, and then the result is None.
    """
    frame = dynamo_frame()
    return None if frame is None else frame.output.frame_state


def frame_compile_id() -> int | None:
    """Return how many graphs Dynamo has compiled so far of the function that it is compiling."""
    compilation = torch._guards.CompileContext.current_compile_id()
    return None if compilation is None else compilation.frame_compile_id


def frame_id() -> int | None:
    """Return Dynamo's number for the function that it is compiling."""
    compilation = torch._guards.CompileContext.current_compile_id()
    return None if compilation is None else compilation.frame_id


def traced_stack() -> list[FrameSummary]:
    """Return the user's frames that Dynamo is tracing, outermost first. Outside Dynamo there are none."""
    return list(torch._guards.TracingContext.extract_stack()) if dynamo_frame() else []


def stack_of_graph_node() -> list[FrameSummary]:
    """Return the frames that Dynamo noted for the node that the backend is tracing, outermost first."""
    noted = torch.fx.traceback.get_current_meta().get("stack_trace") or ""
    frames = re.findall(r'File "(.+)", line (\d+), in (.+)', noted)
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in frames]


def answer_hasattr(cls: type) -> None:
    """Have Dynamo know the methods of `cls`, also for a tensor that is made inside the graph."""

    @replaces("hasattr")
    def has_attribute(original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if variable.python_type() is cls and any(type(a) is str and a in vars(cls) for a in (*args, *kwargs.values())):
            return torch._dynamo.variables.ConstantVariable.create(True)
        return original(variable, *args, **kwargs)


def before_traced_collectives(check: Callable[[str, Any], None]) -> None:
    """Have `check(name, output)` see each call of `torch.distributed` with an `output` that Dynamo is to rewrite."""

    @replaces("traced collectives")
    def rewrite(original: Any, variable: Any, frame: Any, args: Any, kwargs: Any, /) -> Any:
        output = inspect.signature(variable.fn).bind(*args, **kwargs).arguments.get("output")
        if isinstance(output, torch._dynamo.variables.TensorVariable):
            with as_hard_error():
                check(variable.fn.__name__, output.as_proxy().node.meta["example_value"])
        return original(variable, frame, args, kwargs)


T = TypeVar("T")

CURRENT = SimpleNamespace()
"""The `repr` of each `Guarded` value, which is what Dynamo's guards compare."""
_IN_CACHE_KEY: dict[str, "Guarded[Any]"] = {}


class Guarded(Generic[T]):
    """A global value that a graph depends on, although Dynamo never sees it being read.

    A graph that was traced with `get()` runs only while the value is the same. With `in_cache_key`, the value is also
    part of the key under which graphs are cached on disk.
    """

    def __init__(self, name: str, value: T, in_cache_key: bool = False) -> None:
        self._name = name
        if in_cache_key:
            _IN_CACHE_KEY[name] = self
        self.set(value)

    def set(self, value: T) -> None:
        self.value = value
        setattr(CURRENT, self._name, repr(value))

    def get(self) -> T:
        if frame := getattr(dynamo_state, "current_tx", None):  # a call of `dynamo_frame` would slow eager attention
            guard_on(frame, __name__, f"CURRENT.{self._name}", "EQUALS_MATCH")
        return self.value


def values_in_cache_key() -> list[tuple[str, object]]:
    """Return the `Guarded` values that a graph in the cache on disk depends on, where no guard can check them."""
    return [(name, _IN_CACHE_KEY[name].value) for name in sorted(_IN_CACHE_KEY)]


def guard_on(frame: Any, module: str, path: str, kind: str) -> None:
    """Have the graph that Dynamo is tracing depend on an attribute of a module. `kind` names one of Dynamo's guards."""
    made = vars(frame.output).setdefault("_shardwise_guards", set())
    if (module, path) in made:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    made.add((module, path))
    source = frame.import_source(module)
    for name in path.split("."):
        source = AttrSource(source, name)
    install_guard(source.make_guard(getattr(GuardBuilder, kind)))


CompiledFn = Callable[..., Any]
AroundBackend = Callable[[Callable[[], CompiledFn], GraphModule, Sequence[Any]], CompiledFn]

_MARK = "_shardwise_mark"
"""The attribute that marks a compilation, on Dynamo's output graph and on AOTAutograd's metadata."""
_AROUND: list[AroundBackend] = []
_OUR_FRAMES: dict[int | None, str] = {}
"""The names of the functions that have been traced with shardwise, by Dynamo's numbers for them."""
_MUTATIONS: ContextVar[list[Any] | None] = ContextVar("mutated inputs", default=None)


def mark_compilation() -> None:
    """Mark the running compilation and install the compiler's patches. Call this when a tracer meets shardwise."""
    frame = dynamo_frame()
    if frame is not None and _MARK in vars(frame.output):
        return
    with as_hard_error():
        install("compiler")
    if frame is not None:
        vars(frame.output)[_MARK] = True
        _OUR_FRAMES[frame_id()] = frame.f_code.co_qualname


def is_marked_compilation() -> bool:
    """Return whether the running compilation has met shardwise."""
    frame = dynamo_frame()
    return frame is not None and _MARK in vars(frame.output)


@contextmanager
def as_hard_error() -> Iterator[None]:
    """Let a ShardError through Dynamo, which would wrap it in its own error. It is no reason for a graph break."""
    try:
        yield
    except ShardError as error:
        raise hard_error(str(error)) from None


def hard_error(message: str) -> ShardError:
    """Return a ShardError that Dynamo neither wraps in an error of its own nor turns into a graph break."""
    with suppress(ImportError):
        return _hard_error_type()(message, first_useful_frame=None)
    return ShardError(message)


@cache
def _hard_error_type() -> Any:
    from torch._dynamo.exc import ShortenTraceback

    return type("ShardError", (ShardError, ShortenTraceback), {"__module__": "shardwise"})


def around_backends(step: AroundBackend) -> None:
    """Have `step(compile, module, real_inputs)` give the compiled graph, for which it calls `compile()`.

    A step that is added later runs around the earlier ones.
    """
    _AROUND.append(step)


@replaces("backend")
def _call_backend(original: Any, output: Any, /, *args: Any, **kwargs: Any) -> Any:
    compile_graph = partial(original, output, *args, **kwargs)
    if _MARK in vars(output):
        _, module, inputs, *_ = inspect.signature(original).bind(output, *args, **kwargs).arguments.values()
        for step in _AROUND:
            compile_graph = partial(step, compile_graph, module, inputs)
    return compile_graph()


def read_inputs_through(cls: type, attribute: str) -> None:
    """Have Dynamo take an instance of `cls` for the tensor in its `attribute`, which guards and graphs then get."""

    @replaces("deferred inputs")
    def wrap(original: Any, builder: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(value) is not cls:
            return original(builder, value, *args, **kwargs)
        mark_compilation()
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        inner = type(builder)(builder.tx, AttrSource(builder.source, attribute))
        variable = inner.wrap_tensor(getattr(value, attribute))
        variable.source = builder.source  # Python code, as after a graph break, goes on with the instance itself
        return variable


def run_on_examples(module: GraphModule, examples: Sequence[Any]) -> None:
    """Run Dynamo's graph once more, before the backend does, on the fake tensors that it was traced with."""
    mode: Any = next(x.fake_mode for x in examples if isinstance(x, FakeTensor))
    at_start = dynamo_frame().output.restore_global_state()
    with at_start, mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        module(*examples)


def is_data_assigned(node: Node) -> bool:
    """Return whether Dynamo's graph assigns to the `data` of this input. The op for that depends on torch's version."""
    names = [getattr(user.target, "__name__", None) for user in node.users if user.args and user.args[0] is node]
    return "set_" in names or "shallow_copy_data_" in names


def backend_fake_mode() -> Any:
    """Return the fake mode under which an input must be made to reach the backend's trace with its symbolic sizes."""
    return torch._guards.TracingContext.get().fake_mode


def keep_whole_under_ddp() -> None:
    """Keep DDP from dividing the running compilation's graph at each bucket.

    Dynamo cannot run the parts of a graph that has ordered effects.
    """
    output = dynamo_frame().output
    cutter = getattr(inspect.unwrap(output.compiler_fn), "__self__", None)
    output.compiler_fn = getattr(cutter, "backend_compile_fn", output.compiler_fn)


@contextmanager
def recording_input_mutations() -> Iterator[list[list[bool]]]:
    """Yield a list that says, for each graph that AOTAutograd compiles or loads inside, which inputs it writes to."""
    found: list[list[bool]] = []
    token = _MUTATIONS.set(found)
    try:
        yield found
    finally:
        _MUTATIONS.reset(token)


@replaces("traced metadata")
def _note_metadata(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_marked_compilation():
        metadata = kwargs["runtime_metadata"]
        vars(metadata)[_MARK] = True
        if (found := _MUTATIONS.get()) is not None:
            found.append([info.mutates_data for info in metadata.input_info])
    return original(*args, **kwargs)


def is_our_compiled_node(node: Any) -> bool:
    """Return whether an autograd node is the backward of a graph with shardwise."""
    return hasattr(getattr(getattr(node, "_forward_cls", None), "metadata", None), _MARK)


@replaces("recompile limit")
def _keep_compiling(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Go on compiling a function with shardwise past the recompile limit, and raise at the accumulated limit.

    Ranks compile at different times, as when a piece becomes empty, so they reach the limit at different times.
    """
    from torch._guards import CompileContext

    answer, compilation, config = original(*args, **kwargs), CompileContext.current_compile_id(), torch._dynamo.config
    if compilation is None:
        return answer
    if not compilation.frame_compile_id:  # after `torch.compiler.reset`, the numbers go to other functions
        _OUR_FRAMES.pop(compilation.frame_id, None)
    name = _OUR_FRAMES.get(compilation.frame_id)
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    if name is None or not has_peers or not answer[0] or config.fail_on_recompile_limit_hit:
        return answer
    causes = "Run with TORCH_LOGS=recompiles to see what changes between calls, and make that a tensor or a constant"
    if answer[1] != "recompile_limit" or (compilation.frame_compile_id or 0) >= config.accumulated_recompile_limit:
        raise ShardError(
            f"Rank {dist.get_rank()} has reached torch._dynamo.config.accumulated_recompile_limit "
            f"({config.accumulated_recompile_limit}) in {name}. It cannot fall back to eager code, whose collectives "
            f"differ from those of its peers' graphs. {causes}, or raise that limit."
        )
    warnings.warn(
        f"{name} has reached torch._dynamo.config.recompile_limit ({config.recompile_limit}), and is compiled again "
        f"all the same, so that all ranks make the same collectives. {causes}.",
        stacklevel=1,
    )
    return False, ""
