"""`split` itself: the model's methods, and how their arguments enter."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.dims import Dim, placements_for
from shardwise._api.nests import leaves_of, mapped
from shardwise._api.split import eager, graphs, pipelines  # noqa: F401  # the second adds a hook
from shardwise._api.split.arguments import Container, carry_containers, carry_tensors, containers_in, watch_tensors
from shardwise._api.split.entering import following, key_of, leading, require_same
from shardwise._api.start import default_mesh, init, mesh_for
from shardwise._api.sync import sync
from shardwise._comm.observers import is_pretended
from shardwise._compat.dispatcher import never_compile
from shardwise._errors import ShardError
from shardwise._ops.random.keys import exact_random
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import whole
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
            entered = self._entered(args, kwargs)
            # Dynamo cannot resume inside a loop. So at a graph break it leaves this frame to the eager code below,
            # and compiles the method's own frames. An alias that left a graph would lose its flag and its writes.
            for _ in range(1):
                result = self.method(*entered.args, **entered.kwargs)
            entered.carry_changes()
            return result
        # `generate` calls `forward`. And a plan for one rank stands for the plain model.
        if SCOPE.in_model or (is_pretended() and dist.get_world_size() == 1):
            return self.method(*args, **kwargs)
        entered = self._entered_eagerly(args, kwargs)
        run = _generated if self.__name__ == "generate" else operator.call
        with eager.inside(None if entered.lead is None else entered.lead._spec.layout):
            result = run(self.method, *entered.args, **entered.kwargs)
        entered.carry_changes()
        return result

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

    args: list[Any]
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


def _generated(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tokens are few. So they are drawn as in one process, and given whole to the tokenizer. Scores stay split."""
    with exact_random():
        result = generate(*args, **kwargs)
    return mapped(lambda x, _: x if x.is_floating_point() else whole(x), result, None, ShardTensor)
