"""`split` itself: the model's methods, and how their arguments enter."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.dims import Dim, placements_for
from shardwise._api.nests import leaves_of, mapped
from shardwise._api.split import eager, graphs, pipelines  # noqa: F401  # the second adds a hook
from shardwise._api.split.arguments import Container, carry_containers, carry_tensors, containers_in, watch_tensors
from shardwise._api.split.copies import SETTINGS, follow_copies, stop_following_copies
from shardwise._api.split.entering import following, key_of, leading, require_same
from shardwise._api.split.parts import backbones_of, stop_watching, unwatched, watch_direct_calls
from shardwise._api.start import default_mesh, init, mesh_for
from shardwise._api.sync import sync
from shardwise._comm.observers import is_pretended
from shardwise._compat.dispatcher import never_compile
from shardwise._compat.modules import uncompiled
from shardwise._compat.tracing import traced_stack
from shardwise._errors import ShardError
from shardwise._ops.random.keys import exact_random
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import whole
from shardwise._tensor.scope import SCOPE

Model = TypeVar("Model", bound=Callable[..., Any])

METHODS = (
    *("forward", "generate", "encode", "decode"),
    *("forward_features", "forward_intermediates", "get_intermediate_layers"),
    *("get_image_features", "get_text_features", "encode_image", "encode_text"),
)
"""The usual entry points: those of torch and diffusers, of timm and DINO, and of the CLIP models."""
_FORWARD = "_shardwise_forward"
"""The attribute of a module that keeps the entry of its class's `forward`, whatever comes to replace that."""


def split(
    model: Model, dim: Dim, device_mesh: DeviceMesh | None = None, *, methods: Sequence[str] | None = None
) -> Model:
    """Sync a model, split its inputs as they enter, and keep the large tensors inside it split. Returns `model`.

    Args:
        model: A module or a diffusers pipeline, which is changed in place, or a function.
        dim: The dim to split in the first tensor argument, or a tuple with one for each mesh dim. Other arguments
            follow if they are as long there, or if they are large. A dict or a list gives each argument's own.
        device_mesh: By default that of `init`, which is called if it has not been.
        methods: The names of the module's entry points. By default `forward`, `generate`, `encode`, `decode` and the
            like, of the module and of its backbone, such as `model.base_model`.
    """
    if not callable(model):
        raise ShardError(f"split takes a module or a function, but got a {type(model).__name__}. For data, use shard.")
    if device_mesh is None and default_mesh() is None:
        init()
    if pipelines.is_pipeline(model):
        return _split_pipeline(model, dim, device_mesh)
    if not isinstance(model, nn.Module):
        return _checked([_Entry(model, dim, device_mesh)])[0]  # type: ignore[return-value]
    names = [methods] if isinstance(methods, str) else methods or [name for name in METHODS if _has(model, name)]
    if missing := [name for name in names if not _has(model, name)]:
        raise ShardError(f"split is to wrap {missing}, but {type(model).__name__} has no such method.")
    _checked([_Entry(getattr(model, name), dim, device_mesh) for name in names])
    sync(model, device_mesh)
    backbones = [] if methods else backbones_of(uncompiled(model))
    parts = {part: found for part in backbones if (found := _methods_of_part(part, dim))}
    for module, wrapped in {**parts, model: names}.items():
        _wrap_methods(module, dict.fromkeys(wrapped, _Settings(dim, device_mesh, module is not model)))
        watch_direct_calls(module, parts)
    return model  # type: ignore[return-value]


class _Settings(NamedTuple):
    """How one method is split."""

    dim: Dim
    device_mesh: DeviceMesh | None
    is_part: bool
    """Whether its module was split as the backbone of another."""


def _methods_of_part(part: nn.Module, dim: Dim) -> list[str]:
    """Not those that the user has split apart, nor those that take none of the arguments which a dict of dims names."""
    earlier = vars(part).get(SETTINGS, {})
    names = [name for name in METHODS if hasattr(type(part), name) and _has(part, name)]
    names = [name for name in names if name not in earlier or earlier[name].is_part]
    if isinstance(dim, Mapping):
        return [name for name in names if set(dim) & set(inspect.signature(getattr(part, name)).parameters)]
    return names


def _wrap_methods(module: nn.Module, settings: dict[str, _Settings]) -> None:
    for name, found in settings.items():
        entry = vars(module)[name] = _Entry(getattr(module, name), *found, module)
        if _is_of_the_class(entry.method, module, "forward"):
            vars(module)[_FORWARD] = entry
        if name == "forward" and "_old_forward" in vars(module):  # accelerate puts this back when it removes its hook
            vars(module)["_old_forward"] = entry.around(vars(module)["_old_forward"])
    vars(module)[SETTINGS] = vars(module).get(SETTINGS, {}) | settings  # a shallow copy may share the old dict
    follow_copies(module, _rebind)


