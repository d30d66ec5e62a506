"""This module has the rule `attention=`, and what it shares with the table of flash-attn. Dynamo traces this file."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.local_map import set_deferral_layout
from shardwise._dispatch.pattern import Pattern
from shardwise._graph.library import graph_call
from shardwise._ops.attention.blockwise import AttentionConfig
from shardwise._ops.attention.external_kernels import (
    AutogradKernel,
    attend_with_kernel,
    from_whole_sequences,
    to_whole_sequences,
    validated_kernel,
)
from shardwise._ops.attention.kernels import KernelOptions
from shardwise._ops.attention.masks import Unmasked
from shardwise._plan_seam import implementation_of
from shardwise._tensor.core import ShardTensor

_CAUSAL = "causal", "is_causal"


def without_deferral(handler: Callable[..., Any], *args: Any) -> Any:
    """Call a handler that runs a kernel by itself. The kernel needs memory, so nothing that it makes is deferred."""
    like = set_deferral_layout(None)
    try:
        return handler(*args)
    finally:
        set_deferral_layout(like)


def are_attention_operands(q: Tensor, k: Tensor, v: Tensor, token: int) -> bool:
    """Tell whether q, k and v fit together, none is empty and one is split. Their tokens are along the dim `token`."""
    if not any(isinstance(x, ShardTensor) for x in (q, k, v)) or not q.ndim == k.ndim == v.ndim:
        return False
    (*samples, heads, width), (*key_samples, key_heads, key_width) = (_sizes(x, token) for x in (q, k))
    fit = samples == key_samples and width == key_width and k.shape[:-1] == v.shape[:-1]
    return fit and q.numel() > 0 and v.numel() > 0 and heads % key_heads == 0 and q.dtype == k.dtype == v.dtype


def _sizes(x: Tensor, token: int) -> list[int]:
    """Return the sizes of all dims but that of the tokens."""
    return [*x.shape[:token], *x.shape[token + 1 :]]


class AttentionRule(KernelRule):
    """This rule runs a user's attention kernel after an exchange of heads, or in a ring.

    Calls that allow neither fall back to its labels, which need the tokens whole.
    """

    def __init__(self, dims: str, attention: str, *, whole: str, grouped: str, **options: Any) -> None:
        (inputs, outputs, names), tokens = Pattern(dims).alternatives[0], attention.split()
        self.fault, self.names, heads = "", names[:3], ""
        if len(inputs) < 3 or len(outputs) != 2 or len(tokens) != 2 or len(inputs[0]) not in (3, 4):
            self.fault = "needs two labels in `attention`, entries of 3 or 4 dims for q, k and v, and two results"
        elif tokens[0] not in inputs[0][:-1] or tokens[0] not in outputs[1] or "..." in inputs[0]:
            self.fault = f"needs {tokens[0]!r} before the width of q, and in the log-sum-exp, and no `...`"
        else:
            self.token, self.lse_token = inputs[0].index(tokens[0]), outputs[1].index(tokens[0])
            rows, batch = inputs[0][:-1], [label for label in inputs[0][:-1] if label != tokens[0]]
            keys, heads = [tokens[1] if label == tokens[0] else label for label in rows], batch[-1].strip("_")
            found = [inputs[1][:-1], inputs[2][:-1], outputs[0][:-1], [x for x in outputs[1] if x != tokens[0]]]
            if found != [keys, keys, rows, batch]:
                self.fault = f"needs the dims of k, v and the results in the order of q's, with {tokens[1]!r} for keys"
        super().__init__(dims, whole=f"{whole} {attention}", grouped=f"{grouped} {heads}", **options)

    def find_error(self, parameters: Sequence[str] | None, tensors: Sequence[str] | None) -> str:
        example = '"q: b h s _, k: b h t _, v: b h t _ -> b h s _, b h s", attention="s t"'
        return super().find_error(parameters, tensors) or (self.fault and f"{self.fault}. Write it as in {example}.")

    def run(self, call: KernelCall) -> Any:
        given = [name for name in (*call.kernel.parameters, *call.arguments) if isinstance(call.get(name), Tensor)]
        given = [name for name in dict.fromkeys(given) if name not in self.unread]
        names = [name or place for name, place in zip(self.names, given)]
        others = [value for name, value in call.arguments.items() if name not in names]
        if len(names) < 3 or set(names) != set(given) or not all(_is_constant(value) for value in others):
            return _run_by_labels(self, call, "it has an argument that is no constant, beside q, k and v")
        q, k, v = (call[name] for name in names)
        if q.ndim < max(3, self.token + 2) or q.ndim > 4 or not are_attention_operands(q, k, v, self.token):
            return call.run_with_rule(self)
        return without_deferral(_run_attention, self, call, names)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_constant(item) for item in value)
    return value is None or isinstance(value, (int, float, str, torch.dtype))


def _specialized(value: Any) -> Any:
    """Turn the numbers in a constant, which Dynamo may have made symbolic, into guarded plain ones."""
    if isinstance(value, tuple):
        return tuple([_specialized(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _run_by_labels(rule: AttentionRule, call: KernelCall, reason: str) -> Any:
    """Run a call that cannot go round a ring by the rule's labels.

    With one sample and one head it must gather, and the labels could not tell why. So the warning gives `reason`.
    """
    q = call.get(rule.names[0] or call.kernel.parameters[0])
    if isinstance(q, Tensor) and q.ndim > rule.token + 1 and all(n == 1 for n in _sizes(q, rule.token)[:-1]):
        return call.run_whole(f"it has no heads to exchange, and cannot run on blocks: {reason}")
    return call.run_with_rule(rule)


def _run_attention(rule: AttentionRule, call: KernelCall, names: list[str]) -> Any:
    (q, k, v), token = (call[name] for name in names), rule.token
    constants = tuple([(name, _specialized(value)) for name, value in call.arguments.items() if name not in names])
    causal = any(call.get(name) for name in _CAUSAL)
    if any("window" in name and value not in (None, -1, (-1, -1), (None, None)) for name, value in constants):
        return _run_by_labels(rule, call, "it has a window")
    if causal and q.shape[token] != k.shape[token]:
        return _run_by_labels(rule, call, "it is causal, with more or fewer queries than keys")
    if q.dtype is torch.float32 and torch.is_autocast_enabled(q.device.type):
        return _run_by_labels(rule, call, "it gets float32 under autocast")
    signature = tuple(call.kernel.positional), tuple(names), constants, q.ndim, token, rule.lse_token
    sizes = _specialized(tuple([tuple(_sizes(x, token)[-2:]) for x in (q, k, v)]))
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    number = _number_of(call.kernel.original, signature, sizes, q.dtype, q.device, causal, trains)
    if number < 0:
        return _run_by_labels(
            rule, call, "on random tokens, two blocks did not give the values and gradients of one call"
        )
    if pieces := to_whole_sequences(q, k, v, token, -1, [], []):
        out, lse = call.run(**{name: x.contiguous() for name, x in zip(names, pieces)})
        out, lse = from_whole_sequences(q, k, v, out, lse.movedim(rule.lse_token, -1), token, -1)
    else:
        out, lse = _in_tiles([q, k, v], number, token, causal)
    return out, lse.movedim(-1, rule.lse_token)


class _CallSignature(NamedTuple):
    """This records how the user's kernel is called, so that each tile can call it in the same way."""

    positional: tuple[str, ...]
    names: tuple[str, ...]
    """These are the parameter names of q, k and v."""
    constants: tuple[tuple[str, Any], ...]
    ndim: int
    token: int
    lse_token: int


