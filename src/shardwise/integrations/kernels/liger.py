"""These rules cover Liger's layers and losses, in its package and as hub kernels.

A kernel that overwrites an input or an incoming gradient uses it as scratch memory, so no rule calls that a write.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.torch_version import TorchVersion
from torch.utils.checkpoint import checkpoint

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler, register_rule, with_rule
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of


def _in_liger(name: str) -> str:
    """Return a kernel's names in each of Liger's backends, and in the hub's package, whose name has its build's id."""
    return f"liger_kernel.ops.*:{name} *liger_kernels*:{name}"


register_rule(
    _in_liger("LigerRMSNormFunction"),
    "X W eps offset casting_mode in_place row_mode",
    "X: ... _, W: _ -> ... _",
)
register_rule(_in_liger("LigerLayerNormFunction"), "X W B eps", "X: ... _, W: _, B: _ -> ... _")
register_rule(
    _in_liger("LigerFusedAddRMSNormFunction"),
    "X R W eps offset casting_mode in_place",
    "X: ... _, R: ... _, W: _ -> ... _, ... _",
)
register_rule(_in_liger("LigerPolyNormFunction"), "X W B eps in_place", "X: ... _, W: _, B: _? -> ... _")
register_rule(_in_liger("LigerDyTFunction"), "x alpha gamma beta", "x: ... _, alpha: _?, gamma: _, beta: _ -> ... _")
register_rule(_in_liger("LigerSoftmaxFunction"), "input_", "input_: ... _ -> ... _")

register_rule(_in_liger("LigerSiLUMulFunction"), "a b gate_multiplier down_multiplier", "a: ..., b: ... -> ...")
register_rule(_in_liger("LigerFusedGateUpSiLUMulFunction"), "y in_place", "y: ... _ -> ... _")
register_rule(_in_liger("LigerGELUMulFunction"), "a b", "a: ..., b: ... -> ...")
register_rule(_in_liger("LigerReLUSquaredFunction"), "X", "X: ... -> ...")
register_rule(
    _in_liger("LigerMLPFunction"),
    "input gate_weight up_weight down_weight gate_multiplier down_multiplier",
    "input: ... _, gate_weight: _ _, up_weight: _ _, down_weight: _ _ -> ... _",
)
register_rule(
    _in_liger("LigerFusedMoEFunction"),
    "x gate_up_proj down_proj top_k_index top_k_weights",
    "x: n _, gate_up_proj: _ _ _, down_proj: _ _ _, top_k_index: n _, top_k_weights: n _ -> n _",
)

register_rule(
    f"{_in_liger('LigerRopeFunction')} {_in_liger('_LigerRopeCuTeDSLFunction')}",
    "q k cos sin position_ids unsqueeze_dim rotary_dim?",
    "q: b h t _, k: b h t _, cos: b? t _, sin: b? t _ -> b h t _, b h t _",
    grouped="h",
    unread="position_ids",
)
register_rule(
    _in_liger("LigerQwen2VLMRopeFunction"),
    "q k cos sin mrope_section unsqueeze_dim",
    "q: b h t _, k: b h t _, cos: _ b t _, sin: _ b t _ -> b h t _, b h t _",
    grouped="h",
)
register_rule(  # the kernel reads the first sample's angles for all samples
    _in_liger("LigerLlama4RopeFunction"),
    "q k freqs_cis BLOCK_SIZE",
    "q: b t h _, k: b t h _, freqs_cis: _? t _ -> b t h _, b t h _",
    grouped="h",
)

_MODULATED = KernelRule("X: ... _, W: _, scale: ... _, shift: ... _ -> ... _")


@register_handler(_in_liger("LigerModulatedRMSNormFunction"), "X W scale shift eps offset casting_mode in_place")
def _modulated_norm(call: KernelCall) -> Any:
    """Whatever the shape of `scale`, each of its rows serves an equally long run of the rows of `X`."""
    *rows, width = call["X"].shape
    for dims in range(len(rows) + 1):
        if math.prod(rows[:dims]) * width == call["scale"].numel():
            shape = *rows[:dims], *[1] * (len(rows) - dims), width
            given = {name: call[name].reshape(shape) for name in ("scale", "shift") if call[name] is not None}
            return call.with_arguments(**given).run_with_rule(_MODULATED)
    return call.run_whole("each row of its scale serves a part of a dim of X. Give X a dim for those rows")


@register_handler(
    _in_liger("LigerGroupNormFunction"),
    "X affine_scaling_weight affine_shifting_bias num_channels num_groups eps",
)
def _group_norm(call: KernelCall) -> Tensor:
    """Use torch's group norm, which sums the statistics over the ranks. Liger's kernel needs whole groups."""
    weight, bias = call["affine_scaling_weight"], call["affine_shifting_bias"]
    return F.group_norm(call["X"], call["num_groups"], weight, bias, call["eps"]).to(call["X"].dtype)


@register_handler(_in_liger("apply_tiled_mlp"), "fn mlp_module x num_shards compute_params")
def _tiled_mlp(call: KernelCall) -> Any:
    """Run the module on tiles of each piece, in place of Liger's function.

    The hub's copy takes the weights' gradients from the module in backward, where they would not be summed.
    """
    function, module = call["fn"], call["mlp_module"]
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in module.modules()):
        return checkpoint(function, module, call["x"], use_reentrant=False)  # on plain tiles, ranks would draw alike
    return _mlp_in_tiles(function, module, call["x"], call["num_shards"])


@with_rule("apply_tiled_mlp", "x: ... _ -> ... _")
def _mlp_in_tiles(
    function: Callable[[nn.Module, Tensor], Tensor], module: nn.Module, x: Tensor, count: int | None
) -> Tensor:
    """Run `function` on checkpointed tiles of `x`. Without a `count`, a tile has as many tokens as features."""
    tiles = x.split(x.shape[-1], -2) if count is None else x.chunk(max(count, 1), -2)
    return torch.cat([checkpoint(function, module, tile, use_reentrant=False) for tile in tiles], -2)


# The losses. Their rows are tokens, with the batch and the sequence flattened.


_OPTIONS = (
    "ignore_index lse_square_scale label_smoothing reduction softcap return_z_loss return_token_accuracy "
    "return_predicted_tokens"
)


def _rules_by_reduction(operands: str) -> dict[str, KernelRule]:
    """Return a cross entropy's rules. Its results are the loss, the z-loss, the accuracy and the predicted tokens."""
    return {"none": KernelRule(f"{operands} -> n, n, n, n"), "sum": KernelRule(f"{operands} -> , , , n", summed="n")}


