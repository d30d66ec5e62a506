"""Tensor parallelism for `nn.Linear` and `nn.Embedding`, with the arguments of `torch.distributed.tensor.parallel`.

A style turns a layer's weights into ShardTensors, and says how its input and output are split. The layer's own
`forward` then runs as any other code on split tensors does, so the pieces may be uneven.
"""

from shardwise.parallel._styles import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

__all__ = [
    "ColwiseParallel",
    "PrepareModuleInput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "parallelize_module",
]