def _on_tile(
    kernel: Callable[..., Any], signature: _CallSignature, q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Sequence[Tensor]:
    """Call the user's kernel on a tile, converting from and to the dims of an `AttentionKernel`."""
    arguments = {name: causal if name in _CAUSAL else value for name, value in signature.constants}
    for name, x in zip(signature.names, (q, k, v), strict=True):
        arguments[name] = (x[0] if signature.ndim == 3 else x).movedim(-2, signature.token).contiguous()
    out, lse = kernel(*[arguments.pop(name) for name in signature.positional], **arguments)
    found = out.movedim(signature.token, -2), lse.movedim(signature.lse_token, -1)
    return [x[None] for x in found] if signature.ndim == 3 else found


_VALIDATED: list[AutogradKernel] = []


@torch.compiler.assume_constant_result
def _number_of(kernel: Callable[..., Any], signature: tuple[Any, ...], *trial: Any) -> int:
    """Return the position in `_VALIDATED` of the kernel for such calls, or -1 if it has failed its trial."""
    return _cached_number(implementation_of(validated_kernel), kernel, signature, *trial)


@cache
def _cached_number(
    try_out: Callable[..., AutogradKernel | None], kernel: Callable[..., Any], signature: tuple[Any, ...], *trial: Any
) -> int:
    """Try a kernel once. `try_out` is in the key, since `shardwise.plan` has no values and accepts every kernel."""
    found = try_out(partial(_on_tile, kernel, _CallSignature(*signature)), *trial)
    if found is None:
        return -1
    _VALIDATED.append(found)
    return len(_VALIDATED) - 1


class _NumberedKernel(NamedTuple):
    """This names a kernel in `_VALIDATED` as plain data for a graph. Dynamo fills that list even on a cache hit."""

    number: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
        return _VALIDATED[self.number].forward(q, k, v, options)

    def backward(self, *arguments: Any) -> Sequence[Tensor]:
        return _VALIDATED[self.number].backward(*arguments)


@graph_call
def _in_tiles(operands: list[Tensor], number: int, token: int, causal: bool) -> list[Tensor]:
    config = AttentionConfig(Unmasked(), causal, None, (), kernel=_NumberedKernel(number))
    out, lse = attend_with_kernel(config, operands, [], None, token, -1, True)
    return [out, lse.to(_VALIDATED[number].lse_dtype)]
