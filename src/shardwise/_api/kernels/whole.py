"""Running a kernel on whole tensors, where the user asks for that, or where its rule cannot be used."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise._api.kernels.advice import announce
from shardwise._api.kernels.copies import WholeArguments, split_again, whole_copies, write_back
from shardwise._api.local_map.wrapper import replace_like
from shardwise._graph.library import graph_call
from shardwise._tensor.core import ShardTensor


def run_whole(kernel: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The kernel's result, split like its arguments. Its writes reach the pieces."""
    # Dynamo cannot resume inside a loop. So at a graph break in the kernel, the copies are made by eager code, which
    # sees writes through their addresses.
    for _ in range(1):
        by_position: dict[Any, Any] = dict(enumerate(args))
        whole = WholeArguments({**by_position, **kwargs})
        like = replace_like(None)  # the kernel needs memory, so nothing that it makes is deferred
        try:
            result = kernel(*[whole.values[i] for i in range(len(args))], **{key: whole.values[key] for key in kwargs})
        finally:
            replace_like(like)
        whole.carry_changes()
    return whole.as_split(result)


@graph_call
def warn(kernel: str, tensors: Sequence[tuple[str, Tensor]], reason: str) -> None:
    """Announce that the named `tensors` are gathered, although the kernel has a rule."""
    announce(kernel, tensors, reason=f"because {reason}")


def enter(kernel: str, names: Sequence[str], reason: str, tensors: list[Tensor]) -> list[Tensor]:
    """The first half of `run_whole`, for a call that turns out not to fit its rule. It warns of the `reason`."""
    warn(kernel, list(zip(names, tensors, strict=True)), reason)
    distinct = list(dict.fromkeys(tensors))
    copy_of = dict(zip(distinct, whole_copies(distinct), strict=True))
    return [copy_of[x] for x in tensors]


def leave(tensors: list[Tensor], copies: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """The second half. A result that is a copy stands for its argument."""
    write_back(tensors, copies)
    original_of = {copy: x for x, copy in zip(tensors, copies, strict=True) if type(x) is ShardTensor}
    return [original_of[y] if y in original_of else split_again(y, tensors) for y in results]
