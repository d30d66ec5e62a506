"""This module makes the metrics of torchmetrics and MONAI count each sample once, with no call by the user.

A value that comes from a split tensor is already that of the whole sample, and every rank of the replica has a copy.
Both libraries then join the states of all ranks, and have no global setting for the group. So the method that does that
is wrapped when the library is imported. The library's own method still joins the states if the job has no default mesh,
if it has never had a ShardTensor, or if the ranks of a replica hold different states.
"""

import sys
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.kernels.intercept import when_imported
from shardwise._comm.backend import all_gather_object
from shardwise._comm.groups import mesh_info_of
from shardwise._runtime.replicas import replica_axes
from shardwise._runtime.start import default_mesh
from shardwise._tensor.conversions import full
from shardwise._tensor.nests import leaves_of
from shardwise._tensor.spec import has_made_a_spec
from shardwise._tensor.subclasses import strip_subclass


def from_replicas(split: DeviceMesh, state: Tensor, group: Any = None) -> list[Tensor]:
    """Return each replica's `state`, whole and on this rank's device, as a `dist_sync_fn` of torchmetrics does."""
    mesh, axes, state = mesh_info_of(split._get_root_mesh()), replica_axes(split), full(state)
    if mesh.count(axes) == 1:
        return [state]
    by_rank = dict(zip(mesh.ranks, all_gather_object(mesh, _on_host(state)), strict=True))
    return [by_rank[mesh.rank_at(place)].to(state.device) for place in mesh.along(axes)]


def _on_host(state: Tensor) -> Tensor:
    """Return a copy of `state` on the CPU. A view would be pickled with all of its storage."""
    return strip_subclass(full(state).detach()).to("cpu", copy=True)


def _are_copies(split: DeviceMesh, states: Sequence[Tensor]) -> bool:
    """Return whether, in every replica, all ranks hold the same states. All ranks get the same answer."""
    own = [_on_host(state) for state in states]
    first = all_gather_object(mesh_info_of(split), own)[0]
    is_copy = has_made_a_spec() and len(own) == len(first) and all(map(_are_alike, own, first))
    return all(all_gather_object(mesh_info_of(split._get_root_mesh()), is_copy))


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Return whether two states are equal up to rounding, since each GPU may have computed a float for itself.

    Unlike a `Fingerprint`, this compares every element: states that differ in a single count are not copies.
    """
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    largest = b.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(a, b, rtol=1e-4, atol=1e-7 * largest, equal_nan=True)


def gathers_masks(metric: Any) -> bool:
    """Return whether this is torchmetrics' `MeanAveragePrecision` of masks, which gathers those from every rank.

    Its labels must then come from every rank too, or they would go with the masks of other images.
    """
    return "segm" in getattr(metric, "iou_type", ())


def _wrap_torchmetrics(base: Any) -> None:
    sync, from_ranks = base._sync_dist, sys.modules[base.__module__].gather_all_tensors

    @wraps(sync)
    def sync_once(metric: Any, dist_sync_fn: Any = from_ranks, process_group: Any = None, **kwargs: Any) -> None:
        split = default_mesh()
        is_default = dist_sync_fn is from_ranks and process_group is None and metric.process_group is None
        is_ours = is_default and not gathers_masks(metric)
        if is_ours and split is not None and split.size() > 1 and _are_copies(split, leaves_of(metric.metric_state)):
            dist_sync_fn = partial(from_replicas, split)
        sync(metric, dist_sync_fn, process_group, **kwargs)

    base._sync_dist = sync_once


def _wrap_monai(base: Any) -> None:
    sync = base._sync

    @wraps(sync)
    def sync_once(metric: Any, *args: Any, **kwargs: Any) -> None:
        split = default_mesh()
        if split is not None and split.size() > 1 and not metric._synced and metric._buffers is not None:
            buffers = [full(torch.stack(cases)) for cases in metric._buffers]
            if _are_copies(split, buffers):
                metric._synced_tensors, metric._synced = [torch.cat(from_replicas(split, x)) for x in buffers], True
        sync(metric, *args, **kwargs)

    base._sync = sync_once


when_imported("torchmetrics.metric:Metric", _wrap_torchmetrics)
when_imported("monai.metrics.metric:Cumulative", _wrap_monai)
