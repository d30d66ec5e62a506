"""The fused kernels that a GPU takes for dropout and resizing, run here on whichever device is at hand."""

import re
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import shardwise
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._ops import fusing
from tests.compare import check, split
from tests.helpers.counting import Kernels


@contextmanager
def fused(mesh, compiled=False):
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(fusing, DEVICE_TYPES={mesh.device_type}, ELEMENTS=0))
        stack.enter_context(torch.compiler.set_stance("default" if compiled else "force_eager"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "shardwise cannot compile")
        stack.callback(intercept_ops)  # which forgets the programs
        intercept_ops()
        yield


def dropped(x):
    torch.manual_seed(3)
    return torch.native_dropout(x, 0.3, True)[0]


@pytest.mark.mesh(2, (2, 2))
def test_a_fused_mask_has_the_values_of_an_unfused_one(mesh):
    for shape, kind in (((5, 40, 64), "ragged"), ((3, 20, 7, 33), "empty"), ((2, 999), "ragged")):
        x = split(torch.ones(shape), mesh, (1, 0)[: mesh.ndim], kind)
        want = dropped(x).full_tensor()
        with fused(mesh):
            assert torch.equal(dropped(x).full_tensor(), want)


RESIZINGS = [
    ((2, 3, 9), {"size": 20, "mode": "linear"}),
    ((2, 3, 9, 5), {"scale_factor": 2, "mode": "bilinear"}),
    ((2, 3, 9, 5), {"scale_factor": 2, "mode": "bilinear", "align_corners": True}),
    ((2, 3, 19, 8), {"size": (7, 30), "mode": "bilinear"}),
    ((1, 2, 9, 1), {"size": (1, 3), "mode": "bilinear", "align_corners": True}),
    ((1, 2, 9, 6), {"size": (14, 5), "mode": "bicubic"}),
    ((1, 2, 7, 4, 3), {"size": (11, 9, 4), "mode": "trilinear"}),
]


@pytest.mark.mesh(3, (2, 2))
def test_fused_resizing_equals_one_process(mesh):
    def with_its_gradient(x, **options):
        y = F.interpolate(x, **options)
        return y, *torch.autograd.grad(y.square().sum(), x, create_graph=True)

    with fused(mesh), shardwise.no_gather():
        for shape, options in RESIZINGS:
            whole = torch.randn(shape, dtype=torch.float64, requires_grad=True)
            for dims, kind in (((2, 0), "ragged"), ((len(shape) - 1, 1), "empty")):
                check(partial(with_its_gradient, **options), [whole], [split(whole, mesh, dims[: mesh.ndim], kind)])


def resized(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("layer", [dropped, resized])
@pytest.mark.slow
def test_the_compiler_makes_one_pass_of_at_most_three_times_torchs_bytes(mesh, layer):
    x = split(torch.randn(2, 8, 128, 32).bfloat16(), mesh, 2, "chunk")
    want = layer(x).full_tensor()
    with fused(mesh, compiled=True):
        y, (code,) = run_and_get_code(layer, x)
        with Kernels() as ours:
            layer(x)
    with Kernels() as plain:
        layer(x.to_local())
    torch.testing.assert_close(y.full_tensor(), want, **({"atol": 0, "rtol": 0} if layer is dropped else {}))
    assert len(re.findall(r"buf\d+ = empty_strided", code)) == 1, code
    assert ours.bytes <= 3 * plain.bytes


@pytest.mark.mesh(2)
def test_without_a_compiler_the_formula_runs_with_a_warning(mesh):
    def broken(graph, inputs):
        raise FileNotFoundError("no compiler")

    double = fusing.define_fused_op("double(Tensor x) -> Tensor", lambda x: x * 2)
    with patch.object(torch, "compile", partial(torch.compile, backend=broken)):
        with pytest.warns(UserWarning, match="runs it unfused"):
            assert double(torch.ones(2)).tolist() == [2, 2]
        with warnings.catch_warnings(action="error"):
            assert double(torch.ones(1)).tolist() == [2]
