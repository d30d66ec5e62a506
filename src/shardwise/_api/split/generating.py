"""Runs text generation in a split model. The prompt and the KV cache are split, and all else is small and plain.

A *decoding step* is a call of the model on a few new tokens. Splitting those would leave the work to one rank, and
cost several collectives in each layer. So every rank runs the step on plain tensors, and only attention communicates.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.backend import all_gather_object
from shardwise._graph.library import graph_call
from shardwise._layout import guessing
from shardwise._layout.arranging import also_over
from shardwise._ops.random.keys import default_generator, exact_random
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.placements import Dim
from shardwise._tensor.scope import SCOPE

STEP_TOKENS = 32
"""After the prompt, a call on up to so many tokens is a decoding step. Assisted decoding checks several at once."""

_TOKEN_DTYPES = torch.int64, torch.int32, torch.bool


@dataclass
class Generation:
    """A call of Transformers' `generate`. Its own code has plain tokens, which are split as they enter the model."""

    prompt: ShardTensor
    has_begun: bool = False
    """Whether the model has been called."""

    def is_step(self, tokens: Tensor) -> bool:
        """Return whether a call of the model on `tokens` is a decoding step."""
        return self.has_begun and tokens.shape[-1] <= STEP_TOKENS

    def split_as_prompt(self, tokens: Tensor) -> Tensor:
        """Split `tokens` with the cuts of the caller's prompt. A part of it, such as a later turn, is cut evenly."""
        if tokens.ndim != self.prompt.ndim:
            return tokens
        layout = like = self.prompt._spec.layout.reduced
        if any(tokens.shape[dim] != self.prompt.shape[dim] for dim in like.split_dims):
            layout = like.mesh.whole
            for split in like.splits:
                layout = also_over(layout, split.dim, tokens.shape[split.dim], split.axes)
        return redistributed(tokens, layout)


def are_tokens(x: Any) -> bool:
    """Return whether `x` may be token ids, or their positions or padding mask."""
    return isinstance(x, Tensor) and x.dtype in _TOKEN_DTYPES and 1 <= x.ndim <= 2


def is_one_token(first: Any, dim: Dim, arguments: Mapping[Any, Any]) -> bool:
    """Return whether a call without gradients is a decoding step. Its `first` tensor would be split along `dim`."""
    dims = dim if isinstance(dim, tuple) else (dim,)
    if not (are_tokens(first) and first.ndim == 2 and (1 in dims or -1 in dims)):
        return False
    return first.shape[1] == 1 and not any(
        _is_large_input(x, name) for name, value in arguments.items() for x in leaves_of(value)
    )


def _is_large_input(x: Tensor, name: int | str) -> bool:
    """Return whether `x` is an input such as an image or a long text, beside which one integer is a label, not a token.

    All that is large in a decoding step is its split cache and its padding mask.
    """
    is_of_a_step = isinstance(x, ShardTensor) if x.is_floating_point() else isinstance(name, str) and "mask" in name
    return not is_of_a_step and x.numel() * x.element_size() >= guessing.LARGE


@graph_call
def with_whole_tokens(x: Tensor) -> Tensor:
    return whole(x) if are_tokens(x) else x


def run_generate(generate: Callable[..., Any], prompt: ShardTensor | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `generate`, and give its tokens whole to the tokenizer. With a `prompt`, it runs as a `Generation`."""
    with exact_random():  # tokens are few, so they are drawn as in one process
        if prompt is None:
            result = generate(*args, **kwargs)
        else:
            args, kwargs = map_leaves(lambda x, _: with_whole_tokens(x), (args, kwargs), None, ShardTensor)
            with _shared_random_state(prompt), generation_scope(Generation(prompt), False):
                result = generate(*args, **kwargs)
    return map_leaves(lambda x, _: x if x.is_floating_point() else whole(x), result, None, ShardTensor)


def with_whole_logits(result: Any) -> Any:
    """Gather the logits in `result` if they are few.

    The last rank has those of the prompt's last token, from which all ranks are to choose the next.
    """
    logits = getattr(result, "logits", None)
    if type(logits) is ShardTensor and logits.ndim == 3 and logits.shape[1] <= STEP_TOKENS:
        result.logits = whole(logits)
    return result


@contextmanager
def generation_scope(generation: Generation | None, is_step: bool) -> Iterator[None]:
    """Enter the context of `generate`'s own code, or without a `generation`, that of one call of the model."""
    before = SCOPE.generation, SCOPE.is_decoding
    SCOPE.generation, SCOPE.is_decoding = generation, is_step
    try:
        yield
    finally:
        SCOPE.generation, SCOPE.is_decoding = before


@contextmanager
def _shared_random_state(prompt: ShardTensor) -> Iterator[None]:
    """Within this context, every rank draws the random numbers of the first, so that all sample the same tokens."""
    mesh, generator = prompt._spec.layout.mesh, default_generator(prompt.device)
    own = generator.get_state()
    first = all_gather_object(mesh, None if mesh.index(mesh.axes) else own)[0]
    if first is None or torch.equal(first, own):  # a fake process group brings nothing
        yield
        return
    generator.set_state(first)
    try:
        yield
    finally:
        generator.set_state(own)
