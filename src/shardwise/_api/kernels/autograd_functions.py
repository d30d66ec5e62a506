"""This module runs an autograd Function that has no rule. Each pass runs on ShardTensors, unless it needs their memory.

C++ offers no hook at the moment that it asks for an address, so the request can only be noticed by its error. The pass
is then undone, and repeated on whole copies. The error follows from what all ranks know, so all repeat it together.

Autograd sees the Function's own arguments and results in either case. So what it saves of those stays split until
backward, and a write in backward reaches them too.
"""

import inspect
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd import Function

from shardwise._api.kernels.copies import WRAPPERS, WholeArguments, same_bits, split_again, tensors_in
from shardwise._api.kernels.fallback import TensorSummary, suggest_rule, warn_of_gather
from shardwise._ops.random.keys import default_generator
from shardwise._plan_seam import in_plan_returns
from shardwise._refusal import refusal
from shardwise._tensor.backward import keep_gradients_plain
from shardwise._tensor.core import NEEDS_WHOLE, ShardTensor
from shardwise._tensor.materialized import overwrite
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.scope import SCOPE
from shardwise._torch.checkpoints import in_selective_checkpoint
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import (
    backward_name,
    forward_takes_context,
    node_type,
    replace_noted_tensors,
    unpack_saved,
)
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import (
    is_about_missing_memory,
    lazy_clone,
    set_data_ptr_refusal,
    storage_id,
    version_or_zero,
)


