"""The gradient of a reshape across cuts.

Autograd takes it as a view of the result's gradient, which is materialised too. Left alone, that view would get the
nearest cuts, which need not be those of the tensor that was reshaped, and it would keep its base alive. The next node
would then move it again, and so hold three copies where one process holds one.
"""

from typing import Any

import torch

from shardwise._layout import Layout
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._torch.autograd import current_autograd_node

_KEY = "shardwise: reshaped"
_RESHAPES = "ViewBackward0", "ReshapeAliasBackward0", "SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2"


def remember_cuts(x: ShardTensor) -> None:
    """Call this when `x` is reshaped across its cuts."""
    node = x.grad_fn
    if node is None or not torch.is_grad_enabled():
        return
    metadata: Any = node.metadata
    if _KEY not in metadata:
        node.register_prehook(_without_bases)
    metadata.setdefault(_KEY, {})[x.output_nr] = x._spec.shape, x._spec.layout.reduced


def remembered_cuts(shape: tuple[int, ...]) -> Layout | None:
    """The layout of the tensor that was reshaped, if the view of this shape that is being taken is its gradient."""
    node = current_autograd_node()
    if node is None or node.name() not in _RESHAPES or torch.is_grad_enabled():
        return None
    source, number = node.next_functions[0]
    known_shape, layout = source.metadata.get(_KEY, {}).get(number, (None, None))
    return layout if known_shape == shape else None


def _without_bases(grads: tuple[Any, ...]) -> tuple[Any, ...]:
    def alone(grad: Any) -> Any:
        if type(grad) is not ShardTensor or grad._materialized is None or grad.requires_grad or grad._spec.traced:
            return grad
        return wrap(grad._spec.conform(grad._local), grad._spec.dense)

    return tuple(map(alone, grads))
