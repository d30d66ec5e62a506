"""Other tensor subclasses beside ShardTensors, and torch's own handling of subclasses."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor, full
from tests.compare import split


class Labelled(torch.Tensor):
    pass


class Weight(nn.Parameter):
    pass


def converter(name):
    if name == "MetaTensor":
        meta = import_module("monai.data").MetaTensor
        return lambda x: meta(x, meta={"name": "scan"})
    if name == "Image":
        image = import_module("torchvision.tv_tensors").Image
        return lambda x: x.as_subclass(image)
    return Weight if name == "Weight" else lambda x: x.as_subclass(Labelled)


SUBCLASSES = pytest.mark.parametrize(
    "name",
    ["Labelled", "Weight", *(pytest.param(name, marks=pytest.mark.libraries) for name in ("MetaTensor", "Image"))],
)


def ordinary(x):
    assert type(x) is ShardTensor and type(x.detach().to_local()) is torch.Tensor
    return x.full_tensor()


@pytest.mark.mesh(2)
@SUBCLASSES
def test_a_subclass_is_split_into_ordinary_pieces(mesh, name):
    convert, whole, rank = converter(name), torch.randn(2, 5, 3), mesh.get_local_rank()
    for sizes in ([2, 3], [0, 5]):
        x, piece = convert(whole), convert(whole.split(sizes, 1)[rank].clone())
        found = [
            shardwise.shard(x, 1, mesh, sizes=sizes),
            shardwise.shard({"image": x}, 1, mesh, sizes=sizes)["image"],
            shardwise.scatter(None if rank else {"image": x}, 1, mesh, sizes=sizes)["image"],
            ShardTensor.from_local(piece, mesh, [Shard(1)]),
            ShardTensor.from_local(piece, mesh, [Shard(1)], sizes),
            ShardTensor.from_local(convert(whole / 2), mesh, [Partial("sum")]),
        ]
        assert_close([ordinary(t) for t in found], [whole] * len(found))
        assert_close(shardwise.gather(found[0], dst=0), None if rank else whole)


@pytest.mark.mesh(2)
@SUBCLASSES
def test_a_subclass_is_a_plain_operand(mesh, name):
    uses = [
        lambda x, w: x * w,
        lambda x, w: w * x,
        lambda x, w: torch.cat([w, x], 2).softmax(1),
        lambda x, w: x.clone().add_(w),
        lambda x, w: F.conv1d(x.mT, w.mT[..., :3], padding=1),
        lambda x, w: x * (shardwise.shard(w, 1, mesh) if type(x) is ShardTensor else w),
        lambda x, w: x + (x * w).sum(),
    ]
    convert, whole, other = converter(name), torch.randn(2, 5, 3), torch.randn(2, 5, 3)
    for use in uses:
        for kind in ("ragged", "empty"):
            x, w = whole.clone().requires_grad_(), other.clone().requires_grad_()
            y = use(x, w)
            given = torch.randn_like(y)
            want = y, *torch.autograd.grad(y, (x, w), given)
            x, w = split(x, mesh, 1, kind), convert(other.clone()).requires_grad_()
            y = use(x, w)
            y.backward(convert(given).detach())
            assert type(w.grad) is not ShardTensor
            assert_close((ordinary(y), ordinary(x.grad), w.grad.as_subclass(torch.Tensor)), want)


@pytest.mark.libraries
@pytest.mark.mesh(2)
def test_a_batch_from_monais_loader_trains(mesh):
    from monai import data

    items = [{"image": data.MetaTensor(torch.randn(1, 7, 4)), "label": data.MetaTensor(torch.randn(2, 7, 4))}] * 2
    batch, layer = next(iter(data.DataLoader(items, batch_size=2))), shardwise.sync(nn.Conv2d(1, 2, 3, padding=1))

    def step(image, label):
        return torch.autograd.grad(F.mse_loss(layer(image), label), layer.weight)[0].as_subclass(torch.Tensor)

    parts, want = shardwise.shard(batch, 2, mesh), step(**batch)
    assert_close([step(**parts), step(parts["image"], batch["label"])], [want, want])


@pytest.mark.mesh(2, 3)
def test_a_new_tensor_from_a_list_of_elements(mesh):
    whole = torch.arange(6.0)
    for dtype in (torch.float32, torch.int64, torch.bool, torch.complex64):
        for kind in ("ragged", "empty"):
            for make in (
                lambda x: torch.tensor([x[0], x[3]]),
                lambda x: torch.as_tensor([[x[5], x.sum()], [x[1:2], 1]]),
                lambda x: x.new_tensor([x[4]]),
            ):
                assert_close(full(make(split(whole.to(dtype), mesh, 0, kind))), make(whole.to(dtype)))


@pytest.mark.mesh(2)
def test_a_subclass_enters_a_compiled_function(mesh):
    def function(x, w):
        return (x * w).sin() + w * x

    whole, other = torch.randn(5, 3), torch.randn(5, 3)
    # On older torch, this check of a graph's first run refuses any subclass.
    with torch._functorch.config.patch(check_custom_op_aliasing=False):
        found = torch.compile(function, backend="aot_eager")(split(whole, mesh, 0), other.as_subclass(Labelled))
    assert_close(ordinary(found), function(whole, other))
