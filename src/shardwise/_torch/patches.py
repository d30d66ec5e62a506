"""The table of all that shardwise replaces in torch for good, and the one way in which that is done.

`import shardwise` replaces nothing. Each patch waits for the first use of what needs it, passes on the arguments that
it does not know, and leaves programs without shardwise as they are.
"""

import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

from shardwise._errors import ShardError
from shardwise._torch.versions import SUPPORTED, before

F = TypeVar("F", bound=Callable[..., Any])
Stage = Literal["mesh", "compiler", "split model", "sync", "FSDP2"]
"""When a patch is made: at the first use of a mesh, when the compiler first meets shardwise, and so on."""

STAGES: dict[Stage, str] = {
    "mesh": "split tensors",
    "compiler": "torch.compile",
    "split model": "shardwise.split",
    "sync": "shardwise.sync",
    "FSDP2": "synced weights under FSDP2",
}
"""What each stage's patches are for."""


class Patch(NamedTuple):
    target: str
    """As "module:attribute" or "module:Class.attribute"."""
    stage: Stage
    reason: str
    feature: str = ""
    """What alone needs the patch. If it is empty, the whole stage does."""
    applies: bool = True
    """To this version of torch."""
    called_in: str = ""
    """A module that calls the target. If torch kept the name but no longer called it, results would be wrong."""
    is_new: bool = False
    """Whether torch has no attribute of this name."""


ASYNC_SAVE, FOREACH, CACHE = "async_save", "foreach ops in optimizers", "the cache of compiled graphs"
HIGHER_ORDER, REGIONS = "higher-order ops", "nested_compile_region"

APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)

_AOT, _VARIABLES = "torch._functorch._aot_autograd", "torch._dynamo.variables"
_CHECKPOINT, _FSDP = "torch.distributed.checkpoint", "torch.distributed.fsdp._fully_shard"

