"""Tensor parallelism for `nn.Linear` and `nn.Embedding`, with the arguments of `torch.distributed.tensor.parallel`."""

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
