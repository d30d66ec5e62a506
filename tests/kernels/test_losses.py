"""Liger, cut-cross-entropy, TRL's LM head and torch's chunked loss run on pieces, and give one process's results."""

import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import shardwise
from gpu_check.losses import HEAD, HIDDEN, LOSSES, Case, H, T, labels
from shardwise._api.kernels.intercept import kernel_of_function
from shardwise.integrations.kernels import liger as liger_rules
from shardwise.testing._thresholds import thresholds
from tests.compare import check, split
from tests.kernels.interpreter import interpreted
from tests.large import warned

pytestmark = pytest.mark.cpu_only
NEED_CUDA = {"Liger DyT", "Liger MLP"}
"""These have tests of their own."""
SLOW = {"Liger experts", "Liger RoPE of Llama 4", "Liger chunked ORPO", "Liger chunked GRPO"}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in LOSSES if name not in NEED_CUDA]


def compare(case, mesh, **options):
    with interpreted(case.kernel.partition(":")[0]):
        case.compare(mesh, torch.float16 if case.half_only else torch.float32, **options)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_gives_the_values_and_gradients_of_one_process(mesh, name):
    compare(LOSSES[name], mesh, kinds=["chunk", "empty"])


@pytest.mark.slow
@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("name", ["TRL's LM head", "Liger RoPE", "Liger fused loss, mean", "Liger JSD"])
def test_a_sequence_that_is_split_over_two_mesh_dims(mesh, name):
    compare(LOSSES[name], mesh)


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    "name", ["Liger fused loss, mean", "Liger fused loss, class weights and z-loss", "cut-cross-entropy, mean"]
)
def test_a_batch_in_which_no_token_is_scored(mesh, name):
    inputs = [(lambda: torch.full((2, T), -100)) if x is labels else x for x in LOSSES[name].inputs]
    case = replace(LOSSES[name], inputs=inputs)
    if case.library == "cut_cross_entropy":  # in one process, its backward divides by zero
        case = replace(case, call=lambda *args: LOSSES[name].call(*args).detach())
    compare(case, mesh, kinds=["chunk"])


@pytest.mark.mesh(2)
def test_ligers_modulated_norm_with_a_row_for_each_frame_of_one_sample(mesh):
    def call(kernel, x, weight, scale):
        return kernel(x.repeat_interleave(2, 1)[:, :20], weight, scale, None, 1e-6)

    case = replace(LOSSES["Liger modulated norm"], call=call, inputs=[(1, T, H), (H,), (2, H)], gathers=True)
    compare(case, mesh, kinds=["chunk"])


@pytest.mark.mesh(2)
def test_the_chunked_cosine_loss_of_an_older_liger_gathers(mesh):
    """There, an ignored token adds to the loss, so a rank without scored tokens has a part in it too."""
    with interpreted("liger_kernel.chunked_loss"):
        from liger_kernel.chunked_loss.cosine_similarity_loss import LigerFusedLinearCosineSimilarityFunction as Loss
    masked = Loss.distillation_loss_fn
    unmasked = staticmethod(lambda student, teacher, target, ignore_index, beta: masked(student, teacher, beta=beta))
    with (
        patch.object(Loss, "distillation_loss_fn", unmasked),
        patch.object(liger_rules, "_installed", lambda: "0.7.0"),
        warned() as warnings,
    ):
        compare(replace(LOSSES["Liger chunked CosineSimilarity"], gathers=True), mesh, kinds=["chunk"])
    assert "0.8.7 or later" in str(warnings[0].message)


@pytest.mark.mesh(2)
def test_a_mean_in_float16_whose_sum_would_overflow(mesh):
    def call(kernel, logits, target):
        return kernel(logits.flatten(0, 1), target.flatten(), None)[0]

    def logits():
        return torch.tensor([0.0, 30000.0]).repeat(2, T, 1).requires_grad_()

    inputs = [logits, lambda: torch.zeros(2, T, dtype=torch.int64)]
    compare(Case("liger_kernel.ops:LigerCrossEntropyFunction", call, inputs, half_only=True), mesh)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_cut_cross_entropy_without_triton(mesh, reduction, stance):
    def call(kernel, *inputs):
        return kernel(*inputs, softcap=5.0, reduction=reduction, shift=True, impl="torch_compile")

    with torch.compiler.set_stance(stance):
        compare(Case("cut_cross_entropy:linear_cross_entropy", call, [HIDDEN, HEAD, labels]), mesh)


@pytest.mark.slow
@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["TRL's LM head", "Liger RMS norm", "Liger fused loss, mean"])
def test_compiled(mesh, name):
    compare(LOSSES[name], mesh, kinds=["chunk", "empty"], wrap=lambda call: torch.compile(call, backend="aot_eager"))


