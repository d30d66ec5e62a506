"""`shardwise.rule` gives a user's kernel a sharding rule. `kernels` describes how a call then runs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from shardwise._api.kernels.attention import AttentionRule
from shardwise._api.kernels.call import WHOLE, KernelEntry
from shardwise._api.kernels.intercept import intercept, intercept_op, when_imported
from shardwise._api.kernels.paddings import PaddingRule
from shardwise._api.kernels.rules import KernelRule, Widths
from shardwise._api.split.models import run_module_whole
from shardwise._compile.caching import USER_RULES
from shardwise._errors import ShardError
from shardwise._torch.dispatcher import OpOverload

RULE_CALLS: list[tuple[Any, KernelRule | None]] = []
"""This lists the target and the rule of each call of `rule`, for `testing` to repeat on its ranks."""


def rule(
    op: Any,
    dims: str | None = None,
    *,
    summed: str = "",
    whole: str = "",
    added: str = "",
    grouped: str = "",
    written: str = "",
    unread: str = "",
    halo: Widths | Callable[..., Widths] | None = None,
    mean: str = "",
    count: Callable[..., Any] | None = None,
    when: Mapping[str, Any] | None = None,
    attention: str = "",
    pads: bool = False,
) -> None:
    """Say how the dims of a kernel relate, so that it runs on each rank's pieces and does not gather.

    A later rule for the same calls replaces this one, in compiled functions too. Shardwise cannot tell whether a rule
    is true, so test it with `testing.check_rule`.

    Args:
        op: A custom op, an autograd Function, a Python function or a class of modules, or the name of one, such as
            "package.module:function". Without `dims`, it may also be a single module.
        dims: Labels for the dims of each tensor argument and result, as in "rows inner, inner cols -> rows cols". A
            label that every result has may be split, and `_` marks a dim that must be whole. An entry may name its
            argument, as in "weight: inner cols". Without `dims`, the kernel runs on whole tensors with no warning, and
            its results are split again.
        summed: The labels that the kernel sums over. They may be split too, and the ranks' results are then added.
        whole: The labels that may not be split, although the results have them.
        added: The arguments that the kernel adds to its sum, such as a bias. They count once, and not for each rank.
        grouped: The labels whose sizes may be multiples of each other, as with grouped heads or a broadcast size of 1.
        written: The arguments that the kernel writes to.
        unread: The tensor arguments that the kernel ignores. `**` stands for all those in its `**kwargs`.
        halo: By label, how many rows a row of the result reads before and after its own, as in `{"time": (3, 0)}`. It
            may also be a function that takes some of the kernel's arguments by name, and returns such a dict.
        mean: The labels that the kernel averages over. The ranks' results are weighted by their numbers of rows.
        count: A function that takes some of the kernel's arguments by name, and returns the number of items in that
            mean, if that is not the number of rows.
        when: The values of arguments to which the rule is limited, as in `{"reduction": "mean"}`. They may be numbers,
            strings, tuples, dtypes, members of an enum or None.
        attention: The labels of the queries' and the keys' tokens, as in "s t", for a kernel that takes q, k and v and
            returns attention and its log-sum-exp. It then runs after an exchange of heads, or in a ring.
        pads: Whether the kernel pads its one tensor with that tensor's own elements, along the dims that have `_`.
            Those may then be split too, and each call is one exchange of the borders.
    """
    labels = {"summed": summed, "whole": whole, "grouped": grouped, "mean": mean}
    names = {"added": added, "written": written, "unread": unread}
    if halo and not (callable(halo) or isinstance(halo, Mapping)):
        raise ShardError(f"rule got halo={halo!r} for {op!r}. Give the rows by label, as in halo={{'time': 1}}.")
    if dims is not None:
        kind: Callable[..., KernelRule] = PaddingRule if pads else KernelRule
        kind = partial(AttentionRule, attention=attention) if attention else kind
        new_rule = kind(dims, halo=halo, count=count, when=when, **labels, **names)
        new_rule.broadcasts = False
        add_rule(op, new_rule)
    elif any([*labels.values(), *names.values(), halo, count, when, attention, pads]):
        raise ShardError(f"rule got options for {op!r}, but no dims. Give dims, or no options to run it whole.")
    elif isinstance(op, nn.Module):
        run_module_whole(op)
    else:
        add_rule(op, None)


def add_rule(target: Any, new_rule: KernelRule | None) -> None:
    """Give `target` a rule, or with None have it run whole. A target given by name gets it when it is imported."""
    if isinstance(target, str) and ":" in target:
        _require_valid(new_rule, target, None, None)
        when_imported(target, partial(_put_first, new_rule))
    else:
        _put_first(new_rule, target)
    RULE_CALLS.append((target, new_rule))


def _put_first(new_rule: KernelRule | None, target: Any) -> None:
    """Put the rule before the kernel's other entries, in place of any earlier rule with the same `when`."""
    kernels = intercept(target)
    widest = max(kernels, key=lambda kernel: len(kernel.tensors or ()))
    _require_valid(new_rule, widest.name, None if widest.is_open else widest.parameters, widest.tensors)
    when = {} if new_rule is None else new_rule.when
    for kernel in kernels:
        kept = [e for e in kernel.entries if not (isinstance(e.runner, KernelRule) and e.runner.when == when)]
        kernel.entries = [WHOLE if new_rule is None else KernelEntry(new_rule), *kept]
        if isinstance(kernel.original, OpOverload):
            intercept_op(kernel.original, kernel)
    USER_RULES.set(dict(sorted({**USER_RULES.value, f"{widest.name} {when}": repr(new_rule)}.items())))


def _require_valid(new_rule: KernelRule | None, name: str, parameters: Any, tensors: Any) -> None:
    if new_rule is not None and (problem := new_rule.find_error(parameters, tensors)):
        raise ShardError(f"The rule {new_rule.rule_labels[0]!r} for {name} {problem}")
