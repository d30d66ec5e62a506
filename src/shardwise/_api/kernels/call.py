"""This module has an intercepted kernel with its rules, and one call of it, which is what a handler works with.

Dynamo traces this file, so it leaves all work on layouts to `pieces`.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._api.kernels import fallback, pieces
from shardwise._api.kernels.copies import has_wrapper
from shardwise._api.kernels.draws import random_state
from shardwise._api.kernels.planning import KernelPlan, plan_for
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.local_map import set_deferral_layout, tie_to_inputs
from shardwise._collectives.agreement import share_error
from shardwise._layout import MeshInfo
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.scope import SCOPE
from shardwise._torch.checkpoints import wrap_recomputations
from shardwise._torch.dynamo import never_compile
from shardwise._torch.patches import unseen_by_dynamo

Handler = Callable[["KernelCall"], Any]
"""A handler computes a call that has a ShardTensor argument, or returns NotImplemented to try the next entry."""
_SCALARS = bool, int, float, str, type(None), torch.dtype


class KernelEntry(NamedTuple):
    """An entry is one way to run a kernel on split tensors: a rule or a handler."""

    runner: KernelRule | Handler
    signature: tuple[str, ...] | None = None
    """These are the parameters that the kernel had when a table described it. None fits any call."""


class Kernel:
    """A kernel is a callable that shardwise intercepts. `original` is what it was before."""

    def __init__(
        self,
        name: str,
        original: Callable[..., Any],
        signature: inspect.Signature,
        tensors: Sequence[str] | None = None,
    ) -> None:
        parameters = signature.parameters.values()
        self.name, self.original = name, original
        self.parameters = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
        self.positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        self.tensors = tensors
        """These parameters take tensors. Only an op declares that."""
        self.written = ""
        """These are the parameters that an op declares that it writes to."""
        self.entries: list[KernelEntry] = []
        """The first entry that accepts a call runs it."""

    @unseen_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if has_split_tensor(args) or (kwargs and has_split_tensor(tuple(kwargs.values()))):
            return self.on_split_tensors(args, kwargs)
        if not torch.compiler.is_compiling() and SCOPE.in_model and has_wrapper((args, kwargs)):
            return fallback.run_whole(self.original, args, kwargs)  # deferred tensors get their memory
        return self.original(*args, **kwargs)

    @never_compile  # at a graph break in the kernel, the whole call runs eagerly
    def on_split_tensors(self, args: Sequence[Any], kwargs: dict[str, Any], default: Any = None) -> Any:
        """Run a call by the first entry that accepts it. If none does, return `default`, or else call the original."""
        call = KernelCall(self, args, kwargs)
        for runner, signature in self.entries:
            if signature is not None and (news := call.signature_mismatch(signature)):
                return call.run_whole(f"its signature differs in {news!r} from the one that shardwise has a rule for")
            if isinstance(runner, KernelRule):
                if runner.applies_to(call.arguments):
                    return runner.run(call)
            elif (result := runner(call)) is not NotImplemented:
                return result
        return self.original(*args, **kwargs) if default is None else default


@never_compile
def has_split_tensor(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if isinstance(value, ShardTensor):
                return True
        elif (isinstance(value, (tuple, list)) and has_split_tensor(value)) or (
            isinstance(value, dict) and has_split_tensor(tuple(value.values()))
        ):
            return True
    return False


class KernelCall:
    """This is one call of a kernel. `call["name"]` gives an argument, with the defaults filled in.

    The arguments in `*args` are named "args0", "args1" and so on. A handler usually ends with `run_with_rule` or
    `run_whole`.
    """

    def __init__(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        extra = [f"args{i}" for i in range(len(args) - len(kernel.positional))]
        self.kernel, self._by_position = kernel, [*kernel.positional[: len(args)], *extra]
        self._given = dict(zip(self._by_position, args))
        self._given.update({name: kwargs[name] for name in kernel.parameters if name in kwargs})
        self._given.update(kwargs)
        self.arguments = {**kernel.defaults, **self._given}

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    def with_arguments(self, **changes: Any) -> "KernelCall":
        """Return the same call with other values for some arguments."""
        given = {**self._given, **changes}
        keywords = {name: value for name, value in given.items() if name not in self._by_position}
        return KernelCall(self.kernel, [given[name] for name in self._by_position], keywords)

    def run(self, **changes: Any) -> Any:
        """Call the original kernel on the arguments as they are, but for `changes`."""
        given = {**self._given, **changes}
        keywords = {name: value for name, value in given.items() if name not in self._by_position}
        return self.kernel.original(*[given[name] for name in self._by_position], **keywords)

    def signature_mismatch(self, signature: Sequence[str]) -> str:
        """Return a parameter of `signature` that the kernel has lost, or a new one that this call sets, or else ""."""
        kernel = self.kernel
        for name in signature:
            if name not in kernel.parameters and not kernel.is_open:
                return name
        for name, value in self._given.items():
            if name not in signature and name in kernel.parameters and name != "self":
                is_default = name in kernel.defaults and isinstance(value, _SCALARS) and value == kernel.defaults[name]
                if not is_default:
                    return name
        return ""

    def run_with_rule(self, rule: KernelRule) -> Any:
        """Run the kernel on this rank's pieces, as `rule` says. If the rule does not fit, gather with a warning."""
        operands = _Operands(self, rule.unread, rule.named)
        if not has_split_tensor(operands.tensors):
            return self.run()
        halo = rule.widths(self.arguments)
        widths = [n for _, before, after in halo for n in (before, after)]
        request = self._request(rule, operands, tuple([label for label, _, _ in halo]))
        local, counts = pieces.enter(request, widths, operands.tensors), []
        if rule.count is not None:
            count = rule.count({**self.arguments, **operands.arguments(local)})
            counts = [count if isinstance(count, Tensor) else local[0].new_full((), count, dtype=torch.int64)]
            local = pieces.gate_by_count(local, counts[0])
        state = None if torch.compiler.is_compiling() else random_state(local[0].device)
        result = operands.run(local)
        if state is not None:
            pieces.require_no_draw(request, operands.tensors, state)
        items = list(result.values()) if isinstance(result, dict) else result
        items = items if isinstance(items, (tuple, list)) else [result]
        positions = tuple([i for i, item in enumerate(items) for _ in leaves_of(item)])
        outputs, has_when = leaves_of(result), len(rule.when) > 0
        joined = pieces.leave(request, widths, operands.tensors, local, outputs, positions, counts, has_when)
        return _replaced(result, joined)

    def plan(self, rule: KernelRule) -> tuple[KernelPlan, list[Tensor]]:
        """Return the plan and the operands for a rule without a halo, or raise `RuleDoesNotFit`."""
        operands = _Operands(self, rule.unread, rule.named)
        return plan_for(self._request(rule, operands, ()), operands.tensors), operands.tensors

    def _request(self, rule: KernelRule, operands: "_Operands", halo: tuple[str, ...]) -> tuple[Any, ...]:
        """Return the fields of this call's `PlanRequest`."""
        rule_labels = (*rule.rule_labels[:-1], f"{rule.rule_labels[-1]} {self.kernel.written}")
        broadcasts = rule.broadcasts or (self.kernel.tensors is not None and not self.kernel.written)  # as ops do
        return self.kernel.name, rule_labels, tuple(operands.names), operands.places(), halo, broadcasts

    def run_whole(self, reason: str = "") -> Any:
        """Run the kernel on whole tensors. The warning says "because `reason`", and without a reason there is none."""
        if reason:
            named = [(name, x) for name, value in self._given.items() for x in leaves_of(value)]
            fallback.warn_rule_unused(self.kernel.name, named, reason)
        keywords = {name: value for name, value in self._given.items() if name not in self._by_position}
        return fallback.run_whole(self.kernel.original, [self._given[name] for name in self._by_position], keywords)


