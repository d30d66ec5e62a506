"""Metrics that count each sample once. By default torchmetrics adds up the states of all ranks, copies included."""

from typing import Any, TypeVar

from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from shardwise._api.replicas import replica_axes
from shardwise._api.start import mesh_for
from shardwise._compat.distributed import root_of
from shardwise._tensor.functions import full

__all__ = ["count_once"]

Module = TypeVar("Module", bound=nn.Module)


def count_once(module: Module) -> Module:
    """Make a metric, or all metrics in a module, combine the states of replicas and not of ranks. Returns `module`.

    The replicas lie along the dims of `init`'s mesh that do not split inputs. The trainers' classes call this on
    their models. A metric that has a `process_group` or a `dist_sync_fn` of its own is left alone.
    """
    for metric in module.modules():
        if isinstance(metric, Metric) and metric.process_group is None and metric.dist_sync_fn is None:
            metric.dist_sync_fn = _gather_from_replicas  # unlike a process group, a function can be pickled
    return module


def _gather_from_replicas(state: Tensor, group: Any = None) -> list[Tensor]:
    split = mesh_for("A metric", None)
    mesh, states = root_of(split), [full(state)]
    for axis in replica_axes(split):
        states = [found for own in states for found in gather_all_tensors(own, mesh.get_group(axis))]
    return states
