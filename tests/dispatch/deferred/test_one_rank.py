"""One rank may give a deferred tensor memory, and all still take the same route in backward."""

import io

import pytest
import torch
from torch.testing import assert_close

import shardwise
from tests.dispatch.deferred.test_plain import N, inside_a_model, ones
from tests.dispatch.deferred.test_rows import ROWS, WIDTH, Maker, assert_alike
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from


def waves(m):
    return (m.at[:, None] * m.features.new_tensor(0.37) + m.at[:WIDTH]).sin()


def partly_written(m, look):
    x = m.grid()
    view = x[3:]
    look(x)[5:30].mul_(m.table[1])
    look(x).add_(m.table[2])
    return x + view.sum(0)


def every_layer(m, look):
    x = m.grid()
    for _ in range(8):
        x = look(x * m.table[1]).tanh()
    return x


LOOKS = {
    "small from a table": lambda m, look: look(waves(m)) @ m.table[:1].t(),
    "small from a table, in two steps": lambda m, look: (look(waves(m)) @ m.table[:1].t()) * m.column,
    "small from a value with a gradient": lambda m, look: look(m.grid()) @ m.table[:1].t(),
    "small and looked at": lambda m, look: look(waves(m).sum(1, keepdim=True)) * m.column,
    "written": lambda m, look: look(m.grid()).relu_(),
    "partly written": partly_written,
    "every layer": every_layer,
}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", LOOKS)
def test_memory_on_one_rank_leaves_the_route(mesh, name):
    def look(x):
        if mesh.get_rank() == 0:
            x.data_ptr()
        return x

    with large_from(LIMIT):
        assert_alike(mesh, lambda m: LOOKS[name](m, look), randn(ROWS, WIDTH))


@pytest.mark.mesh(2)
def test_a_recorded_write_reaches_the_memory(mesh):
    def model():
        x = (ones() * randn(N).requires_grad_()).cpu()
        array = x.detach().numpy()
        array[0] = -3
        x[:2].abs_()
        return array.copy(), x.detach().clone()

    assert_close(inside_a_model(mesh, model), model())


@pytest.mark.mesh(2)
def test_training_goes_on_after_one_rank_has_saved(mesh):
    def make(m):
        if not hasattr(m, "cached"):
            m.register_buffer("cached", waves(m))
        return m.cached @ m.table[:1].t()

    models = Maker(make), shardwise.split(Maker(make), 0, mesh)
    with large_from(LIMIT):
        for model in models:
            for _ in range(3):
                with torch.no_grad():
                    model(randn(ROWS, WIDTH))
                model(randn(ROWS, WIDTH)).sum().backward()
                if mesh.get_rank() == 0:
                    torch.save(model.state_dict(), io.BytesIO())
    assert_close(*(model.table.grad for model in models))
