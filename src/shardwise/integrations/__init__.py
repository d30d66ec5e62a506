"""This package connects shardwise to other libraries: trainers, metrics, and libraries of kernels.

A trainer takes each process for a replica with samples of its own. With shardwise a replica is several ranks that share
each sample, so the classes here make samplers, gathers, schedulers and metrics count replicas. `accelerate`,
`transformers`, `trl`, `lightning`, `fabric` and `torchmetrics` are public. Each imports its library, so import only the
one that you need. `_replicas`, `_prepared` and `_strategy` hold what they share.

`kernels` and `_metrics` are loaded with shardwise itself. They import no library, and take effect when the program
imports one.
"""