PATCHES = {
    "backward": Patch(
        "torch.autograd:_engine_run_backward",
        "mesh",
        "A plain tensor's gradient must be plain, and neither batched gradients nor compiled autograd can communicate.",
        called_in="torch.autograd",
    ),
    "backward by its own name": Patch(
        "torch.autograd.graph:_engine_run_backward", "mesh", "Torch's own patches of it restore both names from this."
    ),
    "higher-order ops": Patch(
        "torch._ops:HigherOrderOperator.dispatch",
        "mesh",
        "They have no fallback, and a body may call shardwise although its operands are plain.",
        HIGHER_ORDER,
    ),
    "apply": Patch(
        # Where `Function.apply` is Python, it calls its base's, which then also gets the calls of earlier aliases.
        f"torch.autograd.function:{'_SingleLevelFunction' if APPLY_IS_PYTHON else 'Function'}.apply",
        "mesh",
        "A Function's kernels need plain memory, and nothing else tells that one has been given a ShardTensor.",
        is_new=APPLY_IS_PYTHON,
    ),
    "imports": Patch("sys:meta_path", "mesh", "A library's kernels get their rules when that library is imported."),
    "foreach in optimizers": Patch(
        "torch.optim.optimizer:_foreach_supported_types",
        "mesh",
        "One parameter of a type that is not listed puts an optimizer on its slow loop.",
        FOREACH,
    ),
    "foreach in clipping": Patch(
        "torch.utils._foreach_utils:_foreach_supported_types", "mesh", "Clipping has a list of its own.", FOREACH
    ),
    "stager": Patch(
        f"{_CHECKPOINT}._state_dict_stager:StateDictStager._offload_tensor",
        "mesh",
        "It has no hook for a subclass, and would ask the wrapper for its address.",
        ASYNC_SAVE,
    ),
    "blocking stager": Patch(
        f"{_CHECKPOINT}.staging:BlockingAsyncStager.stage", "mesh", "It has no hook for a subclass either.", ASYNC_SAVE
    ),
    "offload": Patch(
        "torch.autograd.graph:save_on_cpu.__enter__",
        "mesh",
        "Its hook would copy a ShardTensor into a buffer of the whole shape, and give backward a plain tensor.",
    ),
    "backend": Patch(
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        "compiler",
        "A graph with shardwise is kept whole under DDP, has its own cache key, and checks the inputs that it writes.",
        called_in="torch._dynamo.output_graph",
    ),
    "traced metadata": Patch(
        f"{_AOT}.runtime_wrappers:AOTDedupeWrapper.post_compile",
        "compiler",
        "Only AOTAutograd knows which inputs a graph writes to, also when the graph comes from the cache.",
    ),
    "recompile limit": Patch(
        "torch._dynamo.convert_frame:exceeds_recompile_limit",
        "compiler",
        "A rank that fell back to eager code alone would make other collectives than its peers.",
    ),
    "hasattr": Patch(
        f"{_VARIABLES}:TensorVariable.call_obj_hasattr",
        "compiler",
        "Dynamo denies that a subclass which is made inside the graph has its own methods.",
    ),
    "traced apply": Patch(
        f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply",
        "mesh",  # Dynamo may not have looked at the arguments yet
        "Dynamo does not call a Function's `apply`, and so would pass its rule by.",
        STAGES["compiler"],
    ),
    "tangents": Patch(
        "torch:Tensor.__coerce_same_metadata_as_tangent__",
        "compiler",
        "A ShardTensor output may get a plain gradient, and AOTAutograd asks that tensor to convert itself.",
        is_new=True,
    ),
    "regions": Patch(
        f"{_VARIABLES}.invoke_subgraph:get_fn_code",
        "compiler",
        "Dynamo would reuse the trace of a nested compile region for an input with another layout.",
        REGIONS,
        applies=not before("2.13") or find_spec(f"{_VARIABLES}.invoke_subgraph") is not None,
    ),
    "cache key": Patch(
        f"{_AOT}.autograd_cache:autograd_cache_key",
        "compiler",
        "Torch's key refuses our functions, and holds neither layouts nor rules.",
        CACHE,
        called_in=f"{_AOT}.autograd_cache",
    ),
    "cache symbols": Patch(
        f"{_AOT}.autograd_cache:AOTAutogradCache._filter_backed_symints",
        "compiler",
        "The cache ignores the sizes that only a piece has.",
        CACHE,
        called_in=f"{_AOT}.autograd_cache",
    ),
    "cache guards": Patch(
        f"{_AOT}.autograd_cache:AOTAutogradCache.generate_guards_expression",
        "compiler",
        "The cache drops a guard on a symbol that has since been replaced.",
        CACHE,
        called_in=f"{_AOT}.graph_compile",
    ),
    "scheduler": Patch(
        "torch._inductor.scheduler:Scheduler.process_grouped_nodes",
        "compiler",
        "This last step that reorders nodes is where our collectives are started first and awaited last.",
        called_in="torch._inductor.scheduler",
    ),
    "convolution's backward": Patch(
        "torch._inductor.lowering:lowerings",
        "compiler",
        "Inductor's lowering guards on the strides, so a split convolution would compile again for each length.",
    ),
    "recomputation": Patch(
        "torch.utils.checkpoint:_CheckpointFrame.__init__",
        "split model",
        "A checkpoint's second run is outside the model, and must split the tensors that its first run did.",
    ),
    "deferred inputs": Patch(
        f"{_VARIABLES}.builder:VariableBuilder._wrap",
        "split model",
        "Dynamo takes a subclass only if the graph is traced with it, and a deferred tensor must enter as a plain one.",
    ),
    "backward hooks": Patch(
        "torch.utils.hooks:BackwardHook._apply_on_tensors",
        "sync",
        "Gradients must arrive before a module's backward hook reads them, and nothing tells of such a hook.",
        called_in="torch.utils.hooks",
    ),
    "FSDP2's forward": Patch(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup.pre_forward",
        "FSDP2",
        "Gradients must arrive before FSDP2 reads them. Only the groups that have synced weights are changed.",
        called_in=f"{_FSDP}._fsdp_state",
    ),
    # Backports, which give older versions what the newest has.
    "saved strides": Patch(
        "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_symexpr",
        "compiler",
        "Where Inductor puts the channels last, backward takes a saved tensor's strides to be those of one call.",
        applies=before("2.16"),
    ),
    "key with effects": Patch(
        "torch._inductor.codecache:FxGraphCache.prepare_key",
        "compiler",
        "Inductor caches no graph with an ordered effect. It may, if all of those are ours.",
        CACHE,
        applies=before("2.16"),
    ),
    "views of inputs": Patch(
        f"{_AOT}.runtime_wrappers:gen_alias_from_base",
        "compiler",
        "An output that views an input loses the input's own offset.",
        applies=before("2.14"),
    ),
    "aliases in bodies": Patch(
        "torch._higher_order_ops.utils:_collect_fake_inputs",
        "compiler",
        "Dynamo's search for aliases in the body of a higher-order op fails on a subclass.",
        HIGHER_ORDER,
        applies=before("2.14"),
    ),
    "names of groups": Patch(
        "torch.distributed.distributed_c10d:_hash_ranks_to_str",
        "mesh",
        "A group that its members make alone is named by how many groups each has, and ours must not count.",
        applies=before("2.14"),
    ),
    "strides of outputs": Patch(
        f"{_AOT}.schemas:SubclassCreationMeta.compute_outer_size_and_stride",
        "compiler",
        "An output's symbolic strides get the values of its symbolic sizes.",
        applies=before("2.12"),
    ),
    "donated buffers": Patch(
        f"{_AOT}.graph_compile:collect_fw_donated_buffer_idxs",
        "compiler",
        "Behind an effect's token, a graph's last output is taken for a saved tensor, which fails on a size.",
        applies=before("2.12"),
    ),
    **{
        name: Patch(
            f"{_VARIABLES}{target}",
            "mesh",  # Dynamo fails on such an argument before any code of ours has run
            "Dynamo cannot put a mesh or a placement into a graph, and takes our methods for DTensor's.",
            STAGES["compiler"],
            applies=before("2.12"),
        )
        for name, target in {
            "placement as node": ".distributed:PlacementVariable.as_proxy",
            "mesh as node": ".distributed:DeviceMeshVariable.as_proxy",
            "method call": ":TensorVariable.call_method",
            "function call": ":TorchInGraphFunctionVariable.call_function",
            "redistribute": ":TensorVariable.method_redistribute",
            "to_local": ":TensorVariable.method_to_local",
        }.items()
    },
}

