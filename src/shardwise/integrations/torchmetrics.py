"""This module makes metrics count each replica once, without comparing the states of its ranks first."""

from typing import Any, TypeVar

from torch import Tensor, nn
from torchmetrics import Metric

from shardwise._runtime.start import mesh_for
from shardwise.integrations._metrics import from_replicas, gathers_masks

__all__ = ["count_once"]

Module = TypeVar("Module", bound=nn.Module)


def count_once(module: Module) -> Module:
    """Make a metric, or all metrics in a module, combine the states of replicas and not of ranks. Return `module`.

    After `init`, a metric does that by itself if the ranks of each replica hold the same state. This makes it do so
    always. The replicas lie along the dims of `init`'s mesh that do not split inputs. The trainers' classes call this
    on their models. A metric that has a `process_group` or a `dist_sync_fn` of its own is left alone.
    """
    for metric in module.modules():
        if not isinstance(metric, Metric) or gathers_masks(metric):
            continue
        if metric.process_group is None and metric.dist_sync_fn is None:
            metric.dist_sync_fn = _gather_from_replicas  # unlike a process group, a function can be pickled
    return module


def _gather_from_replicas(state: Tensor, group: Any = None) -> list[Tensor]:
    return from_replicas(mesh_for("A metric", None), state)
