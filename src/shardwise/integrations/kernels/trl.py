"""These rules cover TRL's LM head, which scores tokens in tiles of logits, and its other kernels that go by token."""

from typing import Any

from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler, register_rule
from shardwise._graph.library import graph_call
from shardwise._layout.guessing import balanced_layout
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed

TILE_TOKENS = 4096
"""TRL's tiles have this many rows if there are enough tokens, so those of a long input do not shrink with the piece."""
NARROWEST_TILE = 4096
"""The ranks share out the columns of such a tile down to this many, below which a product would leave a GPU idle."""

_HEAD = KernelRule(
    "hidden: n _, weight: _ _, bias: _, targets: n, support_ids: n _, score_ids: n _ -> n, n, n, n, n, n _"
)


@register_handler(
    "trl.kernels.chunked_logprob:ChunkedLogProbFunction",
    "hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs support_ids "
    "score_ids vocab_size",
)
def _lm_head(call: KernelCall) -> Any:
    hidden, columns = call["hidden"], call["chunk_size"]
    if isinstance(hidden, ShardTensor) and hidden.shape[0] > TILE_TOKENS:
        shared = max(columns * TILE_TOKENS // hidden.shape[0], columns // hidden.device_mesh.size())
        columns = min(columns, -(-shared // NARROWEST_TILE) * NARROWEST_TILE)
    return call.with_arguments(hidden=_balanced(hidden), chunk_size=columns).run_with_rule(_HEAD)


@graph_call
def _balanced(hidden: Tensor) -> Tensor:
    """Rebalance the tokens.

    On a GPU TRL passes only those that are scored, which after a long prompt a few ranks hold.
    """
    if type(hidden) is not ShardTensor or hidden._spec.traced or not hidden._spec.layout.on(0):
        return hidden
    layout = balanced_layout(hidden._spec.layout.reduced, (hidden.shape[0], 1), False)
    return redistributed(hidden, layout) if layout else hidden


register_rule(
    "trl.kernels.chunked_divergence:ChunkedDivergenceFunction",
    "student_hidden student_weight student_bias teacher_hidden teacher_weight teacher_bias beta temperature "
    "student_logit_scale student_final_logit_softcapping teacher_logit_scale teacher_final_logit_softcapping "
    "vocab_size",
    "student_hidden: n _, student_weight: _ _, student_bias: _, teacher_hidden: n _, teacher_weight: _ _, "
    "teacher_bias: _ -> n, n",
)
register_rule(
    "trl.kernels.logprob_entropy:_LogProbEntropyFunction",
    "logits index temperature row_mask",
    "logits: ... _, index: ..., row_mask: ... -> ..., ...",
)