class Attempt:
    """This context notes what a pass on ShardTensors may change before it asks for memory, so that it can be undone.

    A `thorough` attempt, which is the first of its pass, also keeps what costs more: the states of Python's and NumPy's
    generators, and the values of all tensors but weights. Another can only tell that a tensor has been written.
    """

    def __init__(self, name: str, given: Iterable[Any], thorough: bool) -> None:
        self.name, self._thorough = name, thorough
        self.gathered: list[Tensor] = []
        """These are the ShardTensors of the first Triton launch, which has gathered them without a warning."""
        self._host_states: Any = (random.getstate(), np.random.get_state()) if thorough else None
        self._generators = {torch.default_generator: torch.default_generator.get_state()}
        self._tensors: list[tuple[Tensor, tuple[Any, ...], Tensor | None]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._refusals: list[tuple[UntypedStorage, bool]] = []
        self.watch(given)

    def __enter__(self) -> None:
        self._outer, SCOPE.attempt = SCOPE.attempt, self

    def __exit__(self, *exception: object) -> None:
        SCOPE.attempt = self._outer
        for storage, before in reversed(self._refusals):
            set_data_ptr_refusal(storage, before)

    def watch(self, given: Iterable[Any]) -> None:
        """Note the state of more tensors and containers, and make the ShardTensors refuse to give their address."""
        for x in given:
            if type(x) in (list, dict):
                self._containers.append((x, x.copy()))
            if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_meta:
                continue
            has_state = not (x.is_cpu or is_capturing(x.device))  # CUDA refuses to give it during a capture
            if has_state and (generator := default_generator(x.device)) not in self._generators:
                self._generators[generator] = generator.get_state()
            self._tensors.append((x, _state_of(x), _values_of(x) if self._thorough else None))
            if type(x) is ShardTensor:
                self._refusals.append((storage := x.untyped_storage(), set_data_ptr_refusal(storage, True)))

    def undo(self) -> None:
        """Restore all that the pass has changed, or raise if a write cannot be undone."""
        for x, state, values in [entry for entry in self._tensors if _may_have_changed(*entry)]:
            if values is None or _state_of(x)[2:] != state[2:]:
                raise refusal(
                    f"{self.name} wrote to a tensor of shape {tuple(x.shape)}, and then asked for the memory of a "
                    "split one. It cannot be run again on whole tensors, since it would write twice. Add "
                    f"shardwise.rule({self.name}) before its first call, which gives it whole tensors from the start."
                )
            with disable_current_modes():
                if type(x) is ShardTensor:
                    overwrite(x, values, counted=False)
                else:
                    x.data.copy_(values)
        for container, items in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(items)
        for generator, generator_state in self._generators.items():
            generator.set_state(generator_state)
        if self._host_states:
            random.setstate(self._host_states[0])
            np.random.set_state(self._host_states[1])


def _state_of(x: Tensor) -> tuple[Any, ...]:
    """Return two counts of writes, and then what writing the old values back would not restore."""
    if type(x) is ShardTensor:
        return version_or_zero(x), storage_state(x).writes, x._spec
    return version_or_zero(x), 0, x.shape


@in_plan_returns(None)
def _values_of(x: Tensor) -> Tensor | None:
    """Keep a tensor's values. A piece is copied only on a write, but a plain tensor must keep its address."""
    with disable_current_modes():
        if type(x) is ShardTensor:
            clone = lazy_clone(x._local) if x._local.untyped_storage().resizable() else None
            return x._local.clone() if clone is None else clone
        return x.clone() if type(x) is Tensor and not x.requires_grad else None


def _may_have_changed(x: Tensor, state: tuple[Any, ...], values: Tensor | None) -> bool:
    """Compare a tensor with its noted state. A kernel may have written to a plain one through its address."""
    return _state_of(x) != state or (type(x) is Tensor and values is not None and not same_bits(x, values))


def asks_for_memory(error: BaseException | None) -> bool:
    """Tell whether the error, or one that led to it, comes from a request for a wrapper's address or array."""
    if error is None or NEEDS_WHOLE in str(error) or is_about_missing_memory(error):
        return error is not None
    return asks_for_memory(error.__cause__ or error.__context__)


_SUBCLASS, _SAVED, _GRADS = (f"_shardwise_{name}" for name in ("subclass", "saved", "grads"))
_NEEDS_MEMORY = object()


def for_shard_tensors(function: type[Function], on_purpose: bool) -> type[Function]:
    """Return the subclass to apply in place of `function` if an argument is split or deferred.

    With `on_purpose`, both passes run on whole tensors from the start, and nothing warns.
    """
    name = f"{_SUBCLASS}_{on_purpose}"
    if name not in vars(function):
        setattr(function, name, _Passes(function, on_purpose).subclass())
    return vars(function)[name]


class _Passes:
    """This runs the forward and the backward of one Function, and remembers which of them need memory."""

    def __init__(self, function: type[Function], on_purpose: bool) -> None:
        self.function, self.name, self.takes_context = function, function.__name__, forward_takes_context(function)
        self.on_purpose = on_purpose
        self.needs_memory = {"forward": True, "backward": True} if on_purpose else {}
        """This has an item for each pass that has run."""
        self.user_backward = getattr(function, backward_name(function))
        self.arguments: dict[int, TensorSummary] = {}
        self.results: list[TensorSummary] = []
        """These two summarise one call of forward for the warning, since backward may be the first to gather."""

    def subclass(self) -> type[Function]:
        function = self.function

        @never_compile
        def forward(*args: Any) -> Any:
            return self.forward(args[0], args[1:]) if self.takes_context else self.forward(None, args)

        methods = {"forward": wraps(function.forward)(forward), backward_name(function): self.backward}
        members = {name: staticmethod(method) for name, method in methods.items()}
        made: Any = type(self.name, (function,), {**members, "__module__": function.__module__})
        node_type(made).saved_tensors = property(_saved_tensors)  # type: ignore[attr-defined]
        return made

    @never_compile
    def forward(self, ctx: Any, args: Sequence[Any]) -> Any:
        run = partial(self.function.forward, ctx) if self.takes_context else self.function.forward
        tensors = tensors_in(args)
        keep_gradients_plain(tensors)
        counts = {i: storage_state(x).writes for i, x in enumerate(args) if type(x) is ShardTensor}
        others = [x for value in args for x in (value.buffers() if isinstance(value, nn.Module) else [value])]
        result, gathered = self._attempt("forward", partial(run, *args), tensors, others)
        originals = {}
        if result is _NEEDS_MEMORY:
            whole = WholeArguments(dict(enumerate(args)))
            result, gathered, originals = run(*whole.values.values()), tensors, whole.original_of
            whole.carry_changes()
        if gathered or (counts and not self.arguments):
            self.arguments = {i: TensorSummary.of(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
            self.results = [TensorSummary.of(y) for y in leaves_of(result)]
        if gathered and not self.on_purpose:
            own = {name: x for name, x in zip(self._names(len(args)), args) if any(x is y for y in gathered)}
            written = [i for i, count in counts.items() if storage_state(args[i]).writes != count]
            self._warn(own if ShardTensor in map(type, own.values()) else _numbered(gathered), written)
        return _as_autograd_sees(ctx, result, tensors, originals) if gathered else result

    @never_compile
    def backward(self, ctx: Any, *grads: Any) -> Any:
        run, attributes = partial(self.user_backward, ctx), dict(vars(ctx))
        given = [*grads, *attributes.values()]
        vars(ctx)[_SAVED] = None
        try:
            result, gathered = self._attempt("backward", partial(run, *grads), tensors_in(given), given)
            if result is _NEEDS_MEMORY:
                whole = WholeArguments({**attributes, _SAVED: ctx.saved_tensors, _GRADS: grads})
                grads, gathered = whole.values.pop(_GRADS), whole.tensors
                vars(ctx).update(whole.values)
                result = run(*grads)
                whole.carry_changes()
                vars(ctx).update({name: value for name, value in attributes.items() if leaves_of(value, WRAPPERS)})
        finally:
            del vars(ctx)[_SAVED]
        if gathered and not self.on_purpose:
            self._warn(_numbered(gathered), [])
        return result

    def _attempt(
        self, which: str, run: Callable[[], Any], tensors: list[Tensor], given: list[Any]
    ) -> tuple[Any, list[Tensor]]:
        """Try a pass on ShardTensors. Return its result or `_NEEDS_MEMORY`, and what its Triton kernels have gathered.

        `given` has the containers and the buffers of modules, which the pass may change beside its `tensors`.
        """
        # Both runs of a selective checkpoint must call the same ops, also those of an attempt that fails.
        is_known = self.needs_memory.get(which) or self.needs_memory.get("forward")
        if self.on_purpose or (is_known and not in_selective_checkpoint()):
            return _NEEDS_MEMORY, []
        watched = {id(x): x for x in (*tensors, *given)}.values()
        attempt = Attempt(self.name, watched, thorough=which not in self.needs_memory)
        try:
            with attempt:
                result = run()
        except Exception as error:
            if not asks_for_memory(error):
                raise
            result = _NEEDS_MEMORY
        if result is _NEEDS_MEMORY:
            attempt.undo()
        # A call on deferred tensors alone says nothing of others, and one rank may make it alone.
        if result is not _NEEDS_MEMORY or which == "backward" or ShardTensor in map(type, tensors):
            self.needs_memory[which] = result is _NEEDS_MEMORY
        return result, attempt.gathered

    def _names(self, count: int) -> list[str]:
        """Return the names of forward's first `count` arguments, without `ctx`."""
        parameters = list(inspect.signature(self.function.forward).parameters.values())
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = names[self.takes_context :]
        return [*names, *(f"args{i}" for i in range(count - len(names)))][:count]

    def _warn(self, gathered: dict[str, Any], written: list[int]) -> None:
        names = self._names(max(self.arguments, default=0) + 1)
        arguments = {names[i]: dims for i, dims in self.arguments.items()}
        advice = suggest_rule(self.name, arguments, self.results, [names[i] for i in written])
        warn_of_gather(self.name, gathered.items(), advice=advice)


def _numbered(tensors: list[Tensor]) -> dict[str, Any]:
    return {f"tensor {i}": x for i, x in enumerate(x for x in tensors if type(x) is ShardTensor)}


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """Cache `ctx.saved_tensors`, since a checkpoint gives them only once and backward may have to be repeated."""
    if _SAVED not in vars(ctx):
        return unpack_saved(ctx)
    if vars(ctx)[_SAVED] is None:
        vars(ctx)[_SAVED] = unpack_saved(ctx)
        if SCOPE.attempt is not None:
            SCOPE.attempt.watch(vars(ctx)[_SAVED])
    return vars(ctx)[_SAVED]


def _as_autograd_sees(ctx: Any, result: Any, inputs: list[Tensor], originals: dict[Tensor, Tensor]) -> Any:
    """Split forward's result again. In it and in `ctx`, put each argument back in place of its copy."""
    seen = {**{x: x for x in inputs}, **originals}
    seen |= {y: split_again(y, inputs) for y in leaves_of(result) if y not in seen}

    def kept(x: Tensor) -> Tensor:
        if x not in seen and type(x) is Tensor and x.layout is torch.strided and x.is_contiguous():
            for copy, original in originals.items():  # kernels often save a reshape of an argument
                is_all_of_it = (x.numel(), x.dtype, storage_id(x)) == (copy.numel(), copy.dtype, storage_id(copy))
                if is_all_of_it and x.storage_offset() == copy.storage_offset() and original.is_contiguous():
                    return original.view(x.shape)
        return seen.get(x, x)

    if ctx is not None:
        replace_noted_tensors(ctx, kept)
        vars(ctx).update({name: originals[x] for name, x in vars(ctx).items() if type(x) is Tensor and x in originals})
    return map_leaves(lambda y, _: seen[y], result)