_PLAIN_RULES = _rules_by_reduction("_input: n _, target: n, weight: _")
_FUSED_RULES = _rules_by_reduction("_input: n _, weight: _ _, target: n, bias: _, ce_weight: _")


@register_handler(_in_liger("LigerCrossEntropyFunction"), f"_input target weight {_OPTIONS} loss_dtype? in_place?")
def _cross_entropy(call: KernelCall) -> Any:
    return _reduced_loss(call, _PLAIN_RULES, "weight", call["_input"].shape[-1])


@register_handler(
    _in_liger("LigerFusedLinearCrossEntropyFunction"),
    f"_input weight target bias ce_weight {_OPTIONS} accum_dtype use_token_scaling ce_impl? ce_mode? chunk_mem_const?",
)
def _fused_cross_entropy(call: KernelCall) -> Any:
    return _reduced_loss(call, _FUSED_RULES, "ce_weight", call["weight"].shape[0])


def _reduced_loss(call: KernelCall, rules: dict[str, KernelRule], weights: str, classes: int) -> Any:
    """Run a cross entropy on each rank's tokens.

    The ranks add up their losses. The accuracy is a mean under any reduction, so it comes from the predictions.
    """
    if call["reduction"] == "none":
        return call.run_with_rule(rules["none"])
    target, accuracy, predictions = call["target"], call["return_token_accuracy"], call["return_predicted_tokens"]
    scored, is_mean = target != call["ignore_index"], call["reduction"] == "mean"
    count: Any = scored.sum() if is_mean or accuracy else None
    call = call.with_arguments(
        reduction="sum", return_token_accuracy=False, return_predicted_tokens=accuracy or predictions
    )
    if is_mean and (call[weights] is not None or call["_input"].dtype is torch.float16):
        # The kernel itself must divide: the z-loss has another divisor than a weighted loss, and float16 overflows.
        weight = torch.ones(classes, device=target.device) if call[weights] is None else call[weights].float()
        weight = weight / (weight[target * scored] * scored).sum()
        z_scale = call["lse_square_scale"] and call["lse_square_scale"] / max(int(count), 1)
        call, is_mean = call.with_arguments(**{weights: weight}, lse_square_scale=z_scale), False
    loss, z_loss, _, predicted = call.run_with_rule(rules["sum"])
    if is_mean:  # with no target, Liger's mean is zero
        loss, z_loss = (x if x is None else x / count.clamp(min=1) for x in (loss, z_loss))
    right = ((predicted == target) & scored).sum() / count if accuracy else None
    return loss, z_loss, right, predicted if predictions else None


