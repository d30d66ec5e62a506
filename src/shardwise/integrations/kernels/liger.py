"""Liger's layers, in its package and as hub kernels. Its losses are in `liger_losses.py`.

A kernel that overwrites an input or an incoming gradient uses it as scratch memory, so no rule calls that a write.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler, register_rule, with_rule


def in_all(name: str) -> str:
    """A kernel in each of Liger's backends, and in the hub's package, whose name has the id of its build."""
    return f"liger_kernel.ops.*:{name} *liger_kernels*:{name}"


register_rule(
    in_all("LigerRMSNormFunction"),
    "X W eps offset casting_mode in_place row_mode",
    "X: ... _, W: _ -> ... _",
)
register_rule(in_all("LigerLayerNormFunction"), "X W B eps", "X: ... _, W: _, B: _ -> ... _")
register_rule(
    in_all("LigerFusedAddRMSNormFunction"),
    "X R W eps offset casting_mode in_place",
    "X: ... _, R: ... _, W: _ -> ... _, ... _",
)
register_rule(in_all("LigerPolyNormFunction"), "X W B eps in_place", "X: ... _, W: _, B: _? -> ... _")
register_rule(in_all("LigerDyTFunction"), "x alpha gamma beta", "x: ... _, alpha: _?, gamma: _, beta: _ -> ... _")
register_rule(in_all("LigerSoftmaxFunction"), "input_", "input_: ... _ -> ... _")

register_rule(in_all("LigerSiLUMulFunction"), "a b gate_multiplier down_multiplier", "a: ..., b: ... -> ...")
register_rule(in_all("LigerFusedGateUpSiLUMulFunction"), "y in_place", "y: ... _ -> ... _")
register_rule(in_all("LigerGELUMulFunction"), "a b", "a: ..., b: ... -> ...")
register_rule(in_all("LigerReLUSquaredFunction"), "X", "X: ... -> ...")
register_rule(
    in_all("LigerMLPFunction"),
    "input gate_weight up_weight down_weight gate_multiplier down_multiplier",
    "input: ... _, gate_weight: _ _, up_weight: _ _, down_weight: _ _ -> ... _",
)
register_rule(
    in_all("LigerFusedMoEFunction"),
    "x gate_up_proj down_proj top_k_index top_k_weights",
    "x: n _, gate_up_proj: _ _ _, down_proj: _ _ _, top_k_index: n _, top_k_weights: n _ -> n _",
)

register_rule(
    f"{in_all('LigerRopeFunction')} {in_all('_LigerRopeCuTeDSLFunction')}",
    "q k cos sin position_ids unsqueeze_dim rotary_dim?",
    "q: b h t _, k: b h t _, cos: b? t _, sin: b? t _ -> b h t _, b h t _",
    grouped="h",
    unread="position_ids",
)
register_rule(
    in_all("LigerQwen2VLMRopeFunction"),
    "q k cos sin mrope_section unsqueeze_dim",
    "q: b h t _, k: b h t _, cos: _ b t _, sin: _ b t _ -> b h t _, b h t _",
    grouped="h",
)
register_rule(  # the kernel reads the first sample's angles for all samples
    in_all("LigerLlama4RopeFunction"),
    "q k freqs_cis BLOCK_SIZE",
    "q: b t h _, k: b t h _, freqs_cis: _? t _ -> b t h _, b t h _",
    grouped="h",
)

_MODULATED = KernelRule("X: ... _, W: _, scale: ... _, shift: ... _ -> ... _")


@register_handler(in_all("LigerModulatedRMSNormFunction"), "X W scale shift eps offset casting_mode in_place")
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
    in_all("LigerGroupNormFunction"),
    "X affine_scaling_weight affine_shifting_bias num_channels num_groups eps",
)
def _group_norm(call: KernelCall) -> Tensor:
    """The kernel needs whole groups. Torch's op, as shardwise runs it, sums their statistics over the ranks."""
    weight, bias = call["affine_scaling_weight"], call["affine_shifting_bias"]
    return F.group_norm(call["X"], call["num_groups"], weight, bias, call["eps"]).to(call["X"].dtype)


@register_handler(in_all("apply_tiled_mlp"), "fn mlp_module x num_shards compute_params")
def _tiled_mlp(call: KernelCall) -> Any:
    """The hub's copy takes the weights' gradients from the module in backward, where they would not be summed."""
    function, module = call["fn"], call["mlp_module"]
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in module.modules()):
        return checkpoint(function, module, call["x"], use_reentrant=False)  # on plain tiles, ranks would draw alike
    return _in_tiles(function, module, call["x"], call["num_shards"])


@with_rule("apply_tiled_mlp", "x: ... _ -> ... _")
def _in_tiles(
    function: Callable[[nn.Module, Tensor], Tensor], module: nn.Module, x: Tensor, count: int | None
) -> Tensor:
    """Without a `count`, a tile has as many tokens as features."""
    tiles = x.split(x.shape[-1], -2) if count is None else x.chunk(max(count, 1), -2)
    return torch.cat([checkpoint(function, module, tile, use_reentrant=False) for tile in tiles], -2)
