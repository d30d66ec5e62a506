"""Layers on the sphere run on a band of latitudes with a halo, and give one process's results."""

from importlib import import_module

import pytest
import torch
from torch import nn

import shardwise
from gpu_check.sphere import SPHERE
from shardwise._api.kernels import bands
from shardwise._api.kernels.bands import RowTables, eager_only, run_on_bands
from shardwise._api.kernels.table import register_handler
from tests.compare import KINDS, check, split

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:Default theta_cutoff")]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
FINE, COARSE = (11, 12), (5, 6)


def same(layer, inputs, parts, run=None):
    layer.__deepcopy__ = lambda _: layer  # attention holds an op, which cannot be copied, and no layer here has state
    return check(lambda layer, *args: layer(*args), inputs, parts, layer, run, **CLOSE)


def same_when_split(mesh, layer, inputs, dims=(-2,), kinds=KINDS):
    def without_gather(layer, *args):
        with shardwise.no_gather():
            return layer(*args)

    for dim in dims:
        for kind in kinds:
            parts = [split(x, mesh, dim % x.ndim, kind) for x in inputs]
            result = same(layer, inputs, parts, without_gather)
            assert isinstance(result, shardwise.ShardTensor)


class LookUp(nn.Module):
    """Each row of the result is a weighted sum of three rows, which lie near its own place but follow no formula."""

    def __init__(self, rows_in, rows_out):
        super().__init__()
        near = torch.arange(rows_out)[:, None] * rows_in // rows_out + torch.randint(-2, 3, (rows_out, 3))
        self.register_buffer("table", near.clamp(0, rows_in - 1))
        self.register_buffer("gain", torch.rand(rows_out, 1))
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, x):
        x.data_ptr()  # as a fused kernel would
        assert x.numel(), "CUDA launches no kernel on an empty grid"
        return self.weighted(x[:, self.table]) * self.gain

    def weighted(self, rows):
        return torch.einsum("brkc,k->brc", rows, self.weight)


def cut(layer, results, sources):
    rows = torch.arange(results.start, results.stop).clamp(max=len(layer.table) - 1)
    return {"table": (layer.table[rows] - sources.start).clamp(0, sources.length - 1), "gain": layer.gain[rows]}


TABLES = RowTables(lambda layer: (torch.arange(len(layer.table)).repeat_interleave(3), layer.table.flatten()), cut)


@register_handler(f"{__name__}:LookUp", "self x")
@eager_only
def look_up(call):
    def kernel(band, x, weight):
        band.weight = weight
        return call.kernel.original(band, x)

    layer = call["self"]
    return run_on_bands(
        kernel, layer, TABLES, 1, len(layer.table), batch_dims=1, sources=[call["x"]], weights=[layer.weight]
    )


@pytest.mark.mesh(3)
def test_a_module_with_a_table_of_rows(mesh):
    for rows_in, rows_out in (13, 13), (13, 2), (4, 17):
        layer, x = LookUp(rows_in, rows_out), torch.randn(3, rows_in, 4, requires_grad=True)
        same_when_split(mesh, layer, [x], dims=(0, 1, 2))
    layer.gain = layer.gain * 2  # a new buffer, as `to` makes
    same_when_split(mesh, layer, [x], dims=[1])


@pytest.mark.mesh(2)
def test_a_table_that_is_written_to_is_cut_again_if_its_values_have_changed(mesh):
    layer, x = LookUp(13, 13), torch.randn(3, 13, 4, requires_grad=True)
    same_when_split(mesh, layer, [x], dims=[1])
    for _ in range(2):
        layer.load_state_dict(LookUp(13, 13).state_dict())
        same_when_split(mesh, layer, [x], dims=[1])
    cached = bands._bands_of(layer, TABLES)
    layer.table.copy_(layer.table.clone())  # as DDP's broadcast does
    assert bands._bands_of(layer, TABLES) is cached


@pytest.mark.mesh((2, 2))
def test_a_table_of_rows_on_two_mesh_dims(mesh):
    layer, x = LookUp(13, 9), torch.randn(3, 13, 4, requires_grad=True)
    for dims in (0, 1), (2, 1), (0, 2):
        same(layer, [x], [shardwise.shard(x.detach(), dims, mesh).requires_grad_()])


def harmonics():
    torch.manual_seed(0)
    return import_module("torch_harmonics")


def field(channels, grid):
    return torch.randn(2, channels, *grid, requires_grad=True)


@pytest.mark.libraries
@pytest.mark.mesh(3)
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"optimized_kernel": False}], ids=str)
def test_disco_convolutions(mesh, options):
    library = harmonics()
    for grid, channels, more in [
        (FINE, 4, {}),
        (FINE, 2, {"theta_cutoff": 1.2, "bias": False}),  # fewer channels take another backward; the halo is wide
        (COARSE, 6, {"grid_out": "legendre-gauss", "groups": 2, "basis_type": "zernike"}),
    ]:
        layer = library.DiscreteContinuousConvS2(4, channels, FINE, grid, 3, **options, **more)
        same_when_split(mesh, layer, [field(4, FINE)])
        if "fused" not in options:
            transposed = library.DiscreteContinuousConvTransposeS2(4, channels, grid, FINE, 3, **options, **more)
            same_when_split(mesh, transposed, [field(4, grid)])
    same_when_split(mesh, layer, [field(4, FINE)], dims=(0, 1, 3), kinds=["ragged"])


