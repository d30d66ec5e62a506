"""Uses of large plain tensors that a record alone would make slow or different."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise._dispatch.deferred import evaluation, nodes
from tests.dispatch.deferred.test_plain import N, inside_a_model, ones, outcome
from tests.dispatch.deferred.test_rows import ROWS, WIDTH, Maker
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from


@pytest.mark.mesh(2)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_loop_over_rows_computes_the_whole_a_few_times(mesh, needs_grad):
    def model(x, weight):
        table = (weight[:, None] * weight[:WIDTH]).softmax(0) * 2
        return sum((x * table[i]).sum() for i in range(ROWS))

    found, weight, run = [], randn(ROWS).requires_grad_(needs_grad), nodes.RecordedCall.run
    with large_from(LIMIT), patch.object(nodes.RecordedCall, "run", autospec=True, side_effect=run) as spy:
        for each in (model, shardwise.split(model, [0], mesh)):
            loss = each(randn(ROWS, WIDTH), weight).square()
            found.append((loss.item(), needs_grad and torch.autograd.grad(loss, weight)))
    assert_close(*found)
    assert 0 < sum("softmax" in call.args[0].op.name() for call in spy.call_args_list) <= evaluation.MAX_CUTS + 1


@pytest.mark.mesh(2)
def test_a_sparse_gradient_stays_sparse(mesh):
    def make(m):
        return F.embedding(m.at % 7, m.table, sparse=True)

    models = Maker(make), shardwise.split(Maker(make), 0, mesh)
    with large_from(LIMIT), pytest.warns(shardwise.ScalingWarning):
        for model in models:
            model(randn(ROWS, WIDTH)).sum().backward()
    assert models[1].table.grad.is_sparse
    assert_close(*(model.table.grad.to_dense() for model in models))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("factorize", [torch.linalg.cholesky, torch.linalg.inv, torch.inverse])
def test_a_failed_factorization_raises_at_its_call(mesh, factorize):
    def model():
        for matrix in (ones(), torch.from_numpy(ones().cpu().numpy())):
            with pytest.raises(torch.linalg.LinAlgError):
                factorize(matrix)

    inside_a_model(mesh, model)


@pytest.mark.mesh(2)
def test_a_module_may_be_converted_in_forward(mesh):
    layer = nn.Linear(N, N)
    found = inside_a_model(mesh, lambda: layer.double()(ones()))
    assert type(layer.weight) is nn.Parameter
    assert_close(found, layer(ones()))


@pytest.mark.mesh(2)
def test_a_weight_that_is_frozen_for_a_while_gets_its_earlier_gradient(mesh):
    def model(x, table):
        early = table * 2
        table.requires_grad_(False)
        y = x * early * (table * 3)
        assert not table.requires_grad
        table.requires_grad_(True)
        return y.sum()

    table = randn(ROWS, WIDTH, seed=1).requires_grad_()
    with large_from(LIMIT):
        runs = model, shardwise.split(model, [0], mesh)
        assert_close(*(torch.autograd.grad(run(randn(ROWS, WIDTH), table), table) for run in runs))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_write_to_parts_of_their_gates(mesh, kind):
    def program(w):
        x, layer = ones().tril() * w, kind(N, N, dtype=torch.float64)
        if isinstance(layer, nn.RNNBase):
            return layer(nn.utils.rnn.pack_padded_sequence(x.expand(3, N, N), [3] * (N - 1) + [1]))[0].data
        return layer(x)

    found = outcome(program, lambda function: inside_a_model(mesh, function))
    assert_close(found, outcome(program, lambda function: function()))
