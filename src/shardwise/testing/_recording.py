"""This module records what a forward and backward pass gave at every module, and finds where two first differ."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from shardwise._api.kernels.call import Kernel
from shardwise._api.local_map import local_map
from shardwise._tensor.conversions import full
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.nests import leaves_of, map_leaves

TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}
"""This has the default tolerance, by the bytes in a real number of the dtype."""
Values = dict[str, Any]
"""This has tensors by their names in messages, and None for one that no rank has whole."""


@dataclass
class ModuleCall:
    """This records one call of a module, or of the whole model."""

    name: str
    start: int
    values: Values = field(default_factory=dict)
    """These are its outputs and buffers."""
    output_grads: Values = field(default_factory=dict)
    """These are the gradients of its outputs."""
    gradients: Values = field(default_factory=dict)
    """These are the gradients of its inputs and of its own parameters."""


@dataclass
class Recording:
    """This records one forward and backward pass of a model."""

    calls: list[ModuleCall]
    """The calls are in the order in which they ended."""

    @staticmethod
    def of(
        model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], needs_result: bool = True
    ) -> "Recording":
        names = {module: name for name, module in model.named_modules()} if isinstance(model, nn.Module) else {}
        calls: list[ModuleCall] = []
        running: list[ModuleCall] = []
        called: set[nn.Module] = set()

        def enter(module: Any, inputs: Any) -> None:
            if _is_in_graph(module) or _on_pieces():
                return
            kind = type(module).__name__ if isinstance(module, nn.Module) else "function"
            name = "the model" if module is model else f"module {names[module]!r}" if module in names else "a module"
            running.append(ModuleCall(f"{name} ({kind})", len(calls) + len(running)))
            running[-1].gradients = _numbered("the gradient of input", inputs)

        def leave(module: Any, inputs: Any, result: Any) -> None:
            if _is_in_graph(module) or _on_pieces():
                return
            call = running.pop()
            state, call.output_grads = _numbered("output", result), _numbered("the gradient of output", result)
            if isinstance(module, nn.Module):
                called.add(module)
                for prefix, part in _own_parts(module, "", called):
                    state |= {f"buffer {n!r}": x for n, x in part.named_buffers(prefix, False) if not is_lazy(x)}
                    weights = part.named_parameters(prefix, False)
                    call.gradients |= {f"the gradient of {n!r}": x for n, x in weights if not is_lazy(x)}
            call.values = {name: full(x.detach()).clone() for name, x in state.items()}
            calls.append(call)

        enter(model, (args, kwargs))
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
            # Copies, since a model may write to its input.
            copies = map_leaves(lambda x, _: x.clone(), (args, kwargs))
            result = model(*copies[0], **copies[1])
        if needs_result and not leaves_of(result):
            raise ValueError(f"check found no tensor to compare in the result, a {type(result).__name__}.")
        leave(model, None, result)
        after = _numbered("after the call, input", copies)
        calls[-1].values |= {name: full(x.detach()).clone() for name, x in after.items()}
        _differentiate(calls)
        return Recording(calls)


def _is_in_graph(module: Any) -> bool:
    """Return whether this runs in a compiled graph or a `cond`, which is compared by its caller's results instead."""
    return torch.compiler.is_compiling() or isinstance(module, torch.fx.GraphModule)


def _on_pieces() -> bool:
    """Return whether this is inside `local_map` or a kernel with a rule, where a module sees only local rows."""
    modules = local_map.__module__, Kernel.__module__
    return any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(None))


def _own_parts(module: nn.Module, prefix: str, called: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the module, and the submodules that have no call of their own, such as a `ParameterList`."""
    yield prefix, module
    for name, child in module.named_children():
        if child not in called:
            yield from _own_parts(child, f"{prefix}.{name}" if prefix else name, called)


def _numbered(name: str, values: Any) -> Values:
    return {f"{name} {i}": x for i, x in enumerate(leaves_of(values))}


def _differentiate(calls: list[ModuleCall]) -> None:
    """Backpropagate a weighted sum of the model's outputs, and replace each recorded tensor by its gradient."""
    generator = torch.Generator().manual_seed(0)
    outputs = [full(y) for y in calls[-1].output_grads.values() if y.requires_grad]
    weights = [torch.randn(y.shape, dtype=y.dtype, generator=generator, device="cpu").to(y.device) for y in outputs]
    tables = [table for call in calls for table in (call.output_grads, call.gradients)]
    for table in tables:  # no rank has the whole gradient of a deferred tensor, so the weights behind it stand for that
        for name in [name for name, x in table.items() if type(x) is Deferred]:
            table[name] = None
    sources = {id(x): x for table in tables for x in table.values() if x is not None and x.requires_grad}
    for x in sources.values():
        x.retain_grad()
        x.grad = None
    if outputs:
        torch.autograd.backward(outputs, weights)  # as a job does; reentrant checkpoints allow no other way
    grads = {key: full(x.grad) for key, x in sources.items() if x.grad is not None}
    for table in tables:
        for name, x in list(table.items()):
            if x is None:
                continue
            if x.is_floating_point() or x.is_complex():
                table[name] = grads[id(x)] if id(x) in grads else torch.zeros(x.shape, dtype=x.dtype, device=x.device)
            else:
                del table[name]


def first_difference(got: Recording, want: Recording, tolerance: float | None) -> str:
    """Describe the first module whose result differs, or return "" if the recordings agree.

    If all results agree, that is the first module that backward reaches with right gradients and leaves with wrong
    ones.
    """
    for ours, theirs in zip(got.calls, want.calls, strict=False):
        if ours.name != theirs.name:
            return f"{ours.name} ran where one process runs {theirs.name}."
        for problem in _problems(ours.values, theirs.values, tolerance, 0):
            return f"{ours.name} is the first to differ from one process: {problem}."
    # Gradients that cancel, as a bias's before a norm does, are rounding noise on the scale of the others.
    floor = max((_largest(x) for call in want.calls for x in call.gradients.values()), default=0) / 10
    for ours, theirs in sorted(zip(got.calls, want.calls, strict=True), key=lambda pair: -pair[0].start):
        if ours is got.calls[-1] or not any(_problems(ours.output_grads, theirs.output_grads, tolerance, floor)):
            for problem in _problems(ours.gradients, theirs.gradients, tolerance, floor):
                return f"{ours.name} is the first to differ from one process in backward: {problem}."
    return ""


def _largest(x: Tensor) -> float:
    return float(x.abs().nan_to_num(0, 0).max()) if x.numel() else 0.0


def _problems(got: Values, want: Values, tolerance: float | None, floor: float) -> Iterator[str]:
    lacking = {name for name, x in got.items() if x is None}
    got, want = ({name: x for name, x in side.items() if name not in lacking} for side in (got, want))
    if got.keys() != want.keys():
        yield f"it has {list(got)} in place of {list(want)}"
        return
    for (name, x), y in zip(got.items(), want.values(), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            yield f"{name} is {x.dtype} {tuple(x.shape)} in place of {y.dtype} {tuple(y.shape)}"
        elif not (y.is_floating_point() or y.is_complex()):
            if not torch.equal(x, y):
                yield f"{name} differs in {int((x != y).sum())} of {y.numel()} elements"
        else:
            share = TOLERANCES[y.dtype.to_real().itemsize] if tolerance is None else tolerance
            allowed = share * max(_largest(y), floor)
            if not torch.isclose(x, y, 0, allowed, equal_nan=True).all():
                yield f"{name} is off by up to {float((x - y).abs().max()):.3g}, where {allowed:.3g} is allowed"
