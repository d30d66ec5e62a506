"""A compilation by Dynamo that has met shardwise, from that meeting to the backend's result. Others run as ever."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from shardwise._errors import ShardError
from shardwise._torch.patches import CACHE, STAGES, install, needed_for, replaces
from shardwise._torch.tracing import dynamo_frame, frame_number

Graph = Callable[..., Any]
AroundBackend = Callable[[Callable[[], Graph], GraphModule, Sequence[Any]], Graph]

_MET = "_shardwise_met"
_AROUND: list[AroundBackend] = []
_OUR_FRAMES: dict[int | None, str] = {}
"""The names of the functions that have been traced with shardwise, by Dynamo's numbers for them."""
_TRACED: ContextVar[list[Any] | None] = ContextVar("what AOTAutograd has traced", default=None)


def meet_compiler() -> None:
    """Call this when a tracer meets a ShardTensor, a mesh or a process group of ours."""
    frame = dynamo_frame()
    if frame is not None and _MET in vars(frame.output):
        return
    with as_hard_error():
        _load_patches()
        install("compiler")
    if frame is not None:
        vars(frame.output)[_MET] = True
        _OUR_FRAMES[frame_number()] = frame.f_code.co_qualname


def has_met_shardwise() -> bool:
    """Whether the running compilation has."""
    frame = dynamo_frame()
    return frame is not None and _MET in vars(frame.output)


@cache
def _load_patches() -> None:
    """These two modules import Inductor, which is slow."""
    with needed_for(STAGES["compiler"]):
        import_module("shardwise._torch.inductor")
    with needed_for(CACHE):
        import_module("shardwise._torch.caches")


@contextmanager
def as_hard_error() -> Iterator[None]:
    """Let a ShardError through Dynamo, which would wrap it in its own error. It is no reason for a graph break."""
    try:
        yield
    except ShardError as error:
        raise hard_error(str(error)) from None


def hard_error(message: str) -> ShardError:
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
    if _MET in vars(output):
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
        meet_compiler()
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        inner = type(builder)(builder.tx, AttrSource(builder.source, attribute))
        variable = inner.wrap_tensor(getattr(value, attribute))
        variable.source = builder.source  # Python code, as after a graph break, goes on with the instance itself
        return variable


def run_on_examples(module: GraphModule, examples: Sequence[Any]) -> None:
    """Before the backend, run Dynamo's graph once more on the fake tensors that it was traced with."""
    mode: Any = next(x.fake_mode for x in examples if isinstance(x, FakeTensor))
    at_start = dynamo_frame().output.restore_global_state()
    with at_start, mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        module(*examples)


def gets_new_data(node: Node) -> bool:
    """Whether Dynamo's graph assigns to the `data` of this input. The op for that depends on torch's version."""
    names = [getattr(user.target, "__name__", None) for user in node.users if user.args and user.args[0] is node]
    return "set_" in names or "shallow_copy_data_" in names


def backend_fake_mode() -> Any:
    """An input that is made under this mode reaches the backend's trace with its symbolic sizes."""
    return torch._guards.TracingContext.get().fake_mode


def keep_whole_under_ddp() -> None:
    """Inside DDP, Dynamo cuts the graph at each bucket. It cannot run the parts of one with ordered effects."""
    output = dynamo_frame().output
    cutter = getattr(inspect.unwrap(output.compiler_fn), "__self__", None)
    output.compiler_fn = getattr(cutter, "backend_compile_fn", output.compiler_fn)


@contextmanager
def noting_writes() -> Iterator[list[list[bool]]]:
    """Gives, for each graph that AOTAutograd compiles or loads inside, whether it writes to each of its inputs."""
    found: list[list[bool]] = []
    token = _TRACED.set(found)
    try:
        yield found
    finally:
        _TRACED.reset(token)


@replaces("traced metadata")
def _note_metadata(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if has_met_shardwise():
        metadata = kwargs["runtime_metadata"]
        vars(metadata)[_MET] = True
        if (found := _TRACED.get()) is not None:
            found.append([info.mutates_data for info in metadata.input_info])
    return original(*args, **kwargs)


def is_our_compiled_node(node: Any) -> bool:
    """Whether an autograd node is the backward of a graph with shardwise."""
    return hasattr(getattr(getattr(node, "_forward_cls", None), "metadata", None), _MET)


@replaces("recompile limit")
def _keep_compiling(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ranks compile at different times, as when a piece becomes empty, so they reach the limit at different times."""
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
