"""An inner tensor without storage, whose shape holds the pieces' sizes, as symbols for a compiled graph."""

import torch
from torch import Tensor

from shardwise._layout.formulas import is_tabled
from shardwise._layout.layout import SplitForm
from shardwise._layout.sizes import essential
from shardwise._tensor.spec import Spec
from shardwise._torch.tracing import mode_for, reproxied

BIAS = 2
"""Added to carried numbers, so that Dynamo, which specialises on sizes 0 and 1, never sees those."""


def size_tensor_of(spec: Spec, local: Tensor) -> Tensor:
    layout, numbers = spec.carried, [spec.offset]
    for split in layout.splits:
        if type(split.sizes) is tuple and layout.plain_split(split.dim):
            numbers += essential(split.sizes, layout.mesh.index(split.axes))
        else:
            numbers += [n + sign_bias(split.form) for n in split.numbers]
    shape = (0, *(reproxied(n) + BIAS for n in numbers))
    with torch.inference_mode(local.is_inference()), mode_for(local):
        # Dense strides would overflow.
        return local.new_empty_strided(shape, (0,) * len(shape), dtype=torch.uint8, device="cpu")


def sign_bias(form: SplitForm) -> int:
    """The terms of a formula may be negative, which a size cannot be. An input has none such."""
    return 0 if type(form[3]) is int or is_tabled(form[3]) else 1 << 40
