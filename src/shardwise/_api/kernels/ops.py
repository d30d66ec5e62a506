"""Where the calls of an op reach its kernel.

A custom op with a rule that torch's own ops could have takes their cached programs, as long as no operand has to be
cut or moved. That takes a quarter of the time in Python.
"""

from functools import partial
from typing import Any

import torch

from shardwise._api.kernels.call import Kernel, KernelCall
from shardwise._api.kernels.planning import Unusable
from shardwise._api.kernels.rules import KernelRule, Labelling, pattern_of
from shardwise._dispatch.call import Call
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._dispatch.registry import RULES, DimLabels, Rule, decomposition
from shardwise._tensor.core import ShardTensor
from shardwise._torch.dispatcher import OpOverload, has_fake_kernel


def intercept_op(op: OpOverload, kernel: Kernel) -> None:
    """Call this when the kernel is new, and when it has got a user's rule."""
    handler, rule = partial(_on_split_tensors, kernel), _ordinary_rule(op, kernel)
    decomposition(op, "first", lambda *args, **kwargs: rule is None)(handler)
    if rule is not None:
        RULES.add(op, Rule(partial(_dims_if_in_place, kernel, rule)))
        decomposition(op, "across")(handler)
    intercept_ops([op.name()])


def _on_split_tensors(kernel: Kernel, call: Call) -> Any:
    return kernel.on_split_tensors(call.args, call.kwargs, NotImplemented)


def _ordinary_rule(op: OpOverload, kernel: Kernel) -> KernelRule | None:
    rule = kernel.entries[0].way if kernel.entries else None
    if type(rule) is not KernelRule or rule.halo or rule.when or rule.unread or rule.named or kernel.written:
        return None
    labelling = Labelling(*rule.labelling)
    is_special = labelling.added or labelling.grouped or labelling.mean or labelling.written
    is_custom = op.namespace != "aten" and torch.Tag.nondeterministic_seeded not in op.tags and has_fake_kernel(op)
    return rule if is_custom and not is_special else None


def _dims_if_in_place(kernel: Kernel, rule: KernelRule, call: Call) -> DimLabels | None:
    """None leaves the call to the kernel, which also explains a gather and sees to empty pieces."""
    try:
        plan, tensors = KernelCall(kernel, call.args, call.kwargs).plan(rule)
    except Unusable:
        return None
    given = [x._spec.layout if type(x) is ShardTensor else plan.mesh.whole for x in tensors]
    if plan.traced or plan.inputs != given or any(0 in split.sizes for cut in plan.cuts.values() for split in cut):
        return None
    return pattern_of(Labelling(*rule.labelling))(call)
