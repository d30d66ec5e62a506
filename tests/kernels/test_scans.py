"""Both ways to split a recurrence, on Transformers' own scans."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from tests.compare import KINDS, check, split
from tests.helpers.traffic import traffic
from tests.kernels.test_hybrids import METHODS, by

pytestmark = pytest.mark.cpu_only

TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}


def delta_rule(length, heads=4, groups=2, batch=2):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as library

    def scan(q, k, v, g, beta, state):
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return library.torch_chunk_gated_delta_rule(q, k, v, g=g, beta=beta, chunk_size=4, **options)

    q, k, v = (torch.randn(batch, length, *shape) for shape in [(groups, 5), (groups, 5), (heads, 3)])
    gates = torch.rand(2, batch, length, heads)
    return scan, [q, k, v, -0.1 * gates[0], gates[1]], [torch.randn(batch, heads, 5, 3)]


def kimi(length, heads=4, groups=None, batch=2):
    from transformers.models.kimi_linear import modeling_kimi_linear as library

    def scan(q, k, v, g, beta):
        return library.chunk_kimi_delta_attention(q, k, v, g, beta, 4, use_qk_l2norm_in_kernel=True)[0]

    q, k, v, g = torch.randn(4, batch, length, heads, 3)
    return scan, [q, k, v, 0.1 * F.logsigmoid(g), torch.rand(batch, length, heads)], []


def mamba2(length, heads=4, groups=2, batch=2):
    from transformers.models.mamba2 import modeling_mamba2 as library

    def scan(x, dt, B, C, A, D, bias, state):
        options = {"dt_softplus": True, "dt_limit": (0.2, 1.5), "initial_states": state, "return_final_states": True}
        return library.mamba2_chunk_scan(x, dt, A, B, C, 4, D=D, dt_bias=bias, z=None, **options)

    tokens = [torch.randn(batch, length, *shape) for shape in [(heads, 3), (heads,), (groups, 5), (groups, 5)]]
    return scan, tokens, [-0.2 * torch.rand(heads), *torch.randn(2, heads), torch.randn(batch, heads, 3, 5)]


def compare(case, mesh, kind, dims=1, compiled=False):
    scan, tokens, others = case
    wholes = [x.clone().requires_grad_() for x in (*tokens, *others)]
    parts = [split(x, mesh, dims, kind).requires_grad_() for x in tokens] + wholes[len(tokens) :]
    run = torch.compile(scan, backend="aot_eager", fullgraph=True) if compiled else None
    with shardwise.no_gather():
        return check(scan, wholes, parts, run=run, **TOLERANCE), parts


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", [delta_rule, kimi, mamba2])
def test_a_scan_matches_one_process(mesh, case, method):
    for kind, groups in zip(KINDS, (2, 1, 4), strict=True):
        with by(method):
            result, parts = compare(case(13, groups=groups), mesh, kind)
        output, *states = result if isinstance(result, tuple) else [result]
        assert output.piece_sizes() == parts[0].piece_sizes() and output.placements == parts[0].placements
        assert not any(isinstance(state, ShardTensor) for state in states)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (1, 2)])
def test_a_scan_on_two_mesh_dims(mesh, method, dims):
    for case in delta_rule, mamba2:
        with by(method):
            compare(case(9), mesh, "empty", dims)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", [delta_rule, pytest.param(mamba2, marks=pytest.mark.slow)])
def test_a_compiled_scan(mesh, case, method):
    with by(method):
        compare(case(7), mesh, "ragged", compiled=True)


def sent_by(case, mesh):
    scan, tokens, others = case
    parts = [split(x, mesh, 1, "chunk") for x in tokens]
    with traffic() as seen:
        scan(*parts, *others)
    return seen


@pytest.mark.mesh(3)
@pytest.mark.parametrize("case", [delta_rule, mamba2])
def test_passing_states_is_one_collective_whatever_the_length(mesh, case):
    with by("states"):
        short, long = (sent_by(case(length), mesh) for length in (30, 120))
    assert short.count == long.count == 1 and short.sent == long.sent


@pytest.mark.mesh(3)
def test_the_cheaper_way_is_taken(mesh):
    assert sent_by(mamba2(120, heads=6, groups=1), mesh).count == 1
    assert sent_by(mamba2(3, heads=6, groups=3), mesh).count > 1, "the states are larger than the tokens"
    assert sent_by(delta_rule(120, heads=1, groups=1, batch=1), mesh).count == 1, "two ranks would have no head"


@pytest.mark.mesh(2)
def test_a_long_decay_does_not_cancel(mesh):
    scan, tokens, others = mamba2(512, heads=1, groups=1, batch=1)
    tokens[1][:, :250], tokens[1][:, 250:], others[0][:] = 9, -9, -300
    with by("states"):
        found = scan(*(split(x, mesh, 1, "chunk") for x in tokens), *others)
    assert_close([shardwise.full(x) for x in found], list(scan(*tokens, *others)), **TOLERANCE)


@pytest.mark.mesh(3)
def test_every_rank_gets_heads_although_there_are_fewer_groups(mesh):
    with by("heads"), patch.object(F, "softplus", wraps=F.softplus) as softplus:
        sent_by(mamba2(12, heads=6, groups=2), mesh)
    assert softplus.call_args.args[0].shape == (2, 12, 2)


@pytest.mark.mesh(2)
def test_lengths_that_differ_are_refused(mesh):
    scan, (x, dt, B, C), others = mamba2(8)
    with by("states"), pytest.raises(ShardError, match="same length"):
        scan(split(x, mesh, 1), dt.repeat(1, 2, 1), B, C, *others)
