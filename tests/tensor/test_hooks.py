"""What a hook finds in the `.grad` of synced weights, whose sums arrive later than in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError
from tests.compare import split
from tests.traffic import traffic


def network():
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    return nn.Sequential(nn.Linear(4, 4), block, nn.LayerNorm(4), nn.Linear(4, 4)).double()


def gradients(module):
    return [None if weight.grad is None else weight.grad.clone() for weight in module.parameters()]


def clip(module, *_):
    nn.utils.clip_grad_norm_(module.parameters(), 0.01)


HOOKS = {
    "layer": lambda model, note: model[3].register_full_backward_hook(note),
    "clipping": lambda model, note: model[1].register_full_backward_hook(clip),
    "no weights of its own": lambda model, note: model[1][1].register_full_backward_hook(note),
    "before": lambda model, note: model[2].register_full_backward_pre_hook(note),
    "whole model": lambda model, note: model.register_full_backward_hook(note),
    "every module": lambda model, note: nn.modules.module.register_module_full_backward_hook(note),
}


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_a_modules_backward_hook_finds_the_gradients_of_one_process(mesh, reentrant):
    def steps(model, x, register):
        seen = []
        with register(model, lambda *_: seen.append(gradients(model))):
            for _ in range(2):
                y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
                y.square().sum().backward()
        return seen, gradients(model)

    whole = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    for name, register in HOOKS.items():
        model = shardwise.sync(network())
        wanted = steps(copy.deepcopy(model), whole, register)
        assert_close(steps(model, split(whole, mesh, 0, "empty"), register), wanted, msg=name)


@pytest.mark.mesh(2)
def test_clipping_in_the_hook_of_a_compiled_model(mesh):
    model = shardwise.sync(network())
    reference, whole = copy.deepcopy(model), torch.randn(5, 4, dtype=torch.float64)
    for hooked in (model, reference):
        hooked[1].register_full_backward_hook(clip)
    torch.compile(model, backend="aot_eager")(split(whole, mesh, 0)).square().sum().backward()
    reference(whole).square().sum().backward()
    assert_close(gradients(model), gradients(reference))


@pytest.mark.mesh(2)
def test_a_backward_hook_divides_the_buckets_only_at_its_module(mesh):
    model, x = shardwise.sync(network()), split(torch.randn(5, 4, dtype=torch.float64), mesh, 0)
    counts = []
    with model[1].register_full_backward_hook(clip):
        hooked = model(x).sum()
    for loss in (hooked, model(x).sum()):
        with traffic() as seen:
            loss.backward()
        counts.append(seen.count)
    assert counts == [3, 1]


@pytest.mark.mesh(2)
def test_any_other_hook_cannot_use_a_gradient_that_is_still_in_a_bucket(mesh):
    whole = torch.randn(5, 4, dtype=torch.float64)
    model = shardwise.sync(network())
    reference = copy.deepcopy(model)
    reference(whole).sum().backward()

    def step(register, hook):
        model.zero_grad()
        middle = model[:2](split(whole, mesh, 0))
        register(middle)(hook)
        model[2:](middle).sum().backward()

    for register in (lambda x: x.register_hook, lambda x: x.grad_fn.register_prehook):
        for use in (lambda _: model[3].weight.grad, lambda _: model[2].zero_grad()):
            with pytest.raises(ShardError, match="still summing"):
                step(register, use)
        step(register, lambda _: model[0].weight.grad)  # which is None in one process too
        assert_close(gradients(model), gradients(reference))
    assert "grad" not in vars(nn.Parameter), "optimizers still pay for the check"
