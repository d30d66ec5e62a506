"""The table of all changes that shardwise makes to torch, with the reason for each and what would let us drop it.

Most patches belong to a stage, such as the first use of a mesh, and `install` makes them when that stage is first
reached. `import shardwise` replaces nothing, and only registers kernels with the dispatcher. A patch passes on the
arguments that it does not know, and changes neither the result nor the generated code of a program without shardwise.
Its code stands with the part of torch that it concerns, under `@replaces(name)` or `@changes(name)`.

A patch fails if its target is gone. Where a patch that torch no longer called would give wrong results, it also fails
if torch's source has lost that call. Only the feature that the patch serves is then refused or bypassed.

The rows without a stage are changes that a module makes by itself, for a while or to another library.
`tests/internals/test_patches.py` compares torch's attributes before and after the stages, and searches the source for
changes that have no row.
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
"""The moment at which a patch is made: the first use of a mesh, the compiler's first sight of shardwise, and so on."""

STAGES: dict[Stage, str] = {
    "mesh": "split tensors",
    "compiler": "torch.compile",
    "split model": "shardwise.split",
    "sync": "shardwise.sync",
    "FSDP2": "synced weights under FSDP2",
}
"""The feature that each stage's patches serve, as error messages name it."""


class Patch(NamedTuple):
    """One row of the table: a change that shardwise makes to torch, to Python or to another library."""

    target: str
    """The name that changes, as "module:attribute" or "module:Class.attribute"."""
    stage: Stage | None
    """The stage at which `install` makes the patch. With None, the module `made_in` makes it by itself."""
    reason: str
    drop_when: str
    """The change, usually in torch, after which shardwise would no longer need the patch."""
    feature: str = ""
    """The one feature that is refused if torch has moved the target. If it is empty, the whole stage is refused."""
    applies: bool = True
    """Whether the installed version of torch needs the patch."""
    called_in: str = ""
    """A module that must still call the target. If torch kept the name but not the call, results would be wrong."""
    is_new: bool = False
    """Whether the patch adds an attribute that torch does not have."""
    made_in: str = ""
    """The module with the patch's code, if `install` must import it first or does not make the patch."""


ASYNC_SAVE, FOREACH, CACHE = "async_save", "foreach ops in optimizers", "the cache of compiled graphs"
HIGHER_ORDER, REGIONS = "higher-order ops", "nested_compile_region"

APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
"""Whether `Function.apply` is Python code, as it is before torch 2.16."""

_AOT, _VARIABLES = "torch._functorch._aot_autograd", "torch._dynamo.variables"
_CHECKPOINT, _FSDP = "torch.distributed.checkpoint", "torch.distributed.fsdp._fully_shard"
# These two import Inductor, which is slow, so they are loaded only when the compiler meets shardwise.
_CACHES, _INDUCTOR = "shardwise._torch.caches", "shardwise._graph.inductor"


def _backport(fixed_in: str, target: str, stage: Stage, reason: str, feature: str = "", made_in: str = "") -> Patch:
    """Return the row of a patch that only the versions of torch before `fixed_in` need."""
    drop_when = f"Shardwise requires torch {fixed_in}."
    return Patch(target, stage, reason, drop_when, feature, applies=before(fixed_in), made_in=made_in)


