"""How arguments enter a split model, and how its changes to them reach the caller."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise import ShardError
from tests.large import large_from

LIMIT = 2048
DIMS = 0, {"scale": 0, "edges": 0}, [1, None, 0]


def randn(*shape):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return values.to(torch.get_default_device())


@pytest.mark.mesh(2)
def test_arguments_follow_the_first(mesh):
    def types(x, scale, label, edges):
        return [getattr(t, "placements", [None])[0] for t in (x, scale, label, edges)]

    inputs = randn(61, 2), randn(61, 1), randn(3), randn(2, 400)
    with large_from(LIMIT):
        found = [shardwise.split(types, dim, mesh)(*inputs[:2], edges=inputs[3], label=inputs[2]) for dim in DIMS]
    assert [[p and p.dim for p in row] for row in found] == [[0, 0, None, 1], [None, 0, None, 0], [1, None, 0, None]]


@pytest.mark.mesh(2)
def test_bad_arguments(mesh):
    for arguments, options, message in [
        ((randn(3), 0), {}, "a module or a function"),
        ((nn.Linear(2, 2), (0, 1)), {}, "does not say how to split"),
        ((nn.Linear(2, 2), {"y": 0}), {}, r"dims for \['y'\]"),
        ((nn.Linear(2, 2), 0), {"methods": ["sample"]}, "no such method"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.split(*arguments, mesh, **options)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_changes_to_arguments_reach_the_caller(mesh, compiled):
    def step(x, total, state, log):
        if not compiled:
            total += x
        state["hidden"], state["steps"] = state["hidden"] + x, state["steps"] + 1
        state["cache"], state["seen"] = (*state["cache"], x), [*state["seen"], {"x": x}]
        state.pop("first", None)
        log.append(x.sum())

    x, run = randn(7, 3), shardwise.split(step, 0, mesh)
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    total, log, kept = torch.zeros_like(x), [x], [x]
    state = {"hidden": x, "kept": kept, "first": x, "steps": x.new_zeros(()), "cache": (), "seen": []}
    for _ in range(2):
        run(x, total, state, log)
    assert (
        list(state) == ["hidden", "kept", "steps", "cache", "seen"] and len(state["cache"]) == len(state["seen"]) == 2
    )
    assert state["kept"] is kept and kept[0] is log[0] is x
    assert_close([shardwise.full(state["hidden"]), state["steps"].item(), log[1:]], [3 * x, 2.0, [x.sum()] * 2])
    assert compiled or torch.equal(total, 2 * x)
