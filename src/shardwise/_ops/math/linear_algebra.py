"""Factorisations, solvers and other ops on batches of matrices. Most split only the batch."""

from typing import Any

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.pattern import Pattern
from shardwise._dispatch.registry import DimLabels, decomposition
from shardwise._dispatch.writes import refuse_resize
from shardwise._layout.arranging import one_range_each
from shardwise._ops.pieces import own_piece, wrap_result
from shardwise._ops.rules import LabelFunction, dims_named, independent_except, rule
from shardwise._tensor.core import ShardTensor


def _batched_rule(ops: str, dims: Any) -> None:
    rule(ops, dims, takes_empty=True)  # a padded matrix would be singular


_batched_rule(
    """_linalg_slogdet _linalg_eigh _linalg_svd linalg_slogdet linalg_eig linalg_eigvals
    _linalg_eigvals linalg_eigh linalg_eigvalsh linalg_svd linalg_svdvals linalg_qr geqrf linalg_polar
    linalg_cholesky linalg_cholesky_ex cholesky cholesky_inverse linalg_inv linalg_inv_ex linalg_matrix_exp
    linalg_matrix_sqrth linalg_matrix_power linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_ldl_factor
    linalg_ldl_factor_ex tril triu""",
    "... _ _",
)
rule("_linalg_det linalg_det", "... _ _")  # of an empty batch they have no second derivative
_batched_rule("linalg_pinv linalg_matrix_rank", "... _ _, ..., ...")
_batched_rule("cholesky_solve triangular_solve", "... _ _, ... _ _")
_batched_rule("lu_unpack", "... _ _, ... _")
rule("linalg_householder_product", "... _ _, ... _")
rule("ormqr", "... _ _, ... _, ... _ _")
_batched_rule("linalg_ldl_solve", "... _ _, ... _, ... _ _")

_MATRICES, _VECTORS = Pattern("... _ _, ... _ _"), Pattern("... _ _, ... _")


def solve_labels(call: Call) -> DimLabels | None:
    """Label a linear solve. As in torch, the right-hand side is a batch of vectors if its shape allows that."""
    a, b = (operand.tensor for operand in call.operands)
    return (_VECTORS if b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1]) else _MATRICES)(call)


def right_hand_sides(factors: str) -> LabelFunction:
    """Return the rule of a solver that takes `factors` and then B, whose columns are independent problems.

    With `left=False` its rows are.
    """
    columns, rows = (Pattern(f"{factors}, ... {b} -> ... {b}") for b in ("_ columns", "rows _"))
    return lambda call: (columns if call["left"] else rows)(call)


def diag_embed_labels(call: Call) -> DimLabels:
    labels, ndim = iter(range(call.x.ndim - 1)), call.x.ndim + 1
    new = (call["dim1"] % ndim, call["dim2"] % ndim)
    return DimLabels([[*range(call.x.ndim - 1), None]], [[None if dim in new else next(labels) for dim in range(ndim)]])


_batched_rule("linalg_solve linalg_solve_ex _linalg_solve_ex", solve_labels)
_batched_rule("linalg_solve_triangular", right_hand_sides("... _ _"))
_batched_rule("linalg_lu_solve", right_hand_sides("... _ _, ... _"))
rule("linalg_cross", lambda call: independent_except(call, dims_named(call, "dim"))._replace(broadcasts=True))
rule("renorm", lambda call: independent_except(call, set(range(call.x.ndim)) - {call["dim"] % call.x.ndim}))
rule("diag_embed", diag_embed_labels, takes_empty=True)


@decomposition("tril triu")
def triangle(call: Call) -> Any:
    """Run `tril` or `triu` on each piece, with the diagonal moved by the position of the piece's corner."""
    call.validate()
    x, layout, diagonal = call.x, call.layout.reduced, call["diagonal"]
    for dim, sign in ((x.ndim - 2, 1), (x.ndim - 1, -1)):
        if layout.on(dim):
            layout, split = one_range_each(layout, dim, x.shape[dim])
            diagonal = diagonal + sign * split.start(call.mesh)
    return wrap_result(call, call.op(own_piece(x, layout), diagonal), layout)


@decomposition("_linalg_check_errors")
def check_own_errors(call: Call) -> None:
    """Let each rank check the error codes of its own matrices."""
    torch.ops.aten._linalg_check_errors(own_piece(call.x, call.layout), call["api_name"], is_matrix=call["is_matrix"])


@decomposition("addbmm_", "first")
def keep_size(call: Call) -> Any:
    """Refuse an `addbmm_` that would resize its target.

    Unlike other writes, this one resizes a target that broadcasts, and a shape-only run does not show that.
    """
    if type(call.x) is ShardTensor:
        refuse_resize(call.op, call.x, Call(torch.ops.aten.addbmm.default, call.args, call.kwargs).output.shape)
    return NotImplemented