@pytest.mark.mesh(2)
def test_the_ranks_share_out_trls_tiles_and_scored_tokens(mesh):
    kernels, tiles = import_module("trl.kernels.chunked_logprob"), []
    fold = kernels._forward_tile

    def watched(tile, *args, **kwargs):
        tiles.append(tuple(tile.shape))
        fold(tile, *args, **kwargs)

    hidden, head, target = torch.ones(12, H), torch.ones(16, H), torch.zeros(12, dtype=torch.int64)
    for rows, kind, tile in ((12, "chunk", (6, 16)), (4, "chunk", (6, 8)), (12, "empty", (6, 16))):
        with thresholds(TILE_TOKENS=rows, NARROWEST_TILE=4), patch.object(kernels, "_forward_tile", watched):
            found = kernels.ChunkedLogProbFunction.apply(split(hidden, mesh, 0, kind), head, None, target, 1.0, 16)[0]
        torch.testing.assert_close(shardwise.full(found), -torch.full((12,), 16.0).log())
        assert set(tiles) == {tile}
        tiles.clear()


@pytest.mark.mesh(2)
def test_the_hubs_copy_of_liger(mesh, tmp_path):
    """The hub's package has these modules too, under a name with the id of its build."""
    package = tmp_path / str(mesh.get_rank()) / "_liger_kernels_cuda_0123abc"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    with interpreted("liger_kernel.ops"), patch.object(sys, "path", [*sys.path, str(package.parent)]):
        (package / "rms_norm.py").symlink_to(sys.modules["liger_kernel.ops.rms_norm"].__file__)
        compare(replace(LOSSES["Liger RMS norm"], kernel=f"{package.name}.rms_norm:LigerRMSNormFunction"), mesh)


@pytest.mark.slow
@pytest.mark.mesh(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_ligers_tiled_mlp_as_a_module(mesh, compiled):
    def call(mlp, x):
        return mlp(x)

    with interpreted("liger_kernel.transformers"), shardwise.no_gather():
        from liger_kernel.transformers import LigerTiledSwiGLUMLP

        torch.manual_seed(0)
        mlp = shardwise.sync(LigerTiledSwiGLUMLP(SimpleNamespace(hidden_size=4, intermediate_size=8)))
        x, run = (
            torch.randn(1, T, 4, requires_grad=True),
            torch.compile(call, backend="aot_eager", disable=not compiled),
        )
        for kind in ("ragged", "empty"):
            check(call, [x], [split(x, mesh, 1, kind)], mlp, run)


@pytest.mark.mesh(2)
def test_a_tiled_mlp_with_dropout_draws_each_tokens_mask_apart(mesh):
    with interpreted("liger_kernel.ops"), shardwise.no_gather():
        x = split(torch.ones(1, 8, 64, requires_grad=True), mesh, 1, "chunk")
        y = sys.modules["liger_kernel.ops"].apply_tiled_mlp(lambda mlp, rows: mlp(rows), torch.nn.Dropout(), x)
        y.sum().backward()
    assert len(shardwise.full(y)[0].detach().unique(dim=0)) == 8
    assert torch.equal(shardwise.full(x.grad), shardwise.full(y))


@pytest.mark.mesh(2)
def test_an_entropy_that_is_only_logged_costs_nothing_in_backward(mesh):
    kernels = import_module("trl.kernels.chunked_logprob")
    hidden, target = split(torch.ones(6, H, requires_grad=True), mesh, 0), torch.zeros(6, dtype=torch.int64)
    with patch.object(kernels, "_backward_tile", wraps=kernels._backward_tile) as fold:
        kernels.ChunkedLogProbFunction.apply(hidden, torch.ones(4, H), None, target, 1.0, 4)[0].sum().backward()
    assert fold.call_args.kwargs["HAS_ENTROPY_GRAD"] is False


@pytest.mark.mesh(2)
def test_ligers_dyt(mesh):
    """Its backward asks the device for its number of cores, and only for an NPU does it have a default."""
    with interpreted("liger_kernel.ops"), patch("liger_kernel.ops.dyt.infer_device", lambda: "npu"):
        compare(LOSSES["Liger DyT"], mesh, kinds=["chunk", "empty"])


@pytest.mark.mesh(2)
def test_the_rule_of_ligers_mlp(mesh):
    """Its Function insists on CUDA, so torch's ops take its place behind its own signature and its rule."""

    def in_torch(x, gate, up, down):
        assert not isinstance(x, shardwise.ShardTensor)
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    with interpreted("liger_kernel.ops"):
        function = sys.modules["liger_kernel.ops"].LigerMLPFunction
        with patch.object(kernel_of_function(function), "original", in_torch):

            def call(kernel, x, *weights):
                return (kernel if isinstance(x, shardwise.ShardTensor) else in_torch)(x, *weights)

            compare(replace(LOSSES["Liger MLP"], call=call), mesh)


@pytest.mark.slow
@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["DPO", "CPO", "SimPO"])
def test_ligers_losses_of_whole_sequences_gather_and_say_why(mesh, name):
    def call(kernel, x, head, target):
        return kernel(compiled=False, **({"use_ref_model": False} if name == "DPO" else {}))(head, x, target)[0]

    case = Case(f"liger_kernel.chunked_loss:LigerFusedLinear{name}Loss", call, [HIDDEN, HEAD, labels])
    with pytest.raises(shardwise.ShardError, match="whole sequences"):
        compare(case, mesh, kinds=["chunk"])
    compare(replace(case, gathers=True), mesh, kinds=["empty"])
