"""`split` itself: the model's methods, and how their arguments enter."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.dims import Dim, placements_for
from shardwise._api.nests import leaves_of, mapped
from shardwise._api.split import eager, graphs, pipelines  # noqa: F401  # the second adds a hook
from shardwise._api.split.arguments import changes_to_carry
from shardwise._api.start import default_mesh, init, mesh_for
from shardwise._api.sync import sync
from shardwise._comm.agreement import require_same_tensors
from shardwise._comm.collective_op import graph_call
from shardwise._comm.groups import MESHES, device_mesh_of, keeping_split, original
from shardwise._comm.observers import doing, is_pretended
from shardwise._comm.refusal import refusal
from shardwise._errors import ShardError
from shardwise._ops.random.keys import exact_random
from shardwise._sharding.guessing import guessed, is_large
from shardwise._sharding.sizes import guard_or_false
from shardwise._tensor import entry
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, redistributed, whole
from shardwise._tensor.scope import SCOPE

Model = TypeVar("Model", bound=Callable[..., Any])

METHODS = "forward", "generate", "encode", "decode"


def split(
    model: Model, dim: Dim, device_mesh: DeviceMesh | None = None, *, methods: Sequence[str] | None = None
) -> Model:
    """Sync a model, split its inputs as they enter, and keep the large tensors inside it split. Returns `model`.

    Args:
        model: A module or a diffusers pipeline, which is changed in place, or a function.
        dim: The dim to split in the first tensor argument, or a tuple with one for each mesh dim. Other arguments
            follow if they are as long there, or if they are large. A dict or a list gives each argument's own.
        device_mesh: By default that of `init`, which is called if it has not been.
        methods: The names of the module's entry points. By default `forward`, `generate`, `encode` and `decode`.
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
    entries = _checked([_Entry(getattr(model, name), dim, device_mesh) for name in names])
    sync(model, device_mesh)
    vars(model).update(zip(names, entries, strict=True))
    return model  # type: ignore[return-value]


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
    return any(
        isinstance(inspect.unwrap(found, stop=_is_entry), _Entry) for found in vars(model).values() if callable(found)
    )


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

    def __init__(self, method: Callable[..., Any], dim: Dim, device_mesh: DeviceMesh | None) -> None:
        self.method: Callable[..., Any] = method.method if isinstance(method, _Entry) else method
        self.dim, self.device_mesh = dim, device_mesh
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

    def around(self, method: Callable[..., Any]) -> "_Entry":
        return _Entry(method, self.dim, self.device_mesh)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            args, kwargs, _, changes = self._entered(args, kwargs)
            return _then(self.method(*args, **kwargs), changes)
        # `generate` calls `forward`. And a plan for one rank stands for the plain model.
        if SCOPE.in_model or (is_pretended() and dist.get_world_size() == 1):
            return self.method(*args, **kwargs)
        args, kwargs, lead, changes = self._entered(args, kwargs)
        with eager.inside(None if lead is None else lead._spec.layout):
            result = (_generated if self.__name__ == "generate" else operator.call)(self.method, *args, **kwargs)
        return _then(result, changes)

    def _entered(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], ShardTensor | None, list[Any]]:
        """The arguments, the first that is split, and what carries the model's changes back to those given."""
        key = _key_of(self.device_mesh)
        given: dict[Any, Any] = dict(enumerate(args))
        given.update({name: kwargs[name] for name in (*self.names, *kwargs) if name in kwargs})
        leads: list[ShardTensor] = []
        sources: list[Tensor] = []

        def enter(x: Tensor, dim: Dim) -> Tensor:
            if isinstance(x, nn.Parameter):
                return x
            follows = len(leads) > 0 and not isinstance(self.dim, Mapping | list)
            entered = _following(x, leads[0]) if follows else _leading(x, key, dim)
            if isinstance(entered, ShardTensor):
                leads.append(entered)
                sources.append(x)
            return entered

        changes = []
        for place, value in given.items():
            if tensors := leaves_of(value):
                entered = mapped(enter, value, self._dim_at(place))
                if any(x is not y for x, y in zip(tensors, leaves_of(entered), strict=True)):
                    given[place] = entered
                    changes += changes_to_carry(value, entered)
        lead = leads[0] if leads else None
        if lead is not None:
            _require_same(lead, sources)
        return [given[i] for i in range(len(args))], {name: given[name] for name in kwargs}, lead, changes

    def _dim_at(self, place: int | str) -> Dim:
        if isinstance(self.dim, Mapping):
            return self.dim.get(self.names[place] if isinstance(place, int) and place < len(self.names) else place)
        if isinstance(self.dim, list):
            position = self.names.index(place) if isinstance(place, str) and place in self.names else place
            return self.dim[position] if isinstance(position, int) and position < len(self.dim) else None
        return self.dim


def _then(result: Any, steps: list[Callable[[], None]]) -> Any:
    for step in steps:
        step()
    return result


def _generated(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tokens are few. So they are drawn as in one process, and given whole to the tokenizer. Scores stay split."""
    with exact_random():
        result = generate(*args, **kwargs)
    return mapped(lambda x, _: x if x.is_floating_point() else whole(x), result, None, ShardTensor)


@torch.compiler.assume_constant_result
def _key_of(device_mesh: DeviceMesh | None) -> str:
    return entry.key_of(mesh_for("A split model", device_mesh))


@graph_call
def _require_same(lead: ShardTensor, sources: list[Tensor]) -> None:
    require_same_tensors(original(lead._spec.layout.mesh).key, "a split model's input", sources)


@graph_call
def _leading(x: Tensor, key: str, dim: Any) -> Tensor:
    """A tensor that lacks the dim stays whole."""
    if type(x) is ShardTensor:
        mesh = keeping_split(x._spec.layout.mesh)
        return x if x._spec.layout.mesh is mesh else redistributed(x, layout_on(mesh, x))
    if hasattr(x, "placements"):
        raise refusal(f"A split model got a {type(x).__name__}. Convert it with ShardTensor.from_dtensor.")
    mesh, dims = (
        keeping_split(MESHES[key]),
        [d for d in (dim if isinstance(dim, list | tuple) else [dim]) if d is not None],
    )
    if dims and x.layout is torch.strided and all(-x.ndim <= d < x.ndim for d in dims):
        with doing("splitting"):
            x = entry.replace(x, mesh, placements_for(dim, device_mesh_of(mesh)), None, False)
    return x if x.is_meta or not x.ndim else x.to(device_mesh_of(mesh).device_type)


@graph_call
def _following(x: Tensor, lead: ShardTensor) -> Tensor:
    like = lead._spec.layout.reduced
    if hasattr(x, "placements") or x.layout is not torch.strided:
        return _leading(x, like.mesh.key, None)
    dims = like.split_dims
    if dims and all(d < x.ndim and guard_or_false(x.shape[d] == lead.shape[d]) for d in dims):
        with doing("splitting"):
            x = redistributed(x, like)
    elif dims and is_large(x.shape, x.itemsize):
        with doing("splitting"):
            x = redistributed(x, guessed(tuple(x.shape), like))
    return x if x.is_meta or not x.ndim else x.to(lead.device)
