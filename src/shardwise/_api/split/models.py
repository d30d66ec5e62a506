"""`split` and `unsplit`: which methods of a model are wrapped, and how the wrappers are put on and taken off.

`unsplit` leaves an ordinary model that one process can export, script, copy or pickle.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.split import pipelines
from shardwise._api.split.copies import SETTINGS, follow_copies, stop_following_copies
from shardwise._api.split.parts import backbones_of, stop_watching, watch_direct_calls
from shardwise._api.split.whole_modules import WholeForward, modules_named
from shardwise._api.split.wrapper import FORWARD, _Entry, is_of_the_class
from shardwise._errors import ShardError
from shardwise._runtime.start import default_mesh, init, mesh_for
from shardwise._runtime.sync import no_sync, sync, unsync
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred, as_ordinary
from shardwise._tensor.local import whole
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.placements import Dim, placements_for
from shardwise._torch.modules import uncompiled

Model = TypeVar("Model", bound=Callable[..., Any])

METHODS = (
    *("forward", "generate", "encode", "decode"),
    *("forward_features", "forward_intermediates", "get_intermediate_layers"),
    *("get_image_features", "get_text_features", "encode_image", "encode_text"),
)
"""The usual entry points: those of torch and diffusers, of timm and DINO, and of the CLIP models."""


def split(
    model: Model,
    dim: Dim,
    device_mesh: DeviceMesh | None = None,
    *,
    methods: Sequence[str] | None = None,
    whole: Sequence[str] = (),
) -> Model:
    """Make a model split its inputs as they enter, and keep the large tensors inside it split. Return the model.

    All ranks must pass the model the same inputs, and its results are ShardTensors wherever they are split. This also
    calls `sync`, so load the weights first.

    Args:
        model: A module or a diffusers pipeline, which is changed in place, or a function, which is wrapped.
        dim: The dim to split in the first tensor argument, or a tuple with one for each mesh dim. A later argument gets
            the same cuts if it is as long in that dim, and is otherwise split along its longest dim if it has 1 MiB or
            more. A dict or a list gives each argument its own dim instead.
        device_mesh: The ranks to split over. The default is the mesh of `init`, which is called if it has not been.
        methods: The names of the methods whose inputs are split. The default is `forward`, `generate`, `encode`,
            `decode` and feature methods such as `forward_features`, also on a backbone such as `model.base_model`.
        whole: The names of submodules that are to run on whole tensors, such as "encoder.head" or "layers.*.mixer".
            Their arguments are gathered without a warning, and their results are split again.
    """
    if not callable(model):
        raise ShardError(f"split takes a module or a function, but got a {type(model).__name__}. For data, use shard.")
    if device_mesh is None and default_mesh() is None:
        init()
    owner = nn.ModuleDict(pipelines.modules_of(model)) if pipelines.is_pipeline(model) else model
    for module in modules_named(owner, whole):
        run_module_whole(module)
    if pipelines.is_pipeline(model):
        return _split_pipeline(model, dim, device_mesh)
    if not isinstance(model, nn.Module):
        return _check_dims([_Entry(model, dim, device_mesh)])[0]  # type: ignore[return-value]
    names = [methods] if isinstance(methods, str) else methods or [name for name in METHODS if _has_method(model, name)]
    if missing := [name for name in names if not _has_method(model, name)]:
        raise ShardError(f"split is to wrap {missing}, but {type(model).__name__} has no such method.")
    _check_dims([_Entry(getattr(model, name), dim, device_mesh) for name in names])
    sync(model, device_mesh)
    backbones = [] if methods else backbones_of(uncompiled(model))
    parts = {part: found for part in backbones if (found := _methods_of_part(part, dim))}
    methods_by_module: list[tuple[nn.Module, Sequence[str]]] = [*parts.items(), (model, names)]
    for module, wrapped in methods_by_module:
        _wrap_methods(module, dict.fromkeys(wrapped, _MethodSettings(dim, device_mesh, module is not model)))
        watch_direct_calls(module, parts)
    return model


def run_module_whole(module: nn.Module) -> None:
    """Have this one module run on whole tensors, until it is unsplit."""
    module = uncompiled(module)
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise ShardError(f"A {type(module).__name__} has no forward that could run whole. Name the modules inside it.")
    inner = module.forward.method if isinstance(module.forward, _Entry) else module.forward
    if not isinstance(inner, WholeForward):
        vars(module)["forward"] = WholeForward(module.forward)
        _wrap_methods(module, {})


class _MethodSettings(NamedTuple):
    """Says how one method is split. Pickles name this class."""

    dim: Dim
    device_mesh: DeviceMesh | None
    is_part: bool
    """Whether its module was split as the backbone of another."""


def _methods_of_part(part: nn.Module, dim: Dim) -> list[str]:
    """Return the methods to wrap in a backbone.

    Those that the user has split separately are left out, and so are those that take none of the arguments which a dict
    of dims names.
    """
    earlier = vars(part).get(SETTINGS, {})
    names = [name for name in METHODS if hasattr(type(part), name) and _has_method(part, name)]
    names = [name for name in names if name not in earlier or earlier[name].is_part]
    if isinstance(dim, Mapping):
        return [name for name in names if set(dim) & set(inspect.signature(getattr(part, name)).parameters)]
    return names


def _wrap_methods(module: nn.Module, settings: dict[str, _MethodSettings]) -> None:
    for name, found in settings.items():
        entry = vars(module)[name] = _Entry(getattr(module, name), *found, module)
        if is_of_the_class(entry.method, module, "forward"):
            vars(module)[FORWARD] = entry
        if name == "forward" and "_old_forward" in vars(module):  # accelerate puts this back when it removes its hook
            vars(module)["_old_forward"] = entry.around(vars(module)["_old_forward"])
    vars(module)[SETTINGS] = vars(module).get(SETTINGS, {}) | settings  # a shallow copy may share the old dict
    follow_copies(module, _rebind)


def _rebind(copy: nn.Module, source: nn.Module) -> None:
    """Bind the wrapped methods of `copy` to it, in place of `source`.

    Pickling drops a library's wrapper around a method, and the entry with it, so that entry is put back too.
    """
    for name, found in list(vars(copy).items()):
        if isinstance(found, _Entry | WholeForward) and source is not copy:
            vars(copy)[name] = _bound_to(copy, source, found)
    _wrap_methods(copy, {name: found for name, found in vars(copy)[SETTINGS].items() if _lacks_entry(copy, name)})


def _bound_to(copy: nn.Module, source: nn.Module, method: Any) -> Any:
    """Return `method` and the wrappers around it, bound to `copy` wherever they were bound to `source`."""
    if _is_entry(method) and method.owner is source:
        return _Entry(_bound_to(copy, source, method.method), method.dim, method.device_mesh, method.is_part, copy)
    if isinstance(method, WholeForward):
        return WholeForward(_bound_to(copy, source, method.method))
    return MethodType(method.__func__, copy) if inspect.ismethod(method) and method.__self__ is source else method


def _lacks_entry(module: nn.Module, name: str) -> bool:
    """Return whether this method no longer leads to an `_Entry`.

    A bound method that is not the class's own is taken to wrap the entry's `__func__`.
    """
    found = getattr(module, name)
    is_wrapper = name in vars(module) and inspect.ismethod(found) and not is_of_the_class(found, module, name)
    return not (is_wrapper or _leads_to_entry(found))


def unwrap_methods(module: nn.Module) -> None:
    """Take the wrappers off one module.

    An entry that is out of reach, inside a library's wrapper, stays, but sees that its module is no longer split.
    """
    stop_following_copies(module)
    stop_watching(module)
    vars(module).pop(FORWARD, None)
    for name, found in list(vars(module).items()):
        if isinstance(found, _Entry | WholeForward):
            while isinstance(found, _Entry | WholeForward):
                found = vars(module)[name] = found.method
            if is_of_the_class(found, module, name):
                del vars(module)[name]
        elif callable(found) and isinstance(entry := getattr(found, "__wrapped__", None), _Entry):
            wrapper = vars(getattr(found, "__func__", found))
            for copied in wrapper.keys() & vars(entry).keys():  # by `functools.wraps`
                del wrapper[copied]
            wrapper["__wrapped__"] = entry.method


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
    pipelines.allow_reading_results(pipeline)
    return pipeline


def is_split(model: nn.Module) -> bool:
    return any(_leads_to_entry(found) for found in vars(model).values() if callable(found))


def _leads_to_entry(method: Any) -> bool:
    return _is_entry(inspect.unwrap(method, stop=_is_entry))


def _is_entry(method: Any) -> bool:
    return isinstance(method, _Entry)


def _has_method(model: nn.Module, name: str) -> bool:
    found = getattr(model, name, None)
    return callable(found) and not isinstance(found, nn.Module)


def _check_dims(entries: list[_Entry]) -> list[_Entry]:
    """Raise if the entries' `dim` does not fit the mesh or the methods' arguments. Return the entries."""
    dim, mesh = entries[0].dim, mesh_for("split", entries[0].device_mesh)
    if isinstance(dim, Mapping):
        known = {name: None for found in entries for name in found.names}
        takes_any = any(found.takes_any for found in entries)
        if not takes_any and (unknown := [key for key in dim if key not in known]):
            raise ShardError(f"split got dims for {unknown}, but the model's arguments are {list(known)}.")
    elif not isinstance(dim, list):
        placements_for(dim, mesh)
    return entries


def unsplit(model: Model) -> Model:
    """Undo `split` and `sync`, so that a model can be exported or scripted, and return the model.

    A module or a pipeline is changed in place, so to go on training, pass a `copy.deepcopy` of it. For a split
    function, the original is returned. One rank may call this alone, unless the model has kept ShardTensors as buffers
    or attributes, which are gathered. Parameters that are ShardTensors are refused.
    """
    if not callable(model):
        raise ShardError(f"unsplit takes a module, a pipeline or a function, but got a {type(model).__name__}.")
    if pipelines.is_pipeline(model):
        _unsplit_module(nn.ModuleDict(pipelines.modules_of(model)))
        pipelines.restore_class(model)
    elif isinstance(model, nn.Module):
        _unsplit_module(model)
    else:
        return unwrap_function(model)  # type: ignore[return-value]
    return model


def _unsplit_module(model: nn.Module) -> None:
    if names := [name for name, weight in model.named_parameters() if type(weight) is ShardTensor]:
        raise ShardError(
            f"unsplit got a model whose parameters {names[:3]} are ShardTensors, which split has not made. Replace "
            "each with nn.Parameter(weight.full_tensor()) on all ranks first, or load a checkpoint into a new model."
        )
    plain: dict[Tensor, Tensor] = {}

    def made_plain(x: Tensor, _: Any) -> Tensor:
        if x not in plain:  # a tensor that is held twice stays one tensor
            plain[x] = whole(x.detach()) if type(x) is ShardTensor else as_ordinary(x).detach()
        return plain[x]

    for module in model.modules():
        unwrap_methods(module)
        if getattr(vars(module).get("no_sync"), "func", None) is no_sync:  # an accelerator's, in the place of DDP's
            del vars(module)["no_sync"]
        for table in (module._buffers, vars(module)):
            for name, value in list(table.items()):
                if leaves_of(value, ShardTensor | Deferred):
                    table[name] = map_leaves(made_plain, value, None, ShardTensor | Deferred)
    unsync(model)
