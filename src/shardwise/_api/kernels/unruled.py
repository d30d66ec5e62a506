"""An autograd Function without a rule. Each of its passes runs on ShardTensors, unless that needs their memory.

Autograd sees the Function's own arguments and results in either case. So what it saves of those stays split until
backward, and a write in backward reaches them too.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from shardwise._api.kernels.advice import Dims, advice_for, announce
from shardwise._api.kernels.attempts import Attempt, asks_for_memory
from shardwise._api.kernels.copies import WRAPPERS, WholeArguments, split_again, tensors_in
from shardwise._comm.observers import is_pretended
from shardwise._tensor.backward import keep_gradients_plain
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.materialized import writes_to
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.scope import SCOPE
from shardwise._torch.checkpoints import in_selective_checkpoint
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import (
    backward_name,
    forward_takes_context,
    node_type,
    replace_noted_tensors,
    unpack_saved,
)
from shardwise._torch.tensors import storage_id

_SUBCLASS, _SAVED, _GRADS = (f"_shardwise_{name}" for name in ("subclass", "saved", "grads"))
_NEEDS_MEMORY = object()


def for_shard_tensors(function: type[Function], on_purpose: bool) -> type[Function]:
    """The subclass to apply in the place of `function` if an argument is split or deferred.

    With `on_purpose`, both passes run on whole tensors from the start, and nothing warns.
    """
    name = f"{_SUBCLASS}_{on_purpose}"
    if name not in vars(function):
        setattr(function, name, _Passes(function, on_purpose).subclass())
    return vars(function)[name]


class _Passes:
    """The forward and the backward of one Function, and what has been learned of each."""

    def __init__(self, function: type[Function], on_purpose: bool) -> None:
        self.function, self.name, self.takes_context = function, function.__name__, forward_takes_context(function)
        self.on_purpose = on_purpose
        self.needs_memory = {"forward": True, "backward": True} if on_purpose else {}
        """For each pass that has run."""
        self.user_backward = getattr(function, backward_name(function))
        self.arguments: dict[int, Dims] = {}
        self.results: list[Dims] = []
        """Those of one call of forward, for the warning. Backward may be the first to gather."""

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
        counts = {i: writes_to(x) for i, x in enumerate(args) if type(x) is ShardTensor}
        others = [x for value in args for x in (value.buffers() if isinstance(value, nn.Module) else [value])]
        result, gathered = self._attempt("forward", partial(run, *args), tensors, others)
        originals = {}
        if result is _NEEDS_MEMORY:
            whole = WholeArguments(dict(enumerate(args)))
            result, gathered, originals = run(*whole.values.values()), tensors, whole.original_of
            whole.carry_changes()
        if gathered or (counts and not self.arguments):
            self.arguments = {i: Dims.of(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
            self.results = [Dims.of(y) for y in leaves_of(result)]
        if gathered and not self.on_purpose:
            own = {name: x for name, x in zip(self._names(len(args)), args) if any(x is y for y in gathered)}
            written = [i for i, count in counts.items() if writes_to(args[i]) != count]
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
        """The pass's result on ShardTensors, or `_NEEDS_MEMORY`, and what its Triton kernels have gathered.

        `given` has the containers and the buffers of modules, which the pass may change beside its `tensors`.
        """
        # Both runs of a selective checkpoint must call the same ops, also those of an attempt that fails.
        is_known = self.needs_memory.get(which) or self.needs_memory.get("forward")
        if self.on_purpose or (is_known and not in_selective_checkpoint()):
            return _NEEDS_MEMORY, []
        watched = {id(x): x for x in (*tensors, *given)}.values()
        attempt = Attempt(self.name, watched, thorough=which not in self.needs_memory and not is_pretended())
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
        """Those of forward's first `count` arguments, without `ctx`."""
        parameters = list(inspect.signature(self.function.forward).parameters.values())
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = names[self.takes_context :]
        return [*names, *(f"args{i}" for i in range(count - len(names)))][:count]

    def _warn(self, gathered: dict[str, Any], written: list[int]) -> None:
        names = self._names(max(self.arguments, default=0) + 1)
        arguments = {names[i]: dims for i, dims in self.arguments.items()}
        advice = advice_for(self.name, arguments, self.results, [names[i] for i in written])
        announce(self.name, gathered.items(), advice=advice)


def _numbered(tensors: list[Tensor]) -> dict[str, Any]:
    return {f"tensor {i}": x for i, x in enumerate(x for x in tensors if type(x) is ShardTensor)}


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """A checkpoint gives its tensors once, although backward may have to be repeated."""
    if _SAVED not in vars(ctx):
        return unpack_saved(ctx)
    if vars(ctx)[_SAVED] is None:
        vars(ctx)[_SAVED] = unpack_saved(ctx)
        if SCOPE.attempt is not None:
            SCOPE.attempt.watch(vars(ctx)[_SAVED])
    return vars(ctx)[_SAVED]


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
    return map_leaves(lambda y, _: seen[y], result)
