"""Custom ops' definitions. Torch cannot pickle an op, but a script's own must reach the ranks of a test."""

from typing import Any

from torch._library.custom_ops import OPDEFS, CustomOpDef, custom_op
from torch._library.utils import has_fake_kernel as has_fake_kernel

from shardwise._torch.dispatcher import Op, op_named


def reduced_op(value: Any) -> Any:
    """As `__reduce__` would give. NotImplemented for anything but an op."""
    if isinstance(value, Op):
        definition = OPDEFS.get(value.name())
        return _named, (value.name(), definition)
    if not isinstance(value, CustomOpDef):
        return NotImplemented
    written = [a.name for a in value._opoverload._schema.arguments if a.alias_info and a.alias_info.is_write]
    # The last three may refer to the op, so they are the state, which pickle writes after it.
    state = value._abstract_fn, value._backward_fn, value._setup_context_fn
    return _defined, (value._qualname, value._init_fn, written, value._schema), state, None, None, _complete


def _named(name: str, definition: Any) -> Op:
    return op_named(name)


def _defined(name: str, function: Any, written: list[str], schema: str) -> Any:
    return OPDEFS.get(name) or custom_op(name, function, mutates_args=written, schema=schema)


def _complete(op: Any, state: tuple[Any, ...]) -> None:
    fake, backward, setup_context = state
    if fake and not op._abstract_fn:
        op.register_fake(fake)
    if backward and not op._backward_fn:
        op.register_autograd(backward, setup_context=setup_context)
