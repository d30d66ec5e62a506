"""The tables for torch_scatter, neuraloperator and HealDA, on the libraries' own code."""

import itertools
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import shardwise
from tests.compare import KINDS, check, split
from tests.large import large_from

pytestmark = [pytest.mark.libraries, pytest.mark.cpu_only]


def torch_scatter():
    """It is built from source, which takes minutes, so no extra installs it and its tests are marked slow."""
    return pytest.importorskip("torch_scatter")  # noqa: TID251


@pytest.mark.slow
@pytest.mark.mesh(3)
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_torch_scatter(mesh, reduce):
    library = torch_scatter()
    torch.manual_seed(0)
    x = torch.randn(2, 12, 3, dtype=torch.float64).round().requires_grad_()
    for lengths, kind, large in zip(([0, 3, 1, 0, 6, 2, 0], [5, 0, 7], [1, 9, 1, 1]), KINDS, (1, 10**6, 1)):
        offsets = F.pad(torch.tensor(lengths).cumsum(0), (1, 0))
        index = torch.repeat_interleave(offsets.diff())
        shuffled = index[torch.randperm(12)]
        calls = [
            (getattr(library, f"segment_{reduce}_csr"), offsets[None]),
            (getattr(library, f"segment_{reduce}_coo"), index.repeat(2, 1)),
            (partial(getattr(library, f"scatter_{reduce}"), dim=1, dim_size=9), shuffled),
        ]
        for function, places in calls:
            for given in (places, split(places, mesh, places.ndim - 1, kind)):
                with shardwise.no_gather(), large_from(large):
                    check(function, [x, places], [split(x, mesh, 1, kind), given])


@pytest.mark.mesh(3)
@pytest.mark.parametrize("use_scatter", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("weighted", [False, True])
def test_gno_block(mesh, use_scatter, weighted):
    """The last queries have no neighbours."""
    blocks = import_module("neuralop.layers.gno_block")
    if use_scatter:
        torch_scatter()
    torch.manual_seed(0)
    options = {"weighting_fn": torch.cos} if weighted else {"reduction": "mean", "transform_type": "nonlinear"}
    options |= {"use_torch_scatter_reduce": use_scatter, "use_open3d_neighbor_search": False}
    block = shardwise.sync(blocks.GNOBlock(3, 3, 2, 0.3, channel_mlp_layers=[8], **options), mesh)
    points, queries = torch.rand(30, 2), torch.cat([torch.rand(8, 2), torch.rand(6, 2) + 5])
    wholes = [points.requires_grad_(), queries.requires_grad_(), torch.randn(2, 30, 3, requires_grad=True)]
    for kind, dims in zip(KINDS, [(0, 0, 1), (0, None, 1), (None, 0, None)]):
        parts = [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(wholes, dims)]
        with shardwise.no_gather():
            check(lambda block, *inputs: block(*inputs), wholes, parts, block, atol=1e-3, rtol=1e-3)


@pytest.mark.mesh(3)
def test_healda_attention(mesh):
    """No observation is in the first frame."""
    from physicsnemo.experimental.models import healda

    torch.manual_seed(0)
    layer = shardwise.sync(healda.PixelCrossAttention(8, 4, 16, 1, 2, use_proj_bias=True).double(), mesh)
    offsets = torch.tensor([0, 0, 0, 3, 3, 4, 9, 9, 9, 10, 12, 12, 13])
    wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 2, 8), (13, 4))]
    for dims, kind in zip([(1, 0), (2, None), (None, 0), (0, 1)], itertools.cycle(KINDS)):
        parts = [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(wholes, dims)]
        with shardwise.no_gather(), shardwise.trace() as traffic:
            check(lambda layer, hidden, tokens: layer(hidden, tokens, offsets, 5), wholes, parts, layer)
        assert len(traffic.records) < 25


@pytest.mark.mesh(2)
def test_healda_triton_attention(mesh):
    """The launch alone is replaced, by the library's reference for the pixels that the launch is told to cover."""
    healda = "physicsnemo.experimental.models.healda"
    kernels, layers, packing = (
        import_module(f"{healda}.{name}") for name in ("kernels.pixel_attention", "attention_layers", "obs_context")
    )

    def launch(q, tokens, w_k, w_v, b_k, b_v, offsets, programs, pixels, longest, heads, scale, force_fp32):
        assert q.data_ptr() and tokens.data_ptr() and offsets.dtype is torch.int32
        found = layers._pixel_attention_reference(q, tokens, w_k, w_v, offsets, heads, scale, b_v)
        return torch.zeros_like(q).index_copy(0, pixels.long(), found[pixels.long()])

    torch.manual_seed(0)
    offsets = torch.tensor([0, 2, 2, 3, 8, 8, 9, 13], dtype=torch.int32)
    run = partial(kernels.pixel_attention, cu_seqlens_k=offsets, max_seqlen_k=5)
    run = partial(run, group_map=packing.build_pixel_group_map(offsets))
    wholes = [torch.randn(shape, requires_grad=True) for shape in ((7, 16, 2), (13, 4), (2, 4), (2, 4))]
    with patch.object(kernels, "_pixel_attention_gqa", launch), shardwise.no_gather():
        for kind in KINDS:
            check(run, wholes, [split(wholes[0], mesh, 0, kind), split(wholes[1], mesh, 0, "chunk"), *wholes[2:]])


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_torch_scatter_can_still_be_scripted(mesh):
    library = torch_scatter()
    x, index = torch.tensor([1.0, 3.0, 2.0]), torch.tensor([0, 0, 1])
    assert torch.jit.script(library.scatter)(x, index, reduce="max").tolist() == [3, 2]


@pytest.mark.mesh(2)
def test_gino(mesh):
    from benchmarks.science_sparse import gino

    torch.manual_seed(0)
    model, inputs = gino(quick=True)
    with shardwise.no_gather(), shardwise.trace() as traffic:
        check(
            lambda model, *xs: model(*xs),
            inputs,
            inputs,
            model,
            lambda model, *xs: shardwise.split(model, 1, mesh)(*xs),
            atol=1e-3,
            rtol=1e-3,
        )
    assert len(traffic.records) < 80
