"""The wrapper around one method of a split model, which does all that happens in each call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.split import generating
from shardwise._api.split.copies import SETTINGS
from shardwise._api.split.parts import without_direct_call_hooks
from shardwise._api.split.whole_modules import explain_memory_errors
from shardwise._collectives.agreement import require_same_tensors
from shardwise._plan_seam import replaced_in_plan
from shardwise._split import eager, graphs  # noqa: F401  # the last adds a hook
from shardwise._split.arguments import snapshot_arguments, write_back_arguments
from shardwise._split.entering import mesh_key_of, require_same_inputs, split_along, split_like_lead
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import Container, containers_in, leaves_of, map_leaves, write_back_containers
from shardwise._tensor.placements import Dim
from shardwise._tensor.scope import SCOPE
from shardwise._torch.dynamo import never_compile, traced_stack
from shardwise._torch.modules import is_compiled_in_place

FORWARD = "_shardwise_forward"
"""The attribute of a module that keeps the entry of its class's `forward`, whatever comes to replace that."""
_DECODER_TOKENS = "decoder_input_ids"
"""The argument in which Transformers passes the new tokens of a model that has an encoder."""


class _Entry:
    """A wrapped method of a split model, which splits the arguments, runs the method, and writes changes back.

    It is an object, and no closure, so that the model can be copied and pickled. Stored models name this class and its
    module, and hold its attributes, so none of those can be renamed.
    """

    is_part, owner = False, None
    """Models that release 0.1.0 has pickled lack these two attributes."""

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
        """The method's own signature, by which trainers and `generate` choose what to pass."""
        return inspect.signature(self.method)

    @property
    def __name__(self) -> str:
        return getattr(self.method, "__name__", "forward")

    @property
    def __func__(self) -> Callable[..., Any]:
        """An unbound function that calls the entry of whichever module it is given.

        Accelerate wraps this and binds it again, as for any method, and a deep copy so runs its own weights.
        """
        if self.owner is None or not is_of_the_class(self.method, self.owner, "forward"):
            raise AttributeError("__func__")
        function = type(self.owner).forward

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            entry = getattr(module, FORWARD, None)
            return function(module, *args, **kwargs) if entry is None else entry(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(function)
        return forward

    def around(self, method: Callable[..., Any]) -> "_Entry":
        """Return an entry with the same settings for another method."""
        return _Entry(method, self.dim, self.device_mesh, self.is_part, self.owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_off = self.owner is not None and not hasattr(self.owner, SETTINGS)
        if torch.compiler.is_compiling():
            if is_off or (self.is_part and _is_traced_inside_a_model()):
                entered = _EnteredCall(args, kwargs, None, "", [], [], [])
            else:
                entered = self._enter_arguments(args, kwargs)
            # Dynamo cannot resume inside a loop. So at a graph break it leaves this frame to the eager code below,
            # and compiles the method's own frames. An alias that left a graph would lose its flag and its writes.
            for _ in range(1):
                result = self.method(*entered.args, **entered.kwargs)
            entered.write_back()
            return result
        if is_off or runs_unsplit():
            return self.method(*args, **kwargs)
        if not SCOPE.in_model:
            with without_direct_call_hooks(self.owner):
                return eager.materialize_results(self._run(args, kwargs))
        if self._is_transformers_generate():  # PEFT's `generate` calls that of the model inside
            return self.method(*args, **kwargs) if SCOPE.generation else self._run_generate(args, kwargs)
        if SCOPE.generation is None:
            return self.method(*args, **kwargs)
        return self._called_by_generate(SCOPE.generation, args, kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any], is_step: bool | None = None) -> Any:
        entered = self._enter_eagerly(args, kwargs, is_step)
        like = None if entered.lead is None else entered.lead._spec.layout
        with (
            explain_memory_errors(self.owner),
            eager.model_scope(like),
            generating.generation_scope(None, entered.is_step),
        ):
            if self.__name__ == "generate":
                result = self._run_generate(entered.args, entered.kwargs)
            else:
                result = self.method(*entered.args, **entered.kwargs)
        entered.write_back()
        return result

    def _is_transformers_generate(self) -> bool:
        """Return whether this is Transformers' `generate`, which hands the tokens to `forward` to be split.

        Another method of that name may call the layers itself.
        """
        model = self.owner
        if model is None or self.__name__ != "generate" or not hasattr(model, "generation_config"):
            return False
        # A graph splits by `dim` alone, and does not know how the caller has split the prompt.
        is_eager = isinstance(model.forward, _Entry) and not is_compiled_in_place(model)
        return "forward" in getattr(model, SETTINGS) and (self.dim is not None or is_eager)

    @never_compile
    def _run_generate(self, args: Any, kwargs: dict[str, Any]) -> Any:
        split = leaves_of((args, kwargs), ShardTensor) if self._is_transformers_generate() else []
        return generating.run_generate(self.method, split[0] if split else None, args, kwargs)

    def _called_by_generate(self, generation: generating.Generation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a call that `generate` makes. Only its tokens are split here, since all else has entered before."""
        given = self._by_place(args, kwargs)
        place = _DECODER_TOKENS if given.get(_DECODER_TOKENS) is not None else _first_place(given)
        if place is None or not generating.are_tokens(given[place]):
            with generating.generation_scope(None, False):
                result = self.method(*args, **kwargs)
        elif generation.is_step(given[place]):
            result = self._run(args, kwargs, True)
        else:
            given[place] = generation.split_as_prompt(given[place])
            result = self._run(*_as_call(given, args, kwargs), False)
        generation.has_begun |= self.__name__ == "forward"
        return generating.with_whole_logits(result)

    @never_compile
    def _enter_eagerly(self, args: Any, kwargs: dict[str, Any], is_step: bool | None) -> "_EnteredCall":
        if not torch.is_inference_mode_enabled():
            return self._enter_arguments(args, kwargs, is_step)
        with torch.inference_mode(False), torch.no_grad():  # so that the copies have versions, which show writes
            return self._enter_arguments(args, kwargs, is_step)

    def _by_place(self, args: Any, kwargs: dict[str, Any]) -> dict[Any, Any]:
        """Return the arguments by their place, which is a position or a name, in the order of the signature."""
        given: dict[Any, Any] = dict(enumerate(args))
        given.update({name: kwargs[name] for name in (*self.names, *kwargs) if name in kwargs})
        return given

    def _enter_arguments(self, args: Any, kwargs: dict[str, Any], is_step: bool | None = None) -> "_EnteredCall":
        """Split the arguments of one call.

        `is_step` says whether it is a decoding step, which splits nothing. By default the arguments tell.
        """
        key, is_explicit = mesh_key_of(self.device_mesh), isinstance(self.dim, Mapping | list)
        given = self._by_place(args, kwargs)
        if is_step is None:
            is_step = not torch.is_grad_enabled() and self.__name__ != "generate" and self._is_one_token(given)
        leads: list[ShardTensor] = []
        sources: list[Tensor] = []
        originals: list[Tensor] = []
        tensors: list[Tensor] = []
        seen: dict[Tensor, tuple[Dim, Tensor]] = {}

        def enter(x: Tensor, dim: Dim) -> Tensor:
            if x in seen and (not is_explicit or isinstance(x, ShardTensor) or seen[x][0] == dim):
                return seen[x][1]
            entered = x
            if is_step and not isinstance(x, nn.Parameter):
                entered = split_along(generating.with_whole_tokens(x), key, None)
            elif not isinstance(x, nn.Parameter):
                entered = (
                    split_like_lead(x, leads[0]) if len(leads) > 0 and not is_explicit else split_along(x, key, dim)
                )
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
                entered = map_leaves(enter, value, self._dim_at(place))
                if any(x is not y for x, y in zip(leaves, leaves_of(entered), strict=True)):
                    given[place] = entered
                    containers += containers_in(value, entered)
        lead = leads[0] if leads else None
        if lead is not None:
            require_same_inputs(lead, sources)
        elif is_step:
            tokens = [x for x in given.values() if generating.are_tokens(x)]
            require_same_tensors(key, "a split model's input", tokens)
        if len(tensors) > 0:
            snapshot_arguments(originals, tensors)
        return _EnteredCall(*_as_call(given, args, kwargs), lead, key, originals, tensors, containers, is_step)

    def _is_one_token(self, given: dict[Any, Any]) -> bool:
        first, by_name = _first_place(given), {self._name_at(place): value for place, value in given.items()}
        return first is not None and generating.is_one_token(given[first], self._dim_at(first), by_name)

    def _name_at(self, place: int | str) -> int | str:
        return self.names[place] if isinstance(place, int) and place < len(self.names) else place

    def _dim_at(self, place: int | str) -> Dim:
        if isinstance(self.dim, Mapping):
            return self.dim.get(self._name_at(place))
        if isinstance(self.dim, list):
            position = self.names.index(place) if isinstance(place, str) and place in self.names else place
            return self.dim[position] if isinstance(position, int) and position < len(self.dim) else None
        return self.dim


class _EnteredCall(NamedTuple):
    """The arguments of one call, as the model gets them."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    lead: ShardTensor | None
    """The first argument that is split."""
    key: str
    """The key of the mesh."""
    originals: list[Tensor]
    tensors: list[Tensor]
    """The tensor that each of the caller's `originals` has become."""
    containers: list[Container]
    is_step: bool = False

    @never_compile
    def write_back(self) -> None:
        if len(self.tensors) > 0:
            write_back_arguments(self.key, self.originals, self.tensors)
        write_back_containers(self.containers)


@torch.compiler.assume_constant_result
def _is_traced_inside_a_model() -> bool:
    """Return whether an entry is running, or Dynamo is tracing another one around the caller."""
    is_inside = SCOPE.in_model and SCOPE.generation is None
    return is_inside or sum((f.filename, f.name) == (__file__, "__call__") for f in traced_stack()) > 1


def _first_place(given: dict[Any, Any]) -> Any:
    """Return the place of the first argument that is or holds a tensor, or None."""
    for place, value in given.items():
        if leaves_of(value):
            return place
    return None


def _as_call(given: dict[Any, Any], args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return [given[i] for i in range(len(args))], {name: given[name] for name in kwargs}


def is_of_the_class(method: Any, module: nn.Module, name: str) -> bool:
    """Return whether `method` is the one that the module's class defines, bound to the module."""
    return (
        inspect.ismethod(method) and method.__self__ is module and method.__func__ is getattr(type(module), name, None)
    )


@replaced_in_plan
def runs_unsplit() -> bool:
    """Whether a split model is to run as the plain one, which only a plan for one rank asks for."""
    return False