PATCHES = {
    # At the first use of a mesh.
    "backward": Patch(
        "torch.autograd:_engine_run_backward",
        "mesh",
        reason="A plain tensor's gradient must be plain even if the caller passes a split one. Neither batched "
        "gradients nor compiled autograd can communicate. With a GPU mesh, backward must stay on the calling thread, "
        "so that all ranks issue their collectives in one order.",
        drop_when="Autograd has a hook around a backward pass that may replace its gradients and its options.",
        called_in="torch.autograd",
    ),
    "backward by its own name": Patch(
        "torch.autograd.graph:_engine_run_backward",
        "mesh",
        reason="When torch undoes its own patches of the function above, it restores both names from this one.",
        drop_when="The patch above goes.",
    ),
    "higher-order ops": Patch(
        "torch._ops:HigherOrderOperator.dispatch",
        "mesh",
        reason="These ops have no fallback kernel, and a body may call shardwise although its operands are plain.",
        drop_when="One handler can be registered for all higher-order ops, whatever their operands and however late "
        "they are defined. `py_impl` serves one op and one type of operand.",
        feature=HIGHER_ORDER,
    ),
    "apply": Patch(
        # Where `Function.apply` is Python, it calls its base's, which then also gets the calls of earlier aliases.
        f"torch.autograd.function:{'_SingleLevelFunction' if APPLY_IS_PYTHON else 'Function'}.apply",
        "mesh",
        reason="A Function's kernels need plain memory, and nothing else tells that one has been given a ShardTensor.",
        drop_when="`Function.apply` lets a tensor subclass among its arguments take the call, as torch's functions do.",
        is_new=APPLY_IS_PYTHON,
    ),
    "traced apply": Patch(
        f"{_VARIABLES}.misc:AutogradFunctionVariable.call_apply",
        "mesh",  # Dynamo may not have looked at the arguments yet
        reason="Dynamo does not call a Function's `apply`, and so would bypass the Function's rule.",
        drop_when="Torch has the hook that the patch above lacks, and Dynamo traces it.",
        feature=STAGES["compiler"],
    ),
    "traced collectives": Patch(
        f"{_VARIABLES}.functions:CollectiveFunctionRewriteVariable.call_function",
        "mesh",  # Dynamo may not have looked at the arguments yet
        reason="Dynamo turns a call such as `dist.reduce_scatter` into a functional collective and a `copy_`, which "
        "would put values that differ between the ranks into a ShardTensor.",
        drop_when="A tensor subclass among the arguments sees such a call before Dynamo rewrites it.",
        feature=STAGES["compiler"],
    ),
    "FSDP2's parameters": Patch(
        f"{_FSDP}._fsdp_init:_verify_managed_param",
        "mesh",
        reason="`fully_shard` would gather a split parameter for good, or take its piece for the whole.",
        drop_when="`fully_shard` asks a tensor subclass before it shards it. Its hooks run only in forward.",
        feature=STAGES["FSDP2"],
        called_in=f"{_FSDP}._fsdp_init",
    ),
    "imports": Patch(
        "sys:meta_path",
        "mesh",
        reason="A library's kernels get their rules when it is imported, so that shardwise need import none itself.",
        drop_when="Python has a hook that runs after an import, or the libraries register their own rules.",
    ),
    "foreach in optimizers": Patch(
        "torch.optim.optimizer:_foreach_supported_types",
        "mesh",
        reason="One parameter of a type that is not listed puts an optimizer on its slow loop. DTensor is listed so.",
        drop_when="A tensor subclass can declare that it supports foreach ops.",
        feature=FOREACH,
    ),
    "foreach in clipping": Patch(
        "torch.utils._foreach_utils:_foreach_supported_types",
        "mesh",
        reason="Gradient clipping has its own list of the types that support foreach ops.",
        drop_when="The patch above goes.",
        feature=FOREACH,
    ),
    "stager": Patch(
        f"{_CHECKPOINT}._state_dict_stager:StateDictStager._offload_tensor",
        "mesh",
        reason="This stager of `async_save` would ask the wrapper for its address instead of copying the piece.",
        drop_when="The stager has a hook with which a subclass copies itself.",
        feature=ASYNC_SAVE,
    ),
    "blocking stager": Patch(
        f"{_CHECKPOINT}.staging:BlockingAsyncStager.stage",
        "mesh",
        reason="The other stager of `async_save` cannot be told to copy the piece either.",
        drop_when="The stager has a hook with which a subclass copies itself.",
        feature=ASYNC_SAVE,
    ),
    "offload": Patch(
        "torch.autograd.graph:save_on_cpu.__enter__",
        "mesh",
        reason="Its hook would copy a ShardTensor into a buffer of the whole shape, and give backward a plain tensor.",
        drop_when="`save_on_cpu` offloads the inner tensors of a wrapper subclass.",
    ),
    # When the compiler first meets a ShardTensor, a mesh or a collective.
    "backend": Patch(
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        "compiler",
        reason="A graph with shardwise must stay whole under DDP, which cannot divide one with ordered effects. It "
        "also needs its own cache key, and a check of the inputs that it writes to.",
        drop_when="Dynamo lets a library wrap the backend of the graphs in which its subclass appears.",
        called_in="torch._dynamo.output_graph",
    ),
    "traced metadata": Patch(
        f"{_AOT}.runtime_wrappers:AOTDedupeWrapper.post_compile",
        "compiler",
        reason="Only AOTAutograd knows which inputs a graph writes to, also when the graph comes from the cache.",
        drop_when="A compiled function tells which inputs it mutates.",
    ),
    "recompile limit": Patch(
        "torch._dynamo.convert_frame:exceeds_recompile_limit",
        "compiler",
        reason="A rank that fell back to eager code alone would issue other collectives than its peers.",
        drop_when="A library can forbid the fall back to eager code for the frames in which it appears.",
    ),
    "hasattr": Patch(
        f"{_VARIABLES}:TensorVariable.call_obj_hasattr",
        "compiler",
        reason="Dynamo denies that a subclass which is made inside the graph has its own methods.",
        drop_when="Dynamo answers `hasattr` from the class of such a tensor.",
    ),
    "tangents": Patch(
        "torch:Tensor.__coerce_same_metadata_as_tangent__",
        "compiler",
        reason="A ShardTensor output may get a plain gradient, such as the zeros of an unused one. AOTAutograd asks "
        "that plain tensor to convert itself to what the backward graph expects.",
        drop_when="AOTAutograd asks the expected subclass to do the conversion.",
        is_new=True,
    ),
    "regions": Patch(
        f"{_VARIABLES}.invoke_subgraph:get_fn_code",
        "compiler",
        reason="Dynamo would reuse the trace of a nested compile region for an input with another layout, and assumes "
        "that a reused region's results are plain tensors.",
        drop_when="Dynamo compares the metadata of subclasses before it reuses a region, and rebuilds their results.",
        feature=REGIONS,
        applies=not before("2.13") or find_spec(f"{_VARIABLES}.invoke_subgraph") is not None,
    ),
    "cache key": Patch(
        f"{_AOT}.autograd_cache:autograd_cache_key",
        "compiler",
        reason="AOTAutograd's cache refuses graphs that call our functions, and its key holds no layouts or rules.",
        drop_when="A library can mark its functions as cacheable for one graph, and add to that graph's key.",
        feature=CACHE,
        called_in=f"{_AOT}.autograd_cache",
        made_in=_CACHES,
    ),
    "cache symbols": Patch(
        f"{_AOT}.autograd_cache:AOTAutogradCache._filter_backed_symints",
        "compiler",
        reason="The cache drops the guards on the sizes that only a piece has.",
        drop_when="The cache guards on the sizes of a subclass's inner tensors.",
        feature=CACHE,
        called_in=f"{_AOT}.autograd_cache",
        made_in=_CACHES,
    ),
    "cache guards": Patch(
        f"{_AOT}.autograd_cache:AOTAutogradCache.generate_guards_expression",
        "compiler",
        reason="The cache drops a guard on a symbol that has since been replaced by another expression.",
        drop_when="The cache applies the replacements of symbols before it selects the guards to keep.",
        feature=CACHE,
        called_in=f"{_AOT}.graph_compile",
        made_in=_CACHES,
    ),
    "scheduler": Patch(
        "torch._inductor.scheduler:Scheduler.process_grouped_nodes",
        "compiler",
        reason="This is Inductor's last step that reorders nodes, so here our collectives are moved to start as early "
        "and be waited for as late as possible.",
        drop_when="Inductor's own overlap pass moves the waits of custom ops within a bound on memory, on every "
        "supported version.",
        called_in="torch._inductor.scheduler",
        made_in=_INDUCTOR,
    ),
    "convolution's backward": Patch(
        "torch._inductor.lowering:lowerings",
        "compiler",
        reason="Inductor's lowering guards on the strides, so a split convolution would compile again for each length.",
        drop_when="Inductor lowers `convolution_backward` without specialising on symbolic strides.",
        made_in=_INDUCTOR,
    ),
    # When a split model first runs.
    "recomputation": Patch(
        "torch.utils.checkpoint:_CheckpointFrame.__init__",
        "split model",
        reason="The recomputation of a non-reentrant checkpoint runs in backward, outside the model. It must defer and "
        "split the same tensors as the first run.",
        drop_when="A checkpoint restores the function modes of its first run, or has a global hook for recomputation.",
    ),
    "deferred inputs": Patch(
        f"{_VARIABLES}.builder:VariableBuilder._wrap",
        "split model",
        reason="Dynamo takes a subclass only if the graph is traced with it, and a deferred tensor must enter as a "
        "plain one.",
        drop_when="A subclass can name the tensor that Dynamo should take as the input in its place.",
    ),
    # When a model is first synced.
    "backward hooks": Patch(
        "torch.utils.hooks:BackwardHook._apply_on_tensors",
        "sync",
        reason="Weight gradients must arrive before a module's backward hook reads them, and nothing else tells of "
        "such a hook.",
        drop_when="Autograd can wait for an asynchronous gradient where it is first read.",
        called_in="torch.utils.hooks",
    ),
    # When a synced weight is first used under FSDP2.
    "FSDP2's forward": Patch(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup.pre_forward",
        "FSDP2",
        reason="Weight gradients must arrive before FSDP2 reads them, and a module's own hooks do not run for its "
        "other forward methods. Only the groups that have synced weights are changed, and the class stays as it is.",
        drop_when="FSDP2 has a hook that runs before it reads a group's gradients.",
        called_in=f"{_FSDP}._fsdp_state",
    ),
    # Backports, which give older versions of torch what the newest has. Most of their code is in `backports.py`.
    "saved strides": _backport(
        "2.16",
        "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_symexpr",
        "compiler",
        "Where Inductor puts the channels last, backward takes a saved tensor's strides to be those of one call.",
    ),
    "key with effects": _backport(
        "2.16",
        "torch._inductor.codecache:FxGraphCache.prepare_key",
        "compiler",
        "Inductor caches no graph with an ordered effect. It safely can, if all of the effects are ours.",
        CACHE,
        _CACHES,
    ),
    "views of inputs": _backport(
        "2.14",
        f"{_AOT}.runtime_wrappers:gen_alias_from_base",
        "compiler",
        "An output that views an input loses the input's own offset.",
    ),
    "aliases in bodies": _backport(
        "2.14",
        "torch._higher_order_ops.utils:_collect_fake_inputs",
        "compiler",
        "Dynamo's search for aliases in the body of a higher-order op fails on a subclass.",
        HIGHER_ORDER,
    ),
    "names of groups": _backport(
        "2.14",
        "torch.distributed.distributed_c10d:_hash_ranks_to_str",
        "mesh",
        "A group that its members make alone is named by how many groups each has, and ours must not count.",
    ),
    "strides of outputs": _backport(
        "2.12",
        f"{_AOT}.schemas:SubclassCreationMeta.compute_outer_size_and_stride",
        "compiler",
        "An output's symbolic strides get the values of its symbolic sizes.",
    ),
    "donated buffers": _backport(
        "2.12",
        f"{_AOT}.graph_compile:collect_fw_donated_buffer_idxs",
        "compiler",
        "Behind an effect's token, a graph's last output is taken for a saved tensor, which fails on a size.",
    ),
    **{
        name: _backport(
            "2.12",
            f"{_VARIABLES}{target}",
            "mesh",  # Dynamo fails on such an argument before any code of ours has run
            "Dynamo cannot put a mesh or a placement into a graph, and takes our methods for DTensor's.",
            STAGES["compiler"],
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
    # Kernels that `import shardwise` registers with the dispatcher.
    "dispatch key": Patch(
        "torch._C:DispatchKey",
        None,
        reason="Shardwise must see whole ops above autocast and autograd, also inside C++ composites. So it takes the "
        "key `DeferredInit`, which torch leaves unused, with a fallthrough and a kernel for each op that it handles.",
        drop_when="Torch gives tensor subclasses a dispatch key of their own above autograd.",
        made_in="shardwise._torch.dispatcher",
    ),
    "data assignment": Patch(
        "torch:ops.aten._has_compatible_shallow_copy_type",
        None,
        reason="`a.data = b` takes the storage of `b`, which the result of an asynchronous collective does not have "
        "until it has arrived. This check is the only op on that path, so it gets a kernel.",
        drop_when="An assignment to `.data` asks the subclass of the assigned tensor.",
        made_in="shardwise._torch.dispatcher",
    ),
    # Changes to users' code and to other libraries, from the first use of a mesh on.
    "aliases of apply": Patch(
        "torch.autograd:Function.apply",
        None,
        reason="An earlier `swiglu = SwiGLU.apply` is bound to C code, and would bypass the patch of `apply`. So the "
        "globals, closures and attributes that hold such an alias get a new one.",
        drop_when="The patch of `apply` goes.",
        applies=not APPLY_IS_PYTHON,
        made_in="shardwise._torch.functions",
    ),
    "kernels with rules": Patch(
        "types:FunctionType.__code__",
        None,
        reason="A rule must also apply to the references to a kernel that were taken earlier. So a Python function or "
        "a module's `forward` with a rule gets code that calls the rule, and an op gets a kernel for our dispatch key.",
        drop_when="Kernel libraries define their kernels as custom ops, which need only the dispatch key.",
        made_in="shardwise._api.kernels.intercept",
    ),
    "Triton launch": Patch(
        "triton.runtime.jit:KernelInterface.__getitem__",
        None,
        reason="A Triton kernel takes the addresses of its arguments, and a ShardTensor has none. It is gathered.",
        drop_when="Triton lets a tensor subclass among the arguments take a launch.",
        made_in="shardwise.integrations.kernels.triton",
    ),
    "torchmetrics": Patch(
        "torchmetrics.metric:Metric._sync_dist",
        None,
        reason="All ranks of a replica hold the same state, so joining the states of all ranks would count each "
        "sample several times.",
        drop_when="Torchmetrics has a global setting for the group over which metrics are synced.",
        made_in="shardwise.integrations._metrics",
    ),
    "MONAI's metrics": Patch(
        "monai.metrics.metric:Cumulative._sync",
        None,
        reason="Like torchmetrics, MONAI would count each sample once for every rank of its replica.",
        drop_when="MONAI has a setting for the group over which metrics are synced.",
        made_in="shardwise.integrations._metrics",
    ),
    # Changes that last for a while, and are then undone.
    "Parameter.grad": Patch(
        "torch.nn:Parameter.grad",
        None,
        reason="While a backward pass has buckets, or a gradient is unsent, `.grad` may differ from what one process "
        "would have. For that long it is a property, so that shardwise sees each use.",
        drop_when="A tensor has a hook that runs when its `.grad` is read or replaced.",
        made_in="shardwise._tensor.weight_grads.grad_reads",
    ),
    "split source": Patch(
        "torch.distributed.distributed_c10d:_get_split_source",
        None,
        reason="Shardwise makes a group among its members alone. A world that is bound to a device would meanwhile "
        "split its NCCL communicator, which takes all of its ranks.",
        drop_when="`new_group` can make a group with a given name among its members alone, without a split.",
        made_in="shardwise._torch.distributed",
    ),
    "fake world": Patch(
        "torch.distributed.distributed_c10d:_world",
        None,
        reason="`plan` and the counting of costs run as one rank of a fake world, so the tables of the real groups "
        "are put aside meanwhile.",
        drop_when="Torch can have a second default process group for a while.",
        made_in="shardwise._torch.distributed",
    ),
    "notes on nodes": Patch(
        "torch.fx.traceback:format_stack",
        None,
        reason="While `trace`, `plan` or `debug` runs, each new autograd node needs a note. Without "
        "`node_creation_hook`, the only code that runs then is this function, under anomaly mode.",
        drop_when="Shardwise requires torch 2.14.",
        applies=before("2.14"),
        made_in="shardwise._torch.autograd",
    ),
    "one_hot": Patch(
        "torch.nn.functional:one_hot",
        None,
        reason="It reads the range of the classes in C++, where `plan`'s dry run cannot tell a check from a size.",
        drop_when="`one_hot` reads no values on the host when it is told the number of classes.",
        made_in="shardwise._tools.assumptions",
    ),
    "TRL's gathers": Patch(
        "trl.trainer.callbacks:gather_object",
        None,
        reason="TRL's trainers and callbacks import `gather` and `gather_object` from accelerate, which join all "
        "ranks. While a split trainer runs they must join its replicas.",
        drop_when="TRL gathers only through its trainer's accelerator.",
        made_in="shardwise.integrations.trl",
    ),
}

_CHANGES: dict[str, Callable[[Any], Any]] = {}
"""For each patch, the function that turns its target's value into the new one."""
_FAILURES: dict[str, str] = {}
"""For each feature that this torch cannot support, the error message."""


def changes(*names: str) -> Callable[[F], F]:
    """Have the decorated function make these patches. It gets a target's value, and returns the new one."""

    def register(change: F) -> F:
        _CHANGES.update(dict.fromkeys(names, change))
        return change

    return register


def replaces(*names: str) -> Callable[[F], F]:
    """Send calls of these patches' targets to the decorated function, as `function(original, *args, **kwargs)`."""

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
    """Have Dynamo skip this function's own frame, and treat what it calls as it would without the patch."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function


def install(stage: Stage) -> None:
    """Make the patches of a stage, once. Raise ShardError, every time, if one that the whole stage needs has failed."""
    _install(stage)
    require(STAGES[stage])


def require(feature: str) -> None:
    """Raise ShardError if a patch or a private name that `feature` needs is missing from this torch."""
    if feature in _FAILURES:
        raise ShardError(_FAILURES[feature])


def is_supported(feature: str) -> bool:
    return feature not in _FAILURES


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Mark `feature` as unsupported if the code inside finds that a name of torch's is missing."""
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
                if patch.made_in:
                    import_module(patch.made_in)
                _apply(patch, _CHANGES[name])


def place_of(patch: Patch) -> tuple[Any, str]:
    """Return the module or class that holds a patch's target, and the target's name there."""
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