def _rebind(copy: nn.Module, source: nn.Module) -> None:
    """Pickling drops a library's wrapper around a method, and the entry with it, so that is put back too."""
    for name, found in list(vars(copy).items()):
        if _is_entry(found) and found.owner is source and source is not copy:
            is_bound = inspect.ismethod(found.method) and found.method.__self__ is source
            method = MethodType(found.method.__func__, copy) if is_bound else found.method
            vars(copy)[name] = _Entry(method, found.dim, found.device_mesh, found.is_part, copy)
    _wrap_methods(copy, {name: found for name, found in vars(copy)[SETTINGS].items() if _lacks_entry(copy, name)})


def _lacks_entry(module: nn.Module, name: str) -> bool:
    """A bound method that is not the class's wraps the entry's `__func__`."""
    found = getattr(module, name)
    is_wrapper = name in vars(module) and inspect.ismethod(found) and not _is_of_the_class(found, module, name)
    return not (is_wrapper or _leads_to_entry(found))


def unwrap_methods(module: nn.Module) -> None:
    """An entry that is out of reach, inside somebody's wrapper, sees that its module is no longer split."""
    stop_following_copies(module)
    stop_watching(module)
    vars(module).pop(_FORWARD, None)
    for name, found in list(vars(module).items()):
        if _is_entry(found) and _is_of_the_class(found.method, module, name):
            del vars(module)[name]
        elif _is_entry(found):
            vars(module)[name] = found.method
        elif callable(found) and _is_entry(entry := getattr(found, "__wrapped__", None)):
            wrapper = vars(getattr(found, "__func__", found))
            for copied in wrapper.keys() & vars(entry).keys():  # by `functools.wraps`
                del wrapper[copied]
            wrapper["__wrapped__"] = entry.method  # type: ignore[union-attr]


def _is_of_the_class(method: Any, module: nn.Module, name: str) -> bool:
    return (
        inspect.ismethod(method) and method.__self__ is module and method.__func__ is getattr(type(module), name, None)
    )


def unwrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(function, _Entry) and _leads_to_entry(function):
        raise ShardError(
            "unsplit got a wrapper around a split function, as from torch.compile. Pass what shardwise.split returned."
        )
    return function.method if isinstance(function, _Entry) else function


def _split_pipeline(pipeline: Model, dim: Dim, device_mesh: DeviceMesh | None) -> Model:
    modules = pipelines.modules_of(pipeline)
    dims = dim if isinstance(dim, Mapping) else {name: dim for name in modules if name.startswith(pipelines.DENOISERS)}
    if not dims or set(dims) - set(modules):
        raise ShardError(f"split needs a dim for some of the pipeline's modules {list(modules)}, as a dict by name.")
    for name, module in modules.items():
        if name in dims:
            split(module, dims[name], device_mesh)
        else:
            sync(module, device_mesh)
    pipelines.let_read_results(pipeline)
    return pipeline


def is_split(model: nn.Module) -> bool:
    return any(_leads_to_entry(found) for found in vars(model).values() if callable(found))


def _leads_to_entry(method: Any) -> bool:
    return _is_entry(inspect.unwrap(method, stop=_is_entry))


def _is_entry(method: Any) -> bool:
    return isinstance(method, _Entry)


def _has(model: nn.Module, name: str) -> bool:
    found = getattr(model, name, None)
    return callable(found) and not isinstance(found, nn.Module)


def _checked(entries: list["_Entry"]) -> list["_Entry"]:
    dim, mesh = entries[0].dim, mesh_for("split", entries[0].device_mesh)
    if isinstance(dim, Mapping):
        known = {name: None for found in entries for name in found.names}
        takes_any = any(found.takes_any for found in entries)
        if not takes_any and (unknown := [key for key in dim if key not in known]):
            raise ShardError(f"split got dims for {unknown}, but the model's arguments are {list(known)}.")
    elif not isinstance(dim, list):
        placements_for(dim, mesh)
    return entries


