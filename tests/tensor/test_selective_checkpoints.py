"""A selective checkpoint sees the ops on pieces, and may keep any of their results. It must never keep a collective."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.compare import check, split
from tests.traffic import TRANSPORTS, transport

LAYERS = {
    "convolution": lambda x: F.conv2d(x, torch.ones(4, 4, 3, 3, dtype=x.dtype) / 9, padding=1),
    "sum": lambda x: x * x.sum(2, keepdim=True),
    "maximum": lambda x: x * x.amax(2, keepdim=True),
    "contraction": lambda x: x @ (x.mT @ x) / 9,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "ring attention": lambda x: F.scaled_dot_product_attention(x[:1, :1], x[:1, :1], x[:1, :1], is_causal=True),
    "roll": lambda x: x.roll(3, 2),
}


def keeps_every_result(context, op, *args, **kwargs):
    return CheckpointPolicy.PREFER_RECOMPUTE if op._schema.is_mutable or op.is_view else CheckpointPolicy.MUST_SAVE


def keeps_products(context, op, *args, **kwargs):
    is_product = any(word in op.name() for word in ("mm", "convolution", "scaled_dot_product"))
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


# The ring writes to its own sums, and torch refuses to keep a result that is written to.
CASES = [(keeps_every_result, name) for name in LAYERS if name != "ring attention"]
CASES += [(keeps_products, name) for name in ("contraction", "attention", "ring attention")]


@pytest.mark.mesh(2, timeout=40)
@pytest.mark.parametrize("how", TRANSPORTS)
@pytest.mark.parametrize(("policy", "name"), CASES)
def test_a_layer_that_communicates_is_right_under_a_policy(mesh, policy, name, how):
    def layer(x):
        return LAYERS[name](x).sin()

    contexts = partial(create_selective_checkpoint_contexts, policy)
    x = torch.randn(2, 4, 12, 6).double().requires_grad_()
    with transport(how):
        check(
            layer,
            [x],
            [split(x, mesh, 2, "chunk")],
            run=partial(checkpoint, layer, use_reentrant=False, context_fn=contexts),
        )