@pytest.mark.libraries
@pytest.mark.mesh(3)
def test_neighbourhood_attention(mesh):
    library = harmonics()
    layer = library.NeighborhoodAttentionS2(4, FINE, FINE, num_heads=2, use_qknorm=True, theta_cutoff=0.7)
    same_when_split(mesh, layer, [field(4, FINE)], dims=(0, 2, 3))
    for source, result in (FINE, COARSE), (COARSE, FINE):
        layer = library.NeighborhoodAttentionS2(4, source, result, grid_in="legendre-gauss", out_channels=2)
        inputs = [field(4, result), field(4, source), field(4, source)]
        same_when_split(mesh, layer, inputs)
        for plain in [0], [1, 2]:
            parts = [x if i in plain else split(x, mesh, 2, "ragged") for i, x in enumerate(inputs)]
            same(layer, inputs, parts)
    layer = library.NeighborhoodAttentionS2(2, (5, 2), (5, 2), optimized_kernel=False)
    same_when_split(mesh, layer, [field(2, (5, 2))], kinds=["empty"])


@pytest.mark.libraries
@pytest.mark.mesh(3)
@pytest.mark.parametrize("mode", ["bilinear", "bilinear-spherical"])
def test_resampling(mesh, mode):
    library = harmonics()
    for source, result in (FINE, COARSE), (COARSE, FINE):
        for grid in "equiangular", "legendre-gauss":  # the second lacks the poles
            layer = library.ResampleS2(*source, *result, grid_in=grid, mode=mode)
            same_when_split(mesh, layer, [field(3, source)], dims=(1, 2, 3))


@pytest.mark.libraries
@pytest.mark.mesh(2)
def test_the_cases_of_the_gpu_check(mesh):
    for case in SPHERE.values():
        assert case(mesh, "float32") < 0.01
        assert case(mesh, "bfloat16") <= 1


@pytest.mark.libraries
def test_plan_sees_the_bands():
    library, grid = harmonics(), (48, 96)
    model = nn.Sequential(
        library.DiscreteContinuousConvS2(16, 16, grid, grid, 3),
        library.NeighborhoodAttentionS2(16, grid, grid),
        library.ResampleS2(*grid, *grid, grid_out="legendre-gauss"),
    )
    one, two = (
        shardwise.plan(lambda x: model(x).sum().backward(), field(16, grid), dim=2, ranks=ranks) for ranks in (1, 2)
    )
    assert two.peak < 0.62 * one.peak


@pytest.mark.libraries
@pytest.mark.mesh(2)
def test_the_tables_for_tensor_cores(mesh, monkeypatch):
    """Their kernels need a GPU, so this checks that a band's tables are the whole tables' rows."""
    from shardwise._layout.halo import Rows
    from shardwise.integrations.kernels.torch_harmonics import _cut_convolution

    library = harmonics()
    monkeypatch.setattr(library.disco.convolution, "_kpacked_build_available", lambda: True)
    layer = library.DiscreteContinuousConvS2(2, 2, FINE, FINE, (2, 2), basis_type="harmonic")
    band = _cut_convolution(layer, Rows(2, 4, 3), Rows(2, 2, 7), transposed=False)
    offsets = layer.psi_kpacked_offset[4:8]
    entries = slice(offsets[0], offsets[-1])
    assert band["psi_kpacked_K_pad"] == layer.psi_kpacked_K_pad
    assert torch.equal(band["psi_kpacked_offset"], offsets - offsets[0])
    assert torch.equal(band["psi_kpacked_vals"], layer.psi_kpacked_vals[entries])
    assert torch.equal(band["psi_kpacked_idx"], layer.psi_kpacked_idx[entries] - torch.tensor([2, 0]))


@pytest.mark.libraries
@pytest.mark.mesh(2)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(mesh, fullgraph):
    library = harmonics()
    model = nn.Sequential(
        library.DiscreteContinuousConvS2(2, 2, FINE, COARSE, 3),
        nn.GELU(),
        library.NeighborhoodAttentionS2(2, COARSE, COARSE),
    )
    compiled, x = torch.compile(lambda model, x: model(x), backend="aot_eager", fullgraph=fullgraph), field(2, FINE)

    def without_gather(model, x):
        with shardwise.no_gather():
            return compiled(model, x)

    run = compiled if fullgraph else without_gather
    same(model, [x], [split(x, mesh, 2, "ragged")], run)


@pytest.mark.libraries
@pytest.mark.mesh(2)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_resampling_inside_a_transform(mesh):
    layer, x = harmonics().ResampleS2(*FINE, *COARSE), field(2, FINE).detach()

    def gradient(x):
        return torch.func.grad(lambda gain: (layer(x) * gain).square().sum())(torch.ones(COARSE[1]))

    check(gradient, [x], [split(x, mesh, 2, "chunk")], **CLOSE)
