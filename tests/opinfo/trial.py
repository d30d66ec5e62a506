"""One run of a case, split or plain, and everything that can be seen of it."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwise
from shardwise import ShardTensor
from tests.opinfo.placing import Place, is_split, placed
from tests.opinfo.quirks import specified
from tests.opinfo.samples import is_dense, name_of, random_state, seed_torch
from tests.opinfo.watch import Seen, watch


@dataclass
class Trial:
    values: dict[str, list] = field(default_factory=dict)
    """What must equal one process's, as whole tensors."""
    stage: str = "setup"
    forward: Seen = field(default_factory=Seen)
    backward: Seen = field(default_factory=Seen)
    stayed_split: bool = False
    random: bool = False

    def run(self, op, case, mesh=None, backend=None):
        """Without `mesh`, all operands are plain."""
        wholes = case.sample.tensors
        leaves = [placed(whole, place if mesh else None, mesh) for whole, place in zip(wholes, case.places)]
        sources = [leaf.requires_grad_() for leaf, whole in zip(leaves, wholes) if case.order and whole.requires_grad]
        # Leaves cannot be written to.
        operands = [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]
        args, kwargs = case.sample.holding(operands)
        if case.variant == "out":
            kwargs["out"] = _buffers(op, case, mesh)
        function = op.inplace_variant if case.variant == "inplace" else op.op

        seed_torch(0)
        state = random_state()
        with nullcontext() if backend else shardwise.exact_random():
            self.stage = "forward"
            with watch() as self.forward:
                outputs = tree_leaves((_compiled(function, backend) if backend else function)(*args, **kwargs))
            self.random = not torch.equal(state, random_state())
            self.stayed_split = all(is_split(x) for x in outputs if is_dense(x) and x.numel())

            self.stage = "reading the result"
            if case.variant != "call":
                targets = tree_leaves(kwargs["out"]) if case.variant == "out" else operands
                self.values["returns its target"] = [a is b for a, b in zip(outputs, targets)]
                outputs = targets if case.variant == "out" else outputs
            self.values["requires_grad of output"] = [getattr(x, "requires_grad", None) for x in outputs]
            outputs = specified(name_of(op), _whole(outputs), *case.sample.holding(wholes))
            self.values["output"] = outputs
            if not name_of(op).startswith("resize_"):
                self.values["operand"] = _whole(operands)
            if sources:
                self._differentiate(outputs, sources, case.order)
        return self

    def _differentiate(self, outputs, sources, order):
        self.stage = "backward"
        with watch() as self.backward:
            gradients = _gradients(outputs, sources, create_graph=order == 2)
        gradients = self._note("gradient", gradients, sources)
        if order == 2:
            self.stage = "second backward"
            self._note("second derivative", _gradients(gradients, sources, create_graph=False), sources)

    def _note(self, name, gradients, sources):
        self.values[f"plain operand has a plain {name}"] = [
            isinstance(x, ShardTensor) or not isinstance(g, ShardTensor) for x, g in zip(sources, gradients)
        ]
        filled = [
            torch.zeros(x.shape, dtype=x.dtype, device=x.device) if g is None else g for x, g in zip(sources, gradients)
        ]
        self.values[name] = _whole(filled)
        return self.values[name]


def _whole(values):
    return [shardwise.full(x) if isinstance(x, ShardTensor) else x for x in values]


def _gradients(outputs, sources, create_graph):
    """Each output has a seed of its own, so that one which drops out of the graph leaves the others' weights."""
    live = {seed: x.to_dense() for seed, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.requires_grad}
    if not live:
        return [None] * len(sources)
    weights = [
        torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(seed)).to(x.device)
        for seed, x in live.items()
    ]
    return torch.autograd.grad(list(live.values()), sources, weights, allow_unused=True, create_graph=create_graph)


def _buffers(op, case, mesh):
    """Tensors for `out=`, full of a value that shows a lost write."""

    def buffer(like):
        dims = tuple(dim % like.ndim if dim is not None and like.ndim else None for dim in case.out.dims)
        return placed(torch.full_like(like, 77), Place(dims, case.out.kind) if mesh else None, mesh)

    args, kwargs = case.sample.holding(placed(whole, None, None) for whole in case.sample.tensors)
    buffers = tree_map_only(torch.Tensor, buffer, op.op(*args, **kwargs))
    return tuple(buffers) if isinstance(buffers, tuple) else buffers


def _compiled(function, backend):
    torch.compiler.reset()

    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
