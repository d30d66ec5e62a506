"""An inner tensor without storage, whose shape holds the pieces' sizes, as symbols for a compiled graph."""

import torch
from torch import Tensor

from shardwise._layout.formulas import is_keyed
from shardwise._layout.layout import StaticSplit
from shardwise._layout.sizes import independent_sizes
from shardwise._tensor.spec import Spec
from shardwise._torch.tracing import mode_for, reproxied

SIZE_BIAS = 2
"""Added to carried numbers, so that Dynamo, which specialises on sizes 0 and 1, never sees those."""


def size_tensor_of(spec: Spec, local: Tensor) -> Tensor:
    layout, numbers = spec.graph_layout, [spec.offset]
    for split in layout.splits:
        if type(split.sizes) is tuple and layout.plain_split(split.dim):
            numbers += independent_sizes(split.sizes, layout.mesh.index(split.axes))
        else:
            numbers += [n + sign_bias(split.static) for n in split.flat_sizes]
    shape = (0, *(reproxied(n) + SIZE_BIAS for n in numbers))
    with torch.inference_mode(local.is_inference()), mode_for(local):
        # Dense strides would overflow.
        return local.new_empty_strided(shape, (0,) * len(shape), dtype=torch.uint8, device="cpu")


def sign_bias(form: StaticSplit) -> int:
    """The terms of a formula may be negative, which a size cannot be. An input has none such."""
    return 0 if type(form[3]) is int or is_keyed(form[3]) else 1 << 40