class _Entry:
    """A method of a split model. It is an object, and no closure, so that the model can be copied and pickled."""

    is_part, owner = False, None

    def __init__(
        self,
        method: Callable[..., Any],
        dim: Dim,
        device_mesh: DeviceMesh | None,
        is_part: bool = False,
        owner: nn.Module | None = None,
    ) -> None:
        self.method: Callable[..., Any] = method.method if isinstance(method, _Entry) else method
        self.dim, self.device_mesh, self.is_part, self.owner = dim, device_mesh, is_part, owner
        parameters = inspect.signature(self.method).parameters.values()
        self.names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers and `generate` choose what to pass by it."""
        return inspect.signature(self.method)

    @property
    def __name__(self) -> str:
        return getattr(self.method, "__name__", "forward")

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this and binds it again, as for any method. So a deep copy runs its own weights."""
        if self.owner is None or not _is_of_the_class(self.method, self.owner, "forward"):
            raise AttributeError("__func__")
        function = type(self.owner).forward

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            entry = getattr(module, _FORWARD, None)
            return function(module, *args, **kwargs) if entry is None else entry(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(function)
        return forward

    def around(self, method: Callable[..., Any]) -> "_Entry":
        return _Entry(method, self.dim, self.device_mesh, self.is_part, self.owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_off = self.owner is not None and not hasattr(self.owner, SETTINGS)
        if torch.compiler.is_compiling():
            if is_off or (self.is_part and _is_traced_inside_a_model()):
                entered = _Entered(args, kwargs, None, "", [], [], [])
            else:
                entered = self._entered(args, kwargs)
            # Dynamo cannot resume inside a loop. So at a graph break it leaves this frame to the eager code below,
            # and compiles the method's own frames. An alias that left a graph would lose its flag and its writes.
            for _ in range(1):
                result = self.method(*entered.args, **entered.kwargs)
            entered.carry_changes()
            return result
        # `generate` calls `forward`. And a plan for one rank stands for the plain model.
        if SCOPE.in_model or is_off or (is_pretended() and dist.get_world_size() == 1):
            return self.method(*args, **kwargs)
        entered = self._entered_eagerly(args, kwargs)
        run = _generated if self.__name__ == "generate" else operator.call
        with unwatched(self.owner), eager.inside(None if entered.lead is None else entered.lead._spec.layout):
            result = run(self.method, *entered.args, **entered.kwargs)
        entered.carry_changes()
        return eager.computed(result)

    @never_compile
    def _entered_eagerly(self, args: Any, kwargs: dict[str, Any]) -> "_Entered":
        if not torch.is_inference_mode_enabled():
            return self._entered(args, kwargs)
        with torch.inference_mode(False), torch.no_grad():  # so that the copies have versions, which show writes
            return self._entered(args, kwargs)

    def _entered(self, args: Any, kwargs: dict[str, Any]) -> "_Entered":
        key, is_explicit = key_of(self.device_mesh), isinstance(self.dim, Mapping | list)
        given: dict[Any, Any] = dict(enumerate(args))
        given.update({name: kwargs[name] for name in (*self.names, *kwargs) if name in kwargs})
        leads: list[ShardTensor] = []
        sources: list[Tensor] = []
        originals: list[Tensor] = []
        tensors: list[Tensor] = []
        seen: dict[Tensor, tuple[Dim, Tensor]] = {}

        def enter(x: Tensor, dim: Dim) -> Tensor:
            if x in seen and (not is_explicit or isinstance(x, ShardTensor) or seen[x][0] == dim):
                return seen[x][1]
            entered = x
            if not isinstance(x, nn.Parameter):
                entered = following(x, leads[0]) if len(leads) > 0 and not is_explicit else leading(x, key, dim)
                if isinstance(entered, ShardTensor):
                    leads.append(entered)
                    sources.append(x)
            seen[x] = dim, entered
            originals.append(x)
            tensors.append(entered)
            return entered

        containers = []
        for place, value in given.items():
            if leaves := leaves_of(value):
                entered = mapped(enter, value, self._dim_at(place))
                if any(x is not y for x, y in zip(leaves, leaves_of(entered), strict=True)):
                    given[place] = entered
                    containers += containers_in(value, entered)
        lead = leads[0] if leads else None
        if lead is not None:
            require_same(lead, sources)
        if len(tensors) > 0:
            watch_tensors(originals, tensors)
        args, kwargs = [given[i] for i in range(len(args))], {name: given[name] for name in kwargs}
        return _Entered(args, kwargs, lead, key, originals, tensors, containers)

    def _dim_at(self, place: int | str) -> Dim:
        if isinstance(self.dim, Mapping):
            return self.dim.get(self.names[place] if isinstance(place, int) and place < len(self.names) else place)
        if isinstance(self.dim, list):
            position = self.names.index(place) if isinstance(place, str) and place in self.names else place
            return self.dim[position] if isinstance(position, int) and position < len(self.dim) else None
        return self.dim


class _Entered(NamedTuple):
    """The arguments of one call, as the model gets them."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    lead: ShardTensor | None
    """The first that is split."""
    key: str
    """That of the mesh."""
    originals: list[Tensor]
    tensors: list[Tensor]
    """What each of the caller's `originals` has become."""
    containers: list[Container]

    @never_compile
    def carry_changes(self) -> None:
        if len(self.tensors) > 0:
            carry_tensors(self.key, self.originals, self.tensors)
        carry_containers(self.containers)


@torch.compiler.assume_constant_result
def _is_traced_inside_a_model() -> bool:
    """Whether an entry is running, or Dynamo is tracing another one around the caller."""
    return SCOPE.in_model or sum((f.filename, f.name) == (__file__, "__call__") for f in traced_stack()) > 1


def _generated(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tokens are few. So they are drawn as in one process, and given whole to the tokenizer. Scores stay split."""
    with exact_random():
        result = generate(*args, **kwargs)
    return mapped(lambda x, _: x if x.is_floating_point() else whole(x), result, None, ShardTensor)
