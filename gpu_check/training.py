"""What a job does round its layers: random draws, optimizers, moving data, and files."""

import copy
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Shard
from torch.testing import assert_close

import shardwise
from gpu_check.compare import autocast
from shardwise._ops import fusing
from shardwise.testing._splits import split


def _randn(mesh: DeviceMesh, precision: str, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(mesh.device_type, getattr(torch, precision))


def dropout(mesh: DeviceMesh, precision: str) -> None:
    ones = torch.ones(300, 200, device=mesh.device_type, dtype=getattr(torch, precision), requires_grad=True)
    found = []
    for kind in ("filled", "empty"):
        torch.manual_seed(0)
        x = split(ones, mesh, 0, kind)
        with autocast(mesh, precision), shardwise.no_gather():
            y = F.dropout(x, 0.5)
        y.sum().backward()
        found += [shardwise.full(y.detach()), shardwise.full(x.grad)]
    torch.manual_seed(0)
    with shardwise.exact_random():
        exact = shardwise.full(F.dropout(split(ones, mesh, 0), 0.5))
    torch.manual_seed(0)
    assert_close(exact, F.dropout(ones, 0.5))
    assert all(torch.equal(x, found[0]) for x in found), "the draw depends on the split, or backward has another"
    assert found[0].unique().tolist() == [0, 2] and abs(float(found[0].float().mean()) - 1) < 0.02


def fused_dropout(mesh: DeviceMesh, precision: str) -> None:
    """The compiler's kernel, which a large tensor takes on a GPU, draws what the unfused ops draw."""
    x, found = split(torch.ones(4, 600, 512, device=mesh.device_type, dtype=getattr(torch, precision)), mesh, 1), []
    for device_types in ({mesh.device_type}, set()):
        torch.manual_seed(0)
        with patch.object(fusing, "DEVICE_TYPES", device_types), warnings.catch_warnings():
            warnings.filterwarnings("error", "shardwise cannot compile")
            found.append(shardwise.full(F.dropout(x, 0.3)))
    assert torch.equal(*found), "the fused kernel draws other values"


def attention_dropout(mesh: DeviceMesh, precision: str) -> None:
    whole, found = _randn(mesh, "float32", 1, 2, 90, 16).requires_grad_(), []
    for kind in ("filled", "empty"):
        torch.manual_seed(0)
        x = split(whole, mesh, 2, kind)
        with autocast(mesh, precision), shardwise.no_gather():
            y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        y.sum().backward()
        found.append([shardwise.full(y.detach()).float(), shardwise.full(x.grad)])
    tolerance = 1e-4 if precision == "float32" else 5e-2
    assert_close(found[0], found[1], atol=tolerance, rtol=tolerance)
    assert (found[0][0] - F.scaled_dot_product_attention(whole, whole, whole)).abs().max() > 0.5, "nothing was dropped"


def fused_optimizer(make: Callable[..., torch.optim.Optimizer], mesh: DeviceMesh, precision: str) -> None:
    """A split and a plain parameter, with loss scaling and clipping. The second step overflows in one piece."""
    torch.manual_seed(0)
    field, layer, found = _randn(mesh, "float32", 37, 16), nn.Linear(16, 4).to(mesh.device_type), []
    for start in (field.clone(), split(field, mesh, 0, "empty")):
        x, model = nn.Parameter(start), shardwise.sync(copy.deepcopy(layer))
        parameters = [x, *model.parameters()]
        optimizer, scaler = make(parameters, fused=True), torch.amp.GradScaler(mesh.device_type, 8.0)
        for step in range(4):
            with autocast(mesh, precision):
                loss = (model(x).float() - 1).square().sum() + x[-1:].sum() * (torch.inf if step == 1 else 1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        starts = (field, *layer.parameters())
        found.append([shardwise.full(p.detach()) - old for p, old in zip(parameters, starts, strict=True)])
        assert scaler.get_scale() == 4, "the overflow went unnoticed"
    share = 1e-3 if precision == "float32" else 5e-2
    for want, got in zip(*found, strict=True):
        assert want.norm() > 0 and (got - want).norm() <= share * want.norm(), "the updates differ"


def reshard(mesh: DeviceMesh, precision: str) -> None:
    """Small pieces take one all-to-all, and large ones sends and receives."""
    for rows, columns in ((9, 7), (2050, 1030)):
        whole = _randn(mesh, precision, rows, columns).requires_grad_()
        for kind in ("filled", "empty"):
            x = split(whole, mesh, 0, kind)
            x.detach().redistribute(placements=[Shard(1)], async_op=True)  # type: ignore[attr-defined]  # dropped
            y = x.redistribute(placements=[Shard(1)], async_op=kind == "empty")  # type: ignore[attr-defined]
            (y * whole.detach()).sum().backward()
            assert_close([shardwise.full(y), shardwise.full(x.grad)], [whole, whole])
        terms = shardwise.ShardTensor.from_local(whole.detach(), mesh, [Partial()])
        scattered = terms.redistribute(placements=[Shard(0)])
        assert_close([shardwise.full(terms), shardwise.full(scattered)], [whole.detach() * mesh.size()] * 2)


def other_stream(mesh: DeviceMesh, precision: str) -> None:
    """A result that is still on its way, first used on another stream."""
    whole, device = _randn(mesh, precision, 1030, 1030), torch.get_device_module(mesh.device_type)
    y = split(whole, mesh, 0).redistribute(placements=[Shard(1)], async_op=True)  # type: ignore[attr-defined]
    with device.stream(device.Stream()):
        doubled = y * 2
    device.synchronize()
    assert_close(shardwise.full(doubled), whole * 2)


def files(mesh: DeviceMesh, precision: str) -> None:
    with tempfile.TemporaryDirectory() as own:
        folders = [Path(own)]
        dist.broadcast_object_list(folders, 0, device=torch.device("cpu"))
        _through_files(mesh, precision, folders[0])


def _through_files(mesh: DeviceMesh, precision: str, folder: Path) -> None:
    whole = _randn(mesh, precision, 41, 50)
    x, first = split(whole, mesh, 0, "empty"), mesh.get_local_rank() == 0
    shardwise.save(folder / "field.npy", x.float())
    saving: Any = dcp.async_save({"x": x}, checkpoint_id=folder / precision)
    meanwhile = shardwise.full(x)
    saving.result()
    restored = split(torch.zeros_like(whole), mesh, 1)
    dcp.load({"x": restored}, checkpoint_id=folder / precision)
    loaded = shardwise.load(folder / "field.npy", 1, mesh, dtype=whole.dtype)
    scattered = shardwise.scatter(whole.cpu() if first else None, 0, mesh)
    assert_close([shardwise.full(y) for y in (meanwhile, restored, loaded, scattered)], [whole] * 4, atol=0, rtol=0)


TRAINING: dict[str, Callable[[DeviceMesh, str], None]] = {
    "dropout": dropout,
    "dropout in attention": attention_dropout,
    "fused AdamW": partial(fused_optimizer, partial(torch.optim.AdamW, eps=1e-3)),
    "fused SGD": partial(fused_optimizer, partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "reshard and reduce": reshard,
    "use on another stream": other_stream,
    "files, checkpoints and scatter": files,
}
