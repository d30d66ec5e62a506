"""This module runs a kernel on whole tensors, where it has no rule that fits or the user asks for that.

It also words the warning about the gather, which suggests a rule, and handles Triton launches on ShardTensors.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._api.kernels.copies import WholeArguments, root_of, split_again, view_like, whole_copies, write_back
from shardwise._api.local_map import set_deferral_layout
from shardwise._compile.higher_order import RULES
from shardwise._dispatch.call import ArgumentSlot, Operand
from shardwise._dispatch.gather import ExternalCall, gather_warning
from shardwise._graph.library import graph_call
from shardwise._tensor.backward import function_inputs, keep_gradients_plain
from shardwise._tensor.core import CALL_THROUGH_CLASS, ShardTensor
from shardwise._tensor.deferred import as_ordinary
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.scope import SCOPE
from shardwise._torch.functions import in_function_forward
from shardwise._torch.higher_order import TRITON_LAUNCH, triton_kernel_at, triton_kernel_wrapper_mutation
from shardwise._torch.patches import APPLY_IS_PYTHON

_LABELS = "nmkjih"


class TensorSummary(NamedTuple):
    """This is what a suggested rule needs to know of a tensor. Unlike the tensor, it can be kept until backward."""

    shape: Sequence[int]
    split_dims: Sequence[int]
    is_weight: bool

    @classmethod
    def of(cls, x: Tensor) -> "TensorSummary":
        return cls(x.shape, x._spec.split_dims if type(x) is ShardTensor else (), isinstance(x, nn.Parameter))


def warn_of_gather(kernel: str, tensors: Iterable[tuple[str, Any]], reason: str = "", advice: str = "") -> None:
    """Warn that a kernel gathers its named `tensors`. Pass one of the two texts that `ExternalCall` takes."""
    split = [(name, x) for name, x in tensors if type(x) is ShardTensor and x._spec.layout.splits]
    if split:
        operands = [Operand(name, ArgumentSlot(name), x, x._spec.layout) for name, x in split]
        gather_warning(ExternalCall(kernel, split[0][1]._spec.traced, reason, advice), operands)()


def suggest_rule(
    name: str, arguments: Mapping[str, TensorSummary], results: Sequence[TensorSummary], written: Sequence[str]
) -> str:
    """Return the end of the warning, with a rule that fits the call's shapes.

    The first split argument's split dims get labels, as do dims of their sizes elsewhere.
    """
    on_purpose = f"To gather on purpose, without this warning, add shardwise.rule({name})."
    lead = next((x for x in arguments.values() if x.split_dims), None)
    if lead is None:
        return f"because it takes their memory and has no rule. {on_purpose}"
    inputs = ", ".join(f"{key}: {_suggested_entry(x, lead)}".rstrip() for key, x in arguments.items())
    outputs = [_suggested_entry(x, lead) for x in results]
    labels = _LABELS[: len(lead.split_dims)]
    options = f', written="{" ".join(written)}"' if written else ""
    missing = " ".join(label for label in labels if any(label not in entry.split() for entry in outputs))
    sums = f' Add summed="{missing}" if results are sums over that, or mean= and count= for averages.' * bool(missing)
    return (
        f"because it takes their memory and has no rule. If it treats the positions along {' and '.join(labels)} "
        f"independently, this line runs it on the pieces:\n"
        f'    shardwise.rule({name}, "{inputs} -> {", ".join(outputs)}"{options})\n'
        f"Test the rule with shardwise.testing.check_rule.{sums} {on_purpose}"
    )


def _suggested_entry(x: TensorSummary, lead: TensorSummary) -> str:
    words = ["_"] * len(x.shape)
    for label, dim in zip(_LABELS, lead.split_dims if x.split_dims or not x.is_weight else (), strict=False):
        fitting = [d for d, size in enumerate(x.shape) if size == lead.shape[dim] and words[d] == "_"]
        if fitting:
            words[min(fitting, key=lambda d: (d not in x.split_dims, d != dim))] = label
    return " ".join(words)


def run_whole(kernel: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a kernel on whole copies, and split its result like its arguments. Its writes reach the pieces."""
    # Dynamo cannot resume inside a loop. So at a graph break in the kernel, the copies are made by eager code, which
    # sees writes through their addresses.
    for _ in range(1):
        by_position: dict[Any, Any] = dict(enumerate(args))
        whole = WholeArguments({**by_position, **kwargs})
        like = set_deferral_layout(None)  # the kernel needs memory, so nothing that it makes is deferred
        try:
            result = kernel(*[whole.values[i] for i in range(len(args))], **{key: whole.values[key] for key in kwargs})
        finally:
            set_deferral_layout(like)
        whole.carry_changes()
    return whole.as_split(result)


