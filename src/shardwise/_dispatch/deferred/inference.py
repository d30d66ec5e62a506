"""Infers the shapes that a call on plain tensors will give, and how its dims relate, without running it."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._cache import BoundedCache
from shardwise._dispatch.call import ArgumentSlot, Call, Geometry, Operand, parameters_of, tensor_arguments
from shardwise._dispatch.propagation import may_split
from shardwise._dispatch.writes import rule_for_write
from shardwise._layout import MeshInfo
from shardwise._torch.dispatcher import (
    OpOverload,
    disable_current_modes,
    is_any_autocast_enabled,
    skipping_interception,
)
from shardwise._torch.tensors import storage_id
from shardwise._torch.tracing import active_fake_mode, reproxied, symbolic_key, uncached_fake_mode

_WHOLE = MeshInfo("plain", (), (0,), (), ()).whole
_FACTORIZATIONS = {"cholesky", "cholesky_inverse", "inverse", "linalg_cholesky", "linalg_inv", "linalg_solve"}
_FACTORIZATIONS |= {"linalg_lu_factor", "linalg_ldl_factor"}
"""These ops are never deferred, because programs catch their errors to try again with a larger diagonal."""

DimSources = tuple[tuple[int, int], ...] | None
"""The pairs of an operand's index and its dim, of which a range of a result's dim reads the same range.

It is None if that range reads more. For the rows of `a @ b`, it is `((0, 0),)`.
"""


class CallInfo(NamedTuple):
    """What is known of a call before it runs."""

    slots: list[ArgumentSlot]
    """The places of the tensors among the arguments."""
    results: list[Geometry]
    dim_sources: list[list[DimSources]]
    """The sources of each dim of each result."""
    container: type | None
    """The type that holds the results, or None if the op returns one tensor."""
    size: ArgumentSlot | None
    """The place of the argument that gives the result's shape, if there is one."""
    shares_memory: bool
    """Whether a result has the memory of an operand."""


class _PlainCall(Call):
    """A `Call` without any ShardTensor. It has just the attributes that a rule looks at."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._mode = active_fake_mode()
        self.op, self.args, self.kwargs, self.traced = op, args, kwargs, self._mode is not None
        self.operands = [Operand(p.name, slot, x, _WHOLE) for p, slot, x in tensor_arguments(op, args, kwargs)]
        self.shares_memory = False

    @cached_property
    def _shape_only_result(self) -> Any:
        # Autocast passes over meta tensors.
        mode = self._mode or (uncached_fake_mode() if is_any_autocast_enabled() and self.operands else None)
        storages = set()

        def without_data(operand: Operand) -> Tensor:
            x = operand.tensor
            made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device if mode else "meta")
            storages.add(storage_id(made))
            return made

        with disable_current_modes(), skipping_interception(), mode or nullcontext(), torch.no_grad():
            args, kwargs = self.map_operands(without_data)
            if "device" in parameters_of(self.op) and not mode:
                self.slot("device").put(args, kwargs, torch.device("meta"))
            result = self.op(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        self.shares_memory = any(storage_id(x) in storages for x in results)
        return result


INFERRED: BoundedCache[Any, CallInfo | None] = BoundedCache(4096)
"""The results of `infer_call` in eager code."""


def infer_call(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], autocast: Any) -> CallInfo | None:
    """Return what is known of a call, or None if that depends on values, or if the call is wrong or cannot wait.

    The caller then runs it, and torch gives its own result or error.
    """
    if active_fake_mode():  # its sizes are those of one trace
        return None if _depends_on_values(op, args) else _infer(_PlainCall(op, args, kwargs))
    key = id(op), torch.get_default_dtype(), autocast, symbolic_key(args), symbolic_key(tuple(kwargs.items()))
    try:
        return INFERRED[key]
    except KeyError:
        return INFERRED.store(key, _infer(_PlainCall(op, args, kwargs)))


def _depends_on_values(op: OpOverload, args: Sequence[Any]) -> bool:
    """Return whether the result's shape depends on values.

    Fake tensors do not fail then, but make a symbol that no node would give.
    """
    if op is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


def _must_run_now(call: _PlainCall) -> bool:
    """Return whether deferring would raise an error late, make a sparse gradient dense, or lose a quantized scale."""
    name, parameters = call.op.overloadpacket.__name__, parameters_of(call.op)
    is_sparse = any(call[flag] for flag in ("sparse", "sparse_grad") if flag in parameters)
    checks = name in _FACTORIZATIONS or ("check_errors" in parameters and call["check_errors"])
    return is_sparse or checks or name.startswith("quantize_per_")


def _infer(call: _PlainCall) -> CallInfo | None:
    if _must_run_now(call):
        return None
    try:
        result = call._shape_only_result
    except Exception:
        return None
    tensors = result if isinstance(result, list | tuple) else [result]
    if any(x.layout is not torch.strided or x.is_quantized or x.is_conj() or x.is_neg() for x in tensors):
        return None
    results = [
        out._replace(stride=tuple(map(reproxied, out.stride)), offset=reproxied(out.offset))
        for out in call.outputs
        if out
    ]
    rule = rule_for_write(call.op) if call.operands else None
    dims = rule and rule.relate(call)

    def dim_sources(result: int, dim: int) -> DimSources:
        size = results[result].shape[dim]
        if not dims or not may_split(call, dims, label := dims.outputs[result][dim], size):
            return None
        places = tuple((i, list(labels).index(label)) for i, labels in enumerate(dims.inputs) if label in labels)
        return places or None  # a label that only the result has tells nothing of its ranges

    return CallInfo(
        [operand.slot for operand in call.operands],
        results,
        [[dim_sources(i, dim) for dim in range(len(out.shape))] for i, out in enumerate(results)],
        None if isinstance(result, Tensor) else type(result),
        call.slot(rule.size) if rule and rule.size else None,
        call.shares_memory,
    )