WHOLE = KernelEntry(KernelCall.run_whole)
"""This is the entry of a kernel that the user has named to run on whole tensors."""


def _replaced(nest: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(nest, Tensor):
        return tensors[0]
    rest = iter(tensors)
    return map_leaves(lambda x, _: next(rest), nest)


class _Operands:
    """This collects a call's tensors: those in its arguments, and the weights and buffers of the modules among them."""

    def __init__(self, call: KernelCall, unread: Sequence[str], named: Sequence[str] = ()) -> None:
        self.call = call
        self.names: list[str] = []
        self.tensors: list[Tensor] = []
        self._counts: dict[str, int] = {}
        self._slots: list[tuple[dict[str, Any], str]] = []
        modules = []
        for name, value in call._given.items():
            is_known = name in (*call.kernel.parameters, *call._by_position, *named)
            if name in unread or ("**" in unread and not is_known):
                continue
            if isinstance(value, nn.Module):
                modules += list(value.named_modules(prefix=name))  # torch 2.11 traces no `+=` of a generator
            elif not isinstance(value, _SCALARS) and (leaves := leaves_of(value)):
                self._counts[name] = len(leaves)
                self.names += [name] * len(leaves)
                self.tensors += leaves
        for path, module in modules:
            for table in (module._parameters, module._buffers):
                for key, weight in table.items():
                    if weight is not None:
                        self.names.append(f"{path}.{key}")
                        self.tensors.append(weight)
                        self._slots.append((table, key))

    def places(self) -> tuple[str, ...]:
        """Return the arguments that the rule's unnamed entries stand for, with "" for each that is None."""
        kernel, arguments = self.call.kernel, self.call.arguments
        if kernel.tensors is not None:
            return tuple(kernel.tensors)
        names = [*kernel.parameters, *[name for name in self._counts if name not in kernel.parameters]]
        return tuple(
            [
                name if name in self._counts else ""
                for name in names
                if name in self._counts or arguments.get(name, 0) is None
            ]
        )

    def arguments(self, local: Sequence[Tensor]) -> dict[str, Any]:
        """Return the arguments that hold tensors, with the pieces `local` in their places."""
        found, start = {}, 0
        for name, count in self._counts.items():
            found[name] = _replaced(self.call[name], local[start : start + count])
            start += count
        return found

    def run(self, local: Sequence[Tensor]) -> Any:
        """Run the kernel on the pieces `local`. An error on this rank reaches the others."""
        first_weight = len(local) - len(self._slots)
        weights = [(table, key, piece) for (table, key), piece in zip(self._slots, local[first_weight:])]
        like = set_deferral_layout(None)  # the kernel needs memory, so nothing that it makes is deferred
        try:
            return _with_weights(weights, self.call.run, **self.arguments(local))
        except Exception as error:
            if not torch.compiler.is_compiling():  # it may depend on the values in this rank's piece
                share_error(next(x for x in self.tensors if type(x) is ShardTensor)._spec.layout.mesh, error)
            raise
        finally:
            set_deferral_layout(like)


def _with_weights(
    weights: list[tuple[dict[str, Any], str, Tensor]], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` while modules have these pieces as their weights, as will a checkpoint inside it in backward."""
    before, is_followed = [table[key] for table, key, _ in weights], not torch.compiler.is_compiling() and bool(weights)
    if is_followed:
        wrap_recomputations(_with_same_weights)
        outer, SCOPE.weights = SCOPE.weights, weights
    try:
        for table, key, piece in weights:
            table[key] = piece
        return function(*args, **kwargs)
    finally:
        for (table, key, piece), weight in zip(weights, before):
            if table[key] is piece:  # the module may have replaced a buffer
                table[key] = weight
        if is_followed:
            SCOPE.weights = outer


def _with_same_weights(recompute: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_with_weights, SCOPE.weights, recompute) if SCOPE.weights else recompute


def mesh_of(call: KernelCall) -> MeshInfo:
    """Return the mesh of the call's first split argument."""
    return next(x for x in leaves_of(list(call.arguments.values())) if type(x) is ShardTensor)._spec.layout.mesh


def run_on_pieces(call: KernelCall, **pieces: Any) -> Any:
    """Run the kernel with `pieces` in place of those arguments. An error on this rank reaches the others.

    This is for a handler that cuts the pieces itself, because the cuts depend on values.
    """
    like = set_deferral_layout(None)  # the kernel needs memory, so nothing that it makes is deferred
    try:
        result = call.run(**pieces)
    except Exception as error:
        share_error(mesh_of(call), error)
        raise
    finally:
        set_deferral_layout(like)
    return tie_to_pieces(result, pieces) if isinstance(result, Tensor) else result


def tie_to_pieces(result: Tensor, pieces: dict[str, Any]) -> Tensor:
    """Make the backward of `result` reach all `pieces`, as the peers' does, even if the kernel has read none."""
    tracked = [x for x in pieces.values() if isinstance(x, Tensor) and x.requires_grad]
    return tie_to_inputs([result], tracked, True)[0] if tracked and torch.is_grad_enabled() else result