@graph_call
def warn_rule_unused(kernel: str, tensors: Sequence[tuple[str, Tensor]], reason: str) -> None:
    """Warn that the named `tensors` are gathered, although the kernel has a rule."""
    warn_of_gather(kernel, tensors, reason=f"because {reason}")


def enter_whole(kernel: str, names: Sequence[str], reason: str, tensors: list[Tensor]) -> list[Tensor]:
    """Do the first half of `run_whole`, with a warning, for a call that turns out not to fit its rule."""
    warn_rule_unused(kernel, list(zip(names, tensors, strict=True)), reason)
    distinct = list(dict.fromkeys(tensors))
    copy_of = dict(zip(distinct, whole_copies(distinct), strict=True))
    return [copy_of[x] for x in tensors]


def leave_whole(tensors: list[Tensor], copies: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """Do the second half of `run_whole`. A result that is one of the copies becomes its argument again."""
    write_back(tensors, copies)
    original_of = {copy: x for x, copy in zip(tensors, copies, strict=True) if type(x) is ShardTensor}
    return [original_of[y] if y in original_of else split_again(y, tensors) for y in results]


_ADVICE = (
    "because it takes their memory and has no rule. Name the function or autograd Function that launches it: "
    "shardwise.rule(function, dims) runs that on the pieces, and shardwise.rule(function) gathers on purpose."
)
_UNSEEN_ADVICE = (
    f"because it takes their memory, and shardwise has not seen its Function being applied. {CALL_THROUGH_CLASS}"
)


def launch_whole(kernel: Any, launch: Callable[[dict[str, Any]], Any], arguments: Mapping[str, Any]) -> Any:
    """Launch a Triton kernel on whole copies of its `arguments`, and carry its writes back to the pieces.

    The caller has already read the strides, and a kernel may reach beyond a view. So the view's base is gathered.
    """
    if SCOPE.attempt is None:
        is_unseen = in_function_forward() and not (APPLY_IS_PYTHON or torch.compiler.is_compiling())
        advice = _UNSEEN_ADVICE if is_unseen else _ADVICE
        warn_of_gather(f"The Triton kernel {_triton_name(kernel)}", arguments.items(), advice=advice)
    elif not SCOPE.attempt.gathered:  # the Function warns, once it is known what it returns
        SCOPE.attempt.gathered = leaves_of(arguments, ShardTensor)
    if in_function_forward():  # it may call no op, which would see to this
        keep_gradients_plain(function_inputs())
    with torch.no_grad():
        roots: list[Tensor] = list(dict.fromkeys(map(root_of, leaves_of(arguments, ShardTensor))))
        copies = whole_copies(roots, same_strides=True)
        copy_of = dict(zip(roots, copies, strict=True))

        def whole(x: Tensor, _: Any) -> Tensor:
            return view_like(x, root_of(x), copy_of[root_of(x)]) if type(x) is ShardTensor else as_ordinary(x)

        result = launch(map_leaves(whole, dict(arguments)))
        write_back(roots, copies)
    return result


def _triton_name(kernel: Any) -> str:
    """Return the name of the Python function under a Triton kernel and any autotuner or heuristics round it."""
    return _triton_name(kernel.fn) if hasattr(kernel, "fn") else kernel.__name__


def _launch_in_graph(*, kwargs: dict[str, Any], **options: Any) -> None:
    launch_whole(
        triton_kernel_at(options), lambda whole: triton_kernel_wrapper_mutation(kwargs=whole, **options), kwargs
    )


RULES[TRITON_LAUNCH] = _launch_in_graph
