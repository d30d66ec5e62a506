"""The wrapper around one method of a split model: what happens in each call. Pickles name its class."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.dims import Dim
from shardwise._api.nests import leaves_of, mapped
from shardwise._api.split import eager, graphs  # noqa: F401  # the second adds a hook
from shardwise._api.split.arguments import Container, carry_containers, carry_tensors, containers_in, watch_tensors
from shardwise._api.split.copies import SETTINGS
from shardwise._api.split.entering import following, key_of, leading, require_same
from shardwise._api.split.parts import unwatched
from shardwise._comm.observers import is_pretended
from shardwise._compat.dispatcher import never_compile
from shardwise._compat.tracing import traced_stack
from shardwise._ops.random.keys import exact_random
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import whole
from shardwise._tensor.scope import SCOPE

FORWARD = "_shardwise_forward"
"""The attribute of a module that keeps the entry of its class's `forward`, whatever comes to replace that."""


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
        if self.owner is None or not is_of_the_class(self.method, self.owner, "forward"):
            raise AttributeError("__func__")
        function = type(self.owner).forward

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            entry = getattr(module, FORWARD, None)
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


def is_of_the_class(method: Any, module: nn.Module, name: str) -> bool:
    """Whether `method` is the one that the module's class defines, bound to the module."""
    return (
        inspect.ismethod(method) and method.__self__ is module and method.__func__ is getattr(type(module), name, None)
    )
