"""Torchdiffeq's solvers and MONAI's sliding windows on split tensors, against one process."""

import copy
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise._api.kernels.windows import WindowExchange
from tests.compare import check, split
from tests.traffic import traffic


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1, dtype=torch.float64)

    def forward(self, t, y):
        if isinstance(y, tuple):
            return self(t, y[0]) * y[1].mean(), y[0].square().mean() - y[1]
        return self.conv(y).tanh() * t.cos()


@pytest.mark.slow
@pytest.mark.mesh(3)
@pytest.mark.parametrize("solver", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize(("method", "is_tuple"), [("dopri5", False), ("rk4", False), ("bosh3", True)])
def test_an_ode_matches_one_process(mesh, solver, method, is_tuple):
    solve = getattr(import_module("torchdiffeq"), solver)

    def solution(flow, y, gain, t):
        return solve(flow, (y, gain) if is_tuple else y, t, method=method, rtol=1e-2, atol=1e-2)

    y, gain = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2, 6, 3), (2,)))
    t = torch.tensor([0, 0.2, 0.3], dtype=torch.float64, requires_grad=True)
    found = check(solution, [y, gain, t], [split(y, mesh, 2, "empty"), gain, t], module=Flow())
    if not (is_tuple and solver == "odeint_adjoint"):  # that flattens a tuple before it calls the solver
        assert (found[0] if is_tuple else found).to_local().shape[3] < 6


@pytest.mark.mesh(3, (2, 2))
def test_windows_reach_their_ranks_whole_and_are_added_back(mesh):
    x = torch.randn(2, 7, 6, device=mesh.device_type)
    part = split(x, mesh, 1 if mesh.ndim == 1 else (2, 1), "empty" if mesh.ndim == 1 else "ragged")
    taken = [[(slice(i, i + 1), slice(rank, rank + 4), slice(i, i + 5)) for i in range(rank % 3)] for rank in range(4)]
    taken, rank = taken[: mesh.size()], mesh.get_rank()
    windows, batch = WindowExchange(x.shape, part._spec.layout, taken), x.new_zeros(len(taken[rank]), 4, 5)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        windows.fetch(part.to_local().half(), batch)
    assert_close(list(batch), [x[box][0].half().float() for box in taken[rank]])
    windows.fetch(part.to_local(), batch)
    assert_close(list(batch), [x[box][0] for box in taken[rank]])
    want = x.clone()
    for box in (box for boxes in taken for box in boxes):
        want[box] += x[box]
    windows.add(batch, part.to_local())
    assert_close(part.full_tensor(), want)


@pytest.mark.libraries
@pytest.mark.mesh(3)
def test_ranks_take_whole_windows(mesh):
    from monai import inferers

    net = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.InstanceNorm2d(3)).eval()
    split_net, x = shardwise.split(copy.deepcopy(net), 2, mesh), torch.randn(2, 2, 20, 12)

    def two_scales(window, places, gain):
        assert type(window) is torch.Tensor
        return {"full": net(window) * gain + places[0][2].start, "half": net(window)[..., ::2, ::2]}

    infer = inferers.sliding_window_inference
    calls = [
        lambda x, net: infer(x, (8, 8), 1, net),
        lambda x, net: inferers.SlidingWindowInferer((8, 16), 5, 0.5, "gaussian", padding_mode="reflect")(x, net),
        lambda x, net: infer(x, 8, 2, two_scales, 0.5, with_coord=True, gain=2),
    ]
    with torch.no_grad():
        for call, (dim, kind) in zip(calls, [(2, "empty"), (3, "ragged"), (2, "ragged")], strict=True):
            assert_close(shardwise.full(call(split(x, mesh, dim, kind), split_net)), call(x, net))
        part = split(x, mesh, 2, "chunk")
        with traffic() as seen:
            found = calls[0](part, net)
        norms = nn.BatchNorm2d(2), nn.BatchNorm2d(2)
        for volume, norm in zip((x, part), norms, strict=True):
            infer(volume, (16, 12), 1, lambda window, norm=norm: norm(window))
        assert_close(norms[1].state_dict(), norms[0].state_dict())
    assert seen.count == 2 * 12 // 3 and found.piece_sizes() == part.piece_sizes()
    check(lambda net, x: calls[0](x, net), [x[:1, :, :9]], [split(x[:1, :, :9], mesh, 2, "chunk")], module=net)


@pytest.mark.libraries
@pytest.mark.mesh(3)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_predictors_that_depend_on_the_order_of_windows(mesh):
    infer = import_module("monai.inferers").sliding_window_inference
    x, scale = torch.randn(1, 2, 12, 6), torch.randn(1, 2, 4, 6)

    def results(x, scale):
        torch.manual_seed(0)
        trainer = SimpleNamespace(model=nn.BatchNorm2d(2), given=[scale])
        with torch.no_grad():
            return [
                infer(x, (4, 6), 1, lambda window: trainer.model(window)),
                trainer.model.running_mean,
                infer(x, (4, 8), 1, lambda window: window + torch.rand(())),
                infer(x, (4, 6), 1, lambda window: window * trainer.given[0]),
                infer(x, (4, 6), 1, lambda window: (window + 1, window), buffer_steps=1),
            ]

    check(results, [x, scale], [split(x, mesh, 2, "ragged"), split(scale, mesh, 2, "chunk")])


@pytest.mark.slow
@pytest.mark.mesh(3)
@pytest.mark.parametrize("method", ["euler", "bosh3"])
def test_a_derivative_that_writes_to_the_state(mesh, method):
    solve = partial(import_module("torchdiffeq").odeint, method=method, rtol=1e-2, atol=1e-2)

    def with_boundary(t, u):
        u[0] = 0
        return u.roll(1, 0) - u.square()

    def with_gain(t, y):
        y[1][0] = 1
        return with_boundary(t, y[0]) * y[1].sum(), -y[1]

    def solutions(u, gain):
        t = torch.tensor([0, 0.2, 0.3], dtype=torch.float64)
        constant = solve(lambda t, u: 1.0, u * 1, t, method="euler")
        return constant, solve(with_gain, (u, gain), t), solve(with_boundary, u, t), u * 2

    u, gain = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((6, 3), (2,)))
    check(solutions, [u, gain], [split(u, mesh, 0, "empty"), gain])
    with torch.inference_mode():
        check(solutions, [u.detach(), gain.detach()], [split(u.detach(), mesh, 0, "ragged"), gain.detach()])


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_a_state_that_is_not_finite_on_one_rank_stops_all(mesh):
    solve = import_module("torchdiffeq").odeint
    y = split(torch.tensor([1, 1, 1, torch.nan]), mesh, 0, "chunk")
    with pytest.raises((AssertionError, shardwise.ShardError), match="non-finite values in state"):
        solve(lambda t, y: -y, y, torch.tensor([0.0, 1.0]), options={"first_step": 0.1})
    dist.barrier()
    shardwise.init()


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_an_ode_inside_a_transform(mesh):
    solve, y = import_module("torchdiffeq").odeint, torch.randn(6, 3)

    def loss(gain, y):
        return solve(lambda t, y: y * gain, y, torch.tensor([0, 0.2]), method="euler").square().sum()

    check(lambda y: torch.func.grad(partial(loss, y=y))(torch.ones(3)), [y], [split(y, mesh, 0, "chunk")])
