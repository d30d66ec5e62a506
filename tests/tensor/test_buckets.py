"""What goes into a bucket, and what that costs: no blocking sum, no second copy, and no wait behind a bucket."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import shardwise
from shardwise import ShardError
from shardwise._comm import backend
from shardwise._tensor.weight_grads import buckets
from tests.compare import split
from tests.helpers.counting import Kernels


class Functions(nn.Module):
    """Every weight but the last layer's meets the input through some function."""

    def __init__(self):
        super().__init__()
        self.scale, self.square = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4, 4))
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(4, 2))
        self.normed, self.last = weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4)
        self.time = nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 4))

    def forward(self, x):
        time = self.time(self.scale.new_ones(1, 1))
        x = x * (1.0 + self.scale.float()).double() + self.scale.exp()[None] + time
        x = F.linear(x @ self.square.t(), self.square.detach() + 0.5 * (self.up @ self.down)).tanh()
        return self.last(self.normed(x) * time.sin())


def gradients(model):
    return [shardwise.full(weight.grad) for weight in model.parameters()]


def kinds_in_backward(loss):
    with shardwise.trace() as traced:
        loss.backward()
    return [record.kind for record in traced.records]


@pytest.mark.mesh(3, timeout=300)
@pytest.mark.parametrize("way", ["one bucket", "each alone", "long history", "compiled"])
def test_functions_of_weights_make_no_blocking_sum(mesh, way):
    model, whole = shardwise.sync(Functions().double()), torch.randn(5, 4, dtype=torch.float64)
    plain = copy.deepcopy(model)
    plain(whole).sin().sum().backward()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    with (
        patch.object(buckets, "BUCKET_BYTES", 1 if way == "each alone" else 1 << 20),
        patch.object(buckets, "MOST_NODES", 5 if way == "long history" else buckets.MOST_NODES),
    ):
        kinds = kinds_in_backward(run(split(whole, mesh, 0, "empty")).sin().sum())
    assert set(kinds) == ({"bucket", "all-reduce"} if way == "long history" else {"bucket"})
    assert len(kinds) == 1 or way in ("each alone", "long history")
    assert_close(gradients(model), gradients(plain), atol=1e-5, rtol=1e-5)


@pytest.mark.mesh((2, 2))
def test_functions_of_weights_arrive_before_fsdp_and_hooks_read_them(mesh):
    model = nn.Sequential(Functions(), Functions(), Functions()).double()
    whole, seen = torch.randn(5, 4, dtype=torch.float64), []
    plain = copy.deepcopy(shardwise.sync(model))
    for module in (model[0].time, model[0], model[1].normed, model[1]):
        fully_shard(module, mesh=mesh["x"])
    for hooked in (plain, model):
        hooked[2].register_full_backward_hook(lambda module, *_: seen.append(copy.deepcopy(gradients(module))))
    plain(whole).sin().sum().backward()
    model(split(whole, mesh["y"], 0, "ragged")).sin().sum().backward()
    found = [x.full_tensor() if hasattr(x, "placements") else x for x in (w.grad for w in model.parameters())]
    assert_close((found, seen[1]), (gradients(plain), seen[0]), atol=1e-5, rtol=1e-5)


@pytest.mark.mesh(2)
def test_no_weight_behind_a_function_can_be_read_while_it_is_in_a_bucket(mesh):
    model = shardwise.sync(Functions().double())
    for weight in (model.up, model.down):
        x = split(torch.randn(5, 4, dtype=torch.float64), mesh, 0).requires_grad_() * 1
        x.register_hook(lambda _, weight=weight: weight.grad)
        with pytest.raises(ShardError, match="still summing"):
            model(x).sum().backward()


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_gradients_are_aligned_slices_of_their_bucket_with_the_weights_strides(mesh, order):
    model = nn.Sequential(nn.Conv2d(3, 4, (1, 3)), nn.Conv2d(4, 3, (1, 2)), nn.Conv2d(3, 4, 1)).to(memory_format=order)
    plain, whole = copy.deepcopy(shardwise.sync(model)), torch.randn(2, 3, 5, 6)
    plain(whole).sum().backward()
    model(split(whole, mesh, 2, "empty")).sum().backward()
    assert_close(gradients(model), gradients(plain), check_stride=order is torch.contiguous_format)
    assert model[0].weight.grad.stride() == model[0].weight.stride()
    assert len({x.untyped_storage().data_ptr() for x in gradients(model)}) == 1
    assert all(x.data_ptr() % 16 == 0 for x in gradients(model))