_CHANGES: dict[str, Callable[[Any], Any]] = {}
_FAILURES: dict[str, str] = {}
"""For each feature that this torch cannot have, the message."""


def changes(*names: str) -> Callable[[F], F]:
    """Have the decorated function make these patches. It gets each target's value, and returns the new one."""

    def register(change: F) -> F:
        _CHANGES.update(dict.fromkeys(names, change))
        return change

    return register


def replaces(*names: str) -> Callable[[F], F]:
    """Have calls of these targets go to the decorated function, as `function(original, *args, **kwargs)`."""

    def register(function: F) -> F:
        @changes(*names)
        def change(original: Any) -> Any:
            @wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs)

            return unseen_by_dynamo(patched)

        return unseen_by_dynamo(function)

    return register


def unseen_by_dynamo(function: F) -> F:
    """Dynamo skips this frame only, and treats what it calls as it would without the patch."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function


def install(stage: Stage) -> None:
    """Make the stage's patches, once. This raises ShardError, each time, if torch lacks one that all of it needs."""
    _install(stage)
    require(STAGES[stage])


def require(feature: str) -> None:
    if feature in _FAILURES:
        raise ShardError(_FAILURES[feature])


def is_supported(feature: str) -> bool:
    return feature not in _FAILURES


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """If the code inside finds a name of torch's missing, `feature` is not supported."""
    try:
        yield
    except (AttributeError, ImportError, OSError) as error:
        message = (
            f"shardwise cannot support {feature} on torch {torch.__version__}: {error}. "
            f'For that, install a supported version: pip install "{SUPPORTED}"'
        )
        if feature not in _FAILURES and feature not in STAGES.values():
            warnings.warn(message, stacklevel=1)
        _FAILURES.setdefault(feature, message)


def check_use(module: str, use: str) -> None:
    """Raise AttributeError unless the source of torch's `module` has `use`, other than in a definition."""
    if not re.search(rf"(?<!def )\b{re.escape(use)}", inspect.getsource(import_module(module))):
        raise AttributeError(f"{module} no longer uses {use.rstrip('(')}")


@cache
def _install(stage: Stage) -> None:
    for name, patch in PATCHES.items():
        feature = patch.feature or STAGES[stage]
        if patch.stage == stage and patch.applies and is_supported(feature) and is_supported(STAGES[stage]):
            with needed_for(feature):
                _apply(patch, _CHANGES[name])


def place_of(patch: Patch) -> tuple[Any, str]:
    """The module or class that has the target, and the target's name there."""
    module, _, path = patch.target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _apply(patch: Patch, change: Callable[[Any], Any]) -> None:
    owner, name = place_of(patch)
    changed = change(None if patch.is_new else getattr(owner, name))
    if patch.called_in:
        check_use(patch.called_in, f"{name}(")
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    is_static = is_static and not isinstance(changed, classmethod)
    setattr(owner, name, staticmethod(changed) if is_static else changed)