def _count_labelled(shift_labels: Any, ignore_index: int, _input: Any, p: Any, student_input: Any) -> Any:
    rows = next(x for x in (_input, p, student_input) if x is not None)
    return rows.shape[0] if shift_labels is None else (shift_labels != ignore_index).sum()


def _register_divergence(name: str, signature: str, operands: str, count: Any = _count_labelled) -> None:
    """Register a divergence. Any reduction but "none" and "sum" is a mean, as is a loss with no such argument."""
    register_rule(name, signature, f"{operands} -> n _", when={"reduction": "none"})
    register_rule(name, signature, f"{operands} ->", summed="n", when={"reduction": "sum"})
    register_rule(name, signature, f"{operands} ->", mean="n", count=count)


_register_divergence(
    _in_liger("LigerKLDivLossFunction"), "y_pred y_true reduction log_target eps", "y_pred: n _, y_true: n _", None
)
_register_divergence(
    _in_liger("LigerTVDLossFunction"), "p q shift_labels reduction ignore_index", "p: n _, q: n _, shift_labels: n"
)
_register_divergence(
    _in_liger("LigerJSDFunction"),
    "_input target shift_labels beta ignore_index jsd_impl? jsd_mode?",
    "_input: n _, target: n _, shift_labels: n",
)
_STUDENT, _TEACHER = "student_input: n _, student_weight: _ _", "teacher_input: n _, teacher_weight: _ _"
_register_divergence(
    _in_liger("LigerFusedLinearJSDFunction"),
    "student_input student_weight teacher_input teacher_weight shift_labels jsd_beta ignore_index temperature "
    "accum_dtype? jsd_impl? jsd_mode?",
    f"{_STUDENT}, {_TEACHER}, shift_labels: n",
)
_register_divergence(
    _in_liger("LigerFusedLinearKLDivFunction"),
    "student_input student_weight target shift_labels reduction ignore_index temperature eps accum_dtype",
    f"{_STUDENT}, target: n _, shift_labels: n",
)
register_rule(
    _in_liger("LigerFusedCETVDFunction"),
    "student_logits teacher_logits target ignore_index",
    "student_logits: n _, teacher_logits: n _, target: n -> n, n",
)


def _chunked(*kinds: str) -> str:
    return " ".join(f"liger_kernel.chunked_loss.*:LigerFusedLinear{kind}Function" for kind in kinds)


_CHECKED = "0.8.7"


@cache
def _installed() -> str:
    return next((found.version for found in distributions(name="liger-kernel")), "0")


@torch.compiler.assume_constant_result
def _is_older() -> bool:
    return bool(TorchVersion(_installed()) < _CHECKED)


@register_handler(_chunked("JSD", "CosineSimilarity"), "*")
def _older_distillation(call: KernelCall) -> Any:
    """Gather a distillation loss on a release that is older than its rule.

    With the same signature, 0.6 divides by the number of rows, and the cosine loss of 0.7 scores ignored tokens.
    """
    return call.run_whole(f"its rule needs liger-kernel {_CHECKED} or later") if _is_older() else NotImplemented


register_rule(
    _chunked("JSD", "CosineSimilarity"),
    "student_input student_weight teacher_input teacher_weight true_labels student_bias teacher_bias weight_hard_loss "
    "weight_soft_loss beta ignore_index temperature compiled chunk_size return_soft_hard_loss",
    f"{_STUDENT}, {_TEACHER}, true_labels: n, student_bias: _, teacher_bias: _ ->",
    mean="n",
    count=lambda true_labels, ignore_index: (true_labels != ignore_index).sum(),
)


@register_handler(_chunked("DPO", "ORPO", "CPO", "SimPO", "KTO", "GRPO"), "*")
@register_handler(f"{_in_liger('GrpoLossFunction')} {_in_liger('LigerFusedLinearScoreCenteringFunction')}", "*")
def _loss_of_sequences(call: KernelCall) -> Any:
    """Gather a loss of whole sequences.

    Liger divides `num_items_in_batch` by the number of processes, although the ranks of a split have one batch.
    """
    if call.get("num_items_in_batch") is not None:
        ranks = leaves_of(call.arguments, ShardTensor)[0].device_mesh.size()
        call = call.with_arguments(num_items_in_batch=call["num_items_in_batch"] * ranks)
    return call.run_whole("it takes its gradient from whole sequences, inside its forward. TRL's own losses run split")
