"""An autograd Function without a rule. Each of its passes runs on ShardTensors, unless that needs their memory.

Autograd sees the Function's own arguments and results in either case. So what it saves of those stays split until
backward, and a write in backward reaches them too.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function

from shardwise._api.kernels.advice import Dims, advice_for, announce
from shardwise._api.kernels.attempts import RUNNING, Attempt, asks_for_memory, running
from shardwise._api.kernels.copies import WRAPPERS, WholeArguments, split_again
from shardwise._api.nests import leaves_of, mapped
from shardwise._comm.observers import is_pretended
from shardwise._compat.aliasing import storage_id
from shardwise._compat.checkpoints import in_selective_checkpoint
from shardwise._compat.contexts import backward_name, forward_takes_context, replace_noted_tensors, unpack_saved
from shardwise._compat.dispatcher import never_compile, node_type
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.materialized import writes_to
from shardwise._tensor.user_functions import keep_gradients_plain

_SUBCLASS, _CALL, _SAVED, _GRADS = (f"_shardwise_{name}" for name in ("subclass", "call", "saved", "grads"))
_NEEDS_MEMORY = object()


def for_shard_tensors(function: type[Function], on_purpose: bool) -> type[Function]:
    """The subclass to apply in the place of `function` if an argument is split or deferred.

    With `on_purpose`, both passes run on whole tensors from the start, and nothing warns.
    """
    name = f"{_SUBCLASS}_{on_purpose}"
    if name not in vars(function):
        setattr(function, name, _Passes(function, on_purpose).subclass())
    return vars(function)[name]  # type: ignore[no-any-return]


class _Call(NamedTuple):
    """What backward needs to know of forward."""

    arguments: dict[int, Dims]
    results: list[Dims]
    was_whole: bool


class _Passes:
    """The forward and the backward of one Function, and what has been learned of each."""

    def __init__(self, function: type[Function], on_purpose: bool) -> None:
        self.function, self.name, self.takes_context = function, function.__name__, forward_takes_context(function)
        self.on_purpose = on_purpose
        self.needs_memory = {"forward": True, "backward": True} if on_purpose else {}
        """For each pass that has run."""

    def subclass(self) -> type[Function]:
        function = self.function

        @never_compile
        def forward(*args: Any) -> Any:
            return self.forward(args[0], args[1:]) if self.takes_context else self.forward(None, args)

        @never_compile
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            function.setup_context(ctx, inputs, output)
            vars(ctx)[_CALL] = _call_of(inputs, output, self.needs_memory.get("forward", False))

        methods = {"forward": wraps(function.forward)(forward), backward_name(function): self.backward}
        methods |= {} if self.takes_context else {"setup_context": setup_context}
        members = {name: staticmethod(method) for name, method in methods.items()}
        made: Any = type(function)(self.name, (function,), {**members, "__module__": function.__module__})
        node_type(made).saved_tensors = property(_saved_tensors)  # type: ignore[attr-defined]
        return made  # type: ignore[no-any-return]

    @never_compile
    def forward(self, ctx: Any, args: Sequence[Any]) -> Any:
        run = partial(self.function.forward, ctx) if self.takes_context else self.function.forward
        tensors = leaves_of(args)
        keep_gradients_plain(args)
        counts = {i: writes_to(x) for i, x in enumerate(args) if type(x) is ShardTensor}
        buffers = [x for module in args if isinstance(module, nn.Module) for x in module.buffers()]
        result, gathered = self._attempt("forward", partial(run, *args), [*args, *tensors, *buffers])
        is_whole, originals = result is _NEEDS_MEMORY, {}
        if is_whole:
            whole = WholeArguments(dict(enumerate(args)))
            with running(None):
                result, gathered, originals = run(*whole.values.values()), tensors, whole.original_of
            whole.carry_changes()
        if gathered:
            result = _as_autograd_sees(ctx, result, tensors, originals)
        call = _call_of(args, result, is_whole and ShardTensor in map(type, tensors))
        if ctx is not None:
            vars(ctx)[_CALL] = call
        if gathered and not self.on_purpose:
            written = [i for i, count in counts.items() if writes_to(args[i]) != count]
            names = self._names(len(args))
            own = {name: x for name, x in zip(names, args, strict=True) if any(x is y for y in gathered)}
            self._warn(call, own if ShardTensor in map(type, own.values()) else _numbered(gathered), written)
        return result

    @never_compile
    def backward(self, ctx: Any, *grads: Any) -> Any:
        run, call = partial(getattr(self.function, backward_name(self.function)), ctx), vars(ctx)[_CALL]
        attributes = {name: value for name, value in vars(ctx).items() if name != _CALL}
        tensors = leaves_of((grads, attributes))
        vars(ctx)[_SAVED] = None
        try:
            result, gathered = _NEEDS_MEMORY, []
            if not call.was_whole:
                result, gathered = self._attempt("backward", partial(run, *grads), [*grads, *tensors])
            if result is _NEEDS_MEMORY:
                whole = WholeArguments({**attributes, _SAVED: ctx.saved_tensors, _GRADS: grads})
                grads, gathered = whole.values.pop(_GRADS), whole.tensors
                vars(ctx).update(whole.values)
                with running(None):
                    result = run(*grads)
                whole.carry_changes()
                vars(ctx).update({name: value for name, value in attributes.items() if leaves_of(value, WRAPPERS)})
        finally:
            del vars(ctx)[_SAVED]
        if gathered and not self.on_purpose:
            self._warn(call, _numbered(gathered), [])
        return result

    def _attempt(self, which: str, run: Callable[[], Any], given: list[Any]) -> tuple[Any, list[Tensor]]:
        """The pass's result on ShardTensors, or `_NEEDS_MEMORY`, and what its Triton kernels have gathered."""
        # Both runs of a selective checkpoint must call the same ops, also those of an attempt that fails.
        if self.on_purpose or (self.needs_memory.get(which) and not in_selective_checkpoint()):
            return _NEEDS_MEMORY, []
        attempt = Attempt(self.name, given, thorough=which not in self.needs_memory and not is_pretended())
        try:
            with attempt, running(attempt):
                result = run()
        except Exception as error:
            if not asks_for_memory(error):
                raise
            result = _NEEDS_MEMORY
        if result is _NEEDS_MEMORY:
            attempt.undo()
        # A call on deferred tensors alone says nothing of others, and one rank may make it alone.
        if result is not _NEEDS_MEMORY or which == "backward" or ShardTensor in map(type, given):
            self.needs_memory[which] = result is _NEEDS_MEMORY
        return result, attempt.gathered

    def _names(self, count: int) -> list[str]:
        """Those of forward's first `count` arguments, without `ctx`."""
        parameters = list(inspect.signature(self.function.forward).parameters.values())
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = names[self.takes_context :]
        return [*names, *(f"args{i}" for i in range(count - len(names)))][:count]

    def _warn(self, call: _Call, gathered: dict[str, Any], written: list[int]) -> None:
        names = self._names(max(call.arguments, default=0) + 1)
        arguments = {names[i]: dims for i, dims in call.arguments.items()}
        advice = advice_for(self.name, arguments, call.results, [names[i] for i in written])
        announce(self.name, gathered.items(), advice=advice)


def _call_of(args: Sequence[Any], result: Any, was_whole: bool) -> _Call:
    arguments = {i: Dims.of(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
    return _Call(arguments, [Dims.of(y) for y in leaves_of(result)], was_whole)


def _numbered(tensors: list[Tensor]) -> dict[str, Any]:
    return {f"tensor {i}": x for i, x in enumerate(x for x in tensors if type(x) is ShardTensor)}


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """A checkpoint gives its tensors once, although backward may have to be repeated."""
    if _SAVED not in vars(ctx):
        return unpack_saved(ctx)
    if vars(ctx)[_SAVED] is None:
        vars(ctx)[_SAVED] = unpack_saved(ctx)
        if RUNNING.attempt is not None:
            RUNNING.attempt.watch(vars(ctx)[_SAVED])
    return vars(ctx)[_SAVED]  # type: ignore[no-any-return]


def _as_autograd_sees(ctx: Any, result: Any, inputs: list[Tensor], originals: dict[Tensor, Tensor]) -> Any:
    """Forward's result, split again. In it and in `ctx`, each argument takes the place of its copy."""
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
    return mapped(lambda y, _: seen[y], result)