@pytest.mark.diverges
@pytest.mark.mesh(2)
def test_ranks_whose_weights_lie_differently_raise(mesh):
    model = shardwise.sync(nn.Conv2d(3, 4, (1, 3)))
    model.to(memory_format=torch.channels_last if mesh.get_local_rank() else torch.contiguous_format)
    with pytest.raises(ShardError, match="channels-last"):
        model(split(torch.randn(2, 3, 4, 6), mesh, 2)).sum().backward()


@pytest.mark.mesh(2)
@pytest.mark.parametrize("layer", [nn.Linear(4, 4, bias=False), nn.Conv1d(5, 2, 1, bias=False)], ids=["view", "new"])
def test_a_large_gradient_is_summed_where_its_kernel_put_it(mesh, layer):
    layer = shardwise.sync(copy.deepcopy(layer).to(mesh.device_type))
    y = layer(split(torch.randn(2, 5, 4), mesh, 0, "chunk"))
    given = y.detach().clone()
    with patch.object(buckets, "BUCKET_BYTES", 1), Kernels() as kernels:
        y.backward(given)
    assert not {"clone", "copy_", "cat"} & set(kernels.names)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("shape", [(1, 4), (4,)])
def test_a_large_gradient_that_a_hook_has_kept_is_not_overwritten(mesh, shape):
    def add(x, model):
        y = x + model[0].view(1, 4)
        y.register_hook(kept.append)
        return y * 3

    model, kept = shardwise.sync(nn.ParameterList([torch.zeros(shape)])), []
    x = split(torch.ones(2, 4), mesh, 0, "chunk")
    with patch.object(buckets, "BUCKET_BYTES", 1):
        add(x, model).sum().backward()
        shardwise.local_map(add)(x, model).sum().backward()
    assert [shardwise.full(grad).unique().tolist() for grad in kept] == [[3], [3]]
    assert model[0].grad.unique().tolist() == [12]


@pytest.mark.cpu_only
@pytest.mark.mesh(2)
def test_buckets_have_a_process_group_of_their_own_and_the_same_log(mesh):
    model = shardwise.sync(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    loss = model(split(torch.randn(6, 4), mesh, 0).requires_grad_()).sin().sum()
    with patch.object(backend, "all_to_all_by_tags", wraps=backend.all_to_all_by_tags) as send:
        loss.backward()
    statistics, bucket = (call.args[4] for call in send.call_args_list)
    assert statistics.group is not bucket.group and statistics.log is bucket.log


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("fits", [True, False])
def test_a_small_table_of_positions_goes_into_a_bucket(mesh, fits):
    def loss(model, x):
        table, token, row = model
        return torch.cat([token.expand(2, -1, -1), x * row], 1).add(table).sin().sum()

    shapes = (1, 6, 4), (1, 1, 4), (5, 1)
    model = shardwise.sync(nn.ParameterList([torch.randn(shape, dtype=torch.float64) for shape in shapes]))
    plain, whole = copy.deepcopy(model), torch.randn(2, 5, 4, dtype=torch.float64)
    for dims, kind in [((1, 0), "ragged"), ((1, 1), "empty"), ((1, 2), "last")]:
        x = split(whole, mesh, dims[: mesh.ndim], kind)
        with patch.object(buckets, "BUCKET_BYTES", 1 << 20 if fits else 1):
            with shardwise.no_sync(model):
                loss(model, x).backward()
            kinds = kinds_in_backward(loss(model, x))
            penalties = [
                torch.autograd.grad(loss(m, y), m[0], create_graph=True)[0] for m, y in [(model, x), (plain, whole)]
            ]
        penalties[0].square().sum().backward()
        (penalties[1].square().sum() + 2 * loss(plain, whole)).backward()
        assert_close(gradients(model), gradients(plain))
        if mesh.ndim == 1:
            assert ("all-gather" in kinds) != fits
