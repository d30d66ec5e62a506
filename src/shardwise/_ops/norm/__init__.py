"""This package has the normalisation layers. Along a split dim, only their statistics travel.

All norms share one algorithm, in `algorithm`: forward and backward are each a local step, a sum over ranks, and another
local step. The local steps exist in three forms with the same methods. `formula` defines them in ordinary ops,
`kernels` runs them on batch norm's fused kernels, and `cuda` improves on those with kernels that only CUDA has.

`layers` registers torch's norm ops with that algorithm, and `synced` the ops that `nn.SyncBatchNorm` calls.
"""
