"""A Triton kernel that is launched on ShardTensors gets whole copies of them, and its writes go back to the pieces.

The caller has already read the strides, and a kernel may reach beyond a view. So the view's base is gathered.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.advice import announce
from shardwise._api.kernels.copies import root_of, view_like, whole_copies, write_back
from shardwise._compile.higher_order import RULES
from shardwise._tensor.backward import function_inputs, keep_gradients_plain
from shardwise._tensor.core import CALL_THROUGH_CLASS, ShardTensor
from shardwise._tensor.deferred import as_ordinary
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.scope import SCOPE
from shardwise._torch.functions import in_function_forward
from shardwise._torch.higher_order import TRITON_LAUNCH, triton_kernel_at, triton_kernel_wrapper_mutation
from shardwise._torch.patches import APPLY_IS_PYTHON

_ADVICE = (
    "because it takes their memory and has no rule. Name the function or autograd Function that launches it: "
    "shardwise.rule(function, dims) runs that on the pieces, and shardwise.rule(function) gathers on purpose."
)
_PASSED_BY = (
    f"because it takes their memory, and shardwise has not seen its Function being applied. {CALL_THROUGH_CLASS}"
)


def launch_whole(kernel: Any, launch: Callable[[dict[str, Any]], Any], arguments: Mapping[str, Any]) -> Any:
    """Call `launch` with the kernel's `arguments`, in which all tensors are whole."""
    if SCOPE.attempt is None:
        is_unseen = in_function_forward() and not (APPLY_IS_PYTHON or torch.compiler.is_compiling())
        advice = _PASSED_BY if is_unseen else _ADVICE
        announce(f"The Triton kernel {_name_of(kernel)}", arguments.items(), advice=advice)
    elif not SCOPE.attempt.gathered:  # the Function warns, once it is known what it returns
        SCOPE.attempt.gathered = leaves_of(arguments, ShardTensor)
    if in_function_forward():  # it may call no op, which would see to this
        keep_gradients_plain(function_inputs())
    with torch.no_grad():
        roots: list[Tensor] = list(dict.fromkeys(map(root_of, leaves_of(arguments, ShardTensor))))
        copies = whole_copies(roots, same_strides=True)
        copy_of = dict(zip(roots, copies, strict=True))

        def whole(x: Tensor, _: Any) -> Tensor:
            return view_like(x, root_of(x), copy_of[root_of(x)]) if type(x) is ShardTensor else as_ordinary(x)

        result = launch(map_leaves(whole, dict(arguments)))
        write_back(roots, copies)
    return result


def _name_of(kernel: Any) -> str:
    """An autotuner and heuristics each wrap the kernel, which wraps its Python function."""
    return _name_of(kernel.fn) if hasattr(kernel, "fn") else kernel.__name__


def _in_graph(*, kwargs: dict[str, Any], **options: Any) -> None:
    launch_whole(
        triton_kernel_at(options), lambda whole: triton_kernel_wrapper_mutation(kwargs=whole, **options), kwargs
    )


RULES[TRITON_LAUNCH] = _in_graph
