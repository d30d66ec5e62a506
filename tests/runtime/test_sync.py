"""`sync`, and the gradients that it has summed in buckets."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise import ShardError
from shardwise._tensor.weight_grads import buckets
from shardwise.testing._pool import RankPool
from tests.compare import split
from tests.helpers.ranks import rank_mesh
from tests.traffic import leaked, on_all_ranks, traffic


def network():
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv1d(4, 4, 1), nn.PReLU(4)
    return nn.Sequential(*layers).double()


@pytest.mark.mesh(3, (2, 2))
def test_weights_buffers_and_generator_become_the_first_ranks(mesh):
    group = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[1]]

    def state(seed, synced):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model(torch.randn(4, 3))
        if synced:
            assert shardwise.sync(model, None if group is mesh else group) is model
        return model.state_dict(), torch.rand(3)

    assert_close(state(dist.get_rank(), True), state(int(group.mesh[0]), False), atol=0, rtol=0)


@pytest.mark.mesh(2)
def test_models_that_differ_are_an_error_on_every_rank(mesh):
    with pytest.raises(ShardError, match=r"rank 0 has weight \(2, 2\).* rank 1 has weight \(3, 2\)"):
        shardwise.sync(nn.Linear(2, 2 + dist.get_rank()))


def test_without_a_process_group_the_model_is_left_as_it_is():
    model = nn.Linear(2, 2)
    assert shardwise.sync(model) is model


def loss(model, x):
    return model(x).square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def accumulated(model, x):
    first, second = loss(model, x), loss(model, x * 2)
    first.backward(retain_graph=True)
    (first + second).backward()
    return gradients(model)


def some(model, x):
    return torch.autograd.grad(loss(model, x), [model[0].weight, model[3].bias])


def reused(model, x):
    (loss(model, model(model(x))) + model[0].weight.square().sum()).backward()
    return gradients(model)


def hooked(model, x):
    seen = []
    model[0].weight.register_hook(torch.square)
    model[3].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    loss(model, x).backward()
    return gradients(model) + seen


def checkpointed(model, x):
    x = checkpoint(model, model(x), use_reentrant=True)
    loss(model, checkpoint(model, x, use_reentrant=False)).backward()
    return gradients(model)


def penalised(model, x):
    first = torch.autograd.grad(loss(model, x), list(model.parameters()), create_graph=True)
    sum(grad.square().sum() for grad in first).backward()
    return gradients(model)


def looking_for_nan(model, x):
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        with torch.autograd.set_detect_anomaly(True):
            loss(model, x).backward()
    finally:
        torch.use_deterministic_algorithms(False)
    return gradients(model)


def after_a_failure(model, x):
    middle = model(x)
    middle.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss(model, middle).backward()
    model.zero_grad()
    loss(model, x).backward()
    return gradients(model)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize(
    "step", [accumulated, some, reused, hooked, checkpointed, penalised, looking_for_nan, after_a_failure]
)
def test_bucketed_gradients_equal_one_process(mesh, step):
    whole = torch.randn(2, 4, 9, dtype=torch.float64)
    for size, kind in ((1, "empty"), (200, "ragged"), (1 << 20, "empty")):
        model = shardwise.sync(network())
        want = step(copy.deepcopy(model), whole)
        with patch.object(buckets, "BUCKET_BYTES", size):
            assert_close(step(model, split(whole, mesh, (2, None)[: mesh.ndim], kind)), want)


@pytest.mark.mesh(2)
def test_a_weight_with_many_uses_travels_once(mesh):
    layer = shardwise.sync(nn.Linear(8, 8, bias=False))
    total = layer(layer(layer(split(torch.randn(5, 8), mesh, 0)))).sum()
    with patch.object(buckets, "BUCKET_BYTES", 1), traffic() as seen:
        total.backward()
    assert seen.sent == layer.weight.nbytes


@pytest.mark.mesh(2)
@pytest.mark.parametrize("cast", [False, True])
def test_all_gradients_travel_together(mesh, cast):
    model = shardwise.sync(nn.Sequential(*(nn.Conv1d(4, 4, 1) for _ in range(5))))
    x = split(torch.randn(2, 4, 9), mesh, 2)
    with torch.autocast(mesh.device_type, enabled=cast):
        total = loss(model, x)
    with traffic() as seen:
        total.backward()
    assert seen.count == 1
    assert_close(*on_all_ranks(gradients(model)), atol=0, rtol=0)
    assert not leaked(lambda: loss(model, x).backward())


@pytest.mark.mesh(2)
def test_gradients_arrive_while_backward_goes_on(mesh):
    """So DDP, which hooks them, can send a late layer's while the early ones still work."""
    events = []

    def note_backward(name, layer, args, y):
        y.register_hook(lambda _: events.append(name))

    with patch.object(buckets, "BUCKET_BYTES", 64):
        model = shardwise.sync(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5))))
    for i, layer in enumerate(model):
        layer.weight.register_post_accumulate_grad_hook(lambda _, i=i: events.append(f"weight {i}"))
        layer.register_forward_hook(partial(note_backward, f"layer {i}"))
    for _ in range(2):
        events.clear()
        model(split(torch.randn(5, 4), mesh, 0, "empty").requires_grad_()).sum().backward()
        assert events[:6] == ["layer 4", "layer 3", "weight 4", "layer 2", "weight 3", "layer 1"]


@pytest.mark.mesh(3)
def test_sync_sends_a_model_in_one_broadcast_for_each_dtype(mesh):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    with traffic() as seen:
        shardwise.sync(model)
    assert seen.calls.count("broadcast") == 2


@pytest.mark.mesh(2)
def test_a_hook_that_writes_to_an_inputs_gradient_leaves_the_weights_alone(mesh):
    model = shardwise.sync(nn.ParameterList([torch.zeros(1, 4)]))
    x = split(torch.ones(2, 4), mesh, 0, "chunk").requires_grad_() * 1
    x.register_hook(lambda grad: grad.neg_())
    (x + model[0]).square().sum().backward()
    assert model[0].grad.tolist() == [[4] * 4]


@pytest.mark.mesh(2)
def test_a_selective_checkpoint_may_keep_the_result_of_every_op(mesh):
    def policy(context, op, *args, **kwargs):
        recomputed = op in (torch.ops.aten.addmm.default, torch.ops.aten.tanh.default)
        return CheckpointPolicy.PREFER_RECOMPUTE if recomputed else CheckpointPolicy.MUST_SAVE

    with patch.object(buckets, "BUCKET_BYTES", 1):
        model = shardwise.sync(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    plain, whole = copy.deepcopy(model), torch.randn(5, 4)
    keeping = partial(create_selective_checkpoint_contexts, policy)
    checkpoint(model, split(whole, mesh, 0, "chunk"), use_reentrant=False, context_fn=keeping).sum().backward()
    plain(whole).sum().backward()
    assert_close(gradients(model), gradients(plain))


def test_a_first_step_needs_no_equal_node_numbers_on_the_ranks():
    """In new processes, where the numbers start at 0."""

    def step():
        mesh = rank_mesh()
        model = shardwise.sync(nn.Conv2d(2, 2, 1).to(mesh.device_type))
        whole = torch.ones(1, 2, 6, 4, device=mesh.device_type)
        x = shardwise.shard(whole, 2, mesh).requires_grad_()
        if dist.get_rank() == 0:
            model(whole).sum()
        model(nn.functional.avg_pool2d(x, 3, 1, 1)).sum().backward()
        return model.bias.grad.tolist()

    with RankPool(2) as pool:
        assert pool.run(step, timeout=60) == [[24, 24]] * 2
