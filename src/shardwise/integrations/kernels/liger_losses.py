"""Liger's losses, in its package and as hub kernels. Their rows are tokens, with batch and sequence flattened."""

from functools import cache
from importlib.metadata import distributions
from typing import Any

import torch
from torch.torch_version import TorchVersion

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler, register_rule
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of
from shardwise.integrations.kernels.liger import in_all

_OPTIONS = (
    "ignore_index lse_square_scale label_smoothing reduction softcap return_z_loss return_token_accuracy "
    "return_predicted_tokens"
)


def _by_reduction(operands: str) -> dict[str, KernelRule]:
    """The results are the loss, the z-loss, the accuracy and the predicted tokens."""
    return {"none": KernelRule(f"{operands} -> n, n, n, n"), "sum": KernelRule(f"{operands} -> , , , n", summed="n")}


_PLAIN_RULES = _by_reduction("_input: n _, target: n, weight: _")
_FUSED_RULES = _by_reduction("_input: n _, weight: _ _, target: n, bias: _, ce_weight: _")


@register_handler(in_all("LigerCrossEntropyFunction"), f"_input target weight {_OPTIONS} loss_dtype? in_place?")
def _cross_entropy(call: KernelCall) -> Any:
    return _reduced(call, _PLAIN_RULES, "weight", call["_input"].shape[-1])


@register_handler(
    in_all("LigerFusedLinearCrossEntropyFunction"),
    f"_input weight target bias ce_weight {_OPTIONS} accum_dtype use_token_scaling ce_impl? ce_mode? chunk_mem_const?",
)
def _fused_cross_entropy(call: KernelCall) -> Any:
    return _reduced(call, _FUSED_RULES, "ce_weight", call["weight"].shape[0])


def _reduced(call: KernelCall, rules: dict[str, KernelRule], weights: str, classes: int) -> Any:
    """The ranks add up their losses. The accuracy is a mean under any reduction, so it comes from the predictions."""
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


def _labelled(shift_labels: Any, ignore_index: int, _input: Any, p: Any, student_input: Any) -> Any:
    rows = next(x for x in (_input, p, student_input) if x is not None)
    return rows.shape[0] if shift_labels is None else (shift_labels != ignore_index).sum()


def _divergence(name: str, signature: str, operands: str, count: Any = _labelled) -> None:
    """Every reduction but these two is a mean, and so is the loss of a kernel that has no such argument."""
    register_rule(name, signature, f"{operands} -> n _", when={"reduction": "none"})
    register_rule(name, signature, f"{operands} ->", summed="n", when={"reduction": "sum"})
    register_rule(name, signature, f"{operands} ->", mean="n", count=count)


_divergence(
    in_all("LigerKLDivLossFunction"), "y_pred y_true reduction log_target eps", "y_pred: n _, y_true: n _", None
)
_divergence(
    in_all("LigerTVDLossFunction"), "p q shift_labels reduction ignore_index", "p: n _, q: n _, shift_labels: n"
)
_divergence(
    in_all("LigerJSDFunction"),
    "_input target shift_labels beta ignore_index jsd_impl? jsd_mode?",
    "_input: n _, target: n _, shift_labels: n",
)
_STUDENT, _TEACHER = "student_input: n _, student_weight: _ _", "teacher_input: n _, teacher_weight: _ _"
_divergence(
    in_all("LigerFusedLinearJSDFunction"),
    "student_input student_weight teacher_input teacher_weight shift_labels jsd_beta ignore_index temperature "
    "accum_dtype? jsd_impl? jsd_mode?",
    f"{_STUDENT}, {_TEACHER}, shift_labels: n",
)
_divergence(
    in_all("LigerFusedLinearKLDivFunction"),
    "student_input student_weight target shift_labels reduction ignore_index temperature eps accum_dtype",
    f"{_STUDENT}, target: n _, shift_labels: n",
)
register_rule(
    in_all("LigerFusedCETVDFunction"),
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
    """With the same signature, 0.6 divides by the number of rows, and the cosine loss of 0.7 scores ignored tokens."""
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
@register_handler(f"{in_all('GrpoLossFunction')} {in_all('LigerFusedLinearScoreCenteringFunction')}", "*")
def _loss_of_sequences(call: KernelCall) -> Any:
    """Liger divides `num_items_in_batch` by the number of processes, although the ranks of a split have one batch."""
    if call.get("num_items_in_batch") is not None:
        ranks = leaves_of(call.arguments, ShardTensor)[0].device_mesh.size()
        call = call.with_arguments(num_items_in_batch=call["num_items_in_batch"] * ranks)
    return call.run_whole("it takes its gradient from whole sequences, inside its forward. TRL's own losses run split")
