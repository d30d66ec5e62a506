"""Finds by experiment the dims that an op treats independently: the op on pieces, joined, is the op on the whole."""

from itertools import islice, product

import torch
from torch.utils._pytree import tree_leaves

from tests.opinfo.compare import difference, tolerance_for
from tests.opinfo.quirks import UNCHECKED, specified
from tests.opinfo.samples import is_dense, name_of, random_state

MOST_CANDIDATES = 40
SHUFFLES = 6


def matching_dims(lead, dim, other):
    """The dims of `other` as long as `lead`'s `dim`, the likeliest counterpart first."""
    dims = [d for d in range(other.ndim) if other.shape[d] == lead.shape[dim]]
    return sorted(dims, key=lambda d: (d - other.ndim != dim - lead.ndim, d != dim))


def independent_cut(op, sample, dim):
    """For each operand, the dim to cut or None to leave it whole, if the first can be cut along `dim`."""
    lead, *others = tensors = [t.detach() for t in sample.tensors]
    if name_of(op).startswith(UNCHECKED):
        return None
    whole = _outputs(op, sample, tensors) if lead.shape[dim] >= 2 and lead.numel() else None
    if not whole:
        return None
    options = [[*matching_dims(lead, dim, other), None] for other in others]
    ranked = sorted(
        islice(product(*options), 50 * MOST_CANDIDATES),
        key=lambda cut: sum(choices.index(d) for choices, d in zip(options, cut) if d is not None),
    )
    for cut in ((dim, *rest) for rest in ranked[:MOST_CANDIDATES]):
        joins = _joins(op, sample, tensors, cut, lead.shape[dim] // 2, whole)
        if all(joins) and _holds_for_other_values(op, sample, tensors, cut, joins):
            return cut
    return None


def _holds_for_other_values(op, sample, tensors, cut, joins):
    """One success may be luck: an input that is sorted already, or a cut that falls between two windows."""
    size = tensors[0].shape[cut[0]]
    generator = torch.Generator().manual_seed(0)

    def shuffled(t):
        return t.flatten()[torch.randperm(t.numel(), generator=generator)].view(t.shape)

    trials = [(tensors, 1), (tensors, size - 1), ([tensors[0].flip(cut[0]), *tensors[1:]], size // 2)]
    for trial in range(SHUFFLES):
        # Integer operands after the first are often pivots or offsets, which kernels trust to be in order.
        mixed = [shuffled(t) if i == 0 or t.is_floating_point() else t for i, t in enumerate(tensors)]
        trials.append((mixed, 1 + trial % (size - 1)))
    for values, at in trials:
        # Shuffling may leave the op's domain, as with a matrix that must be positive definite.
        if whole := _outputs(op, sample, values):
            joins = [old & new for old, new in zip(joins, _joins(op, sample, values, cut, at, whole))]
            if not all(joins):
                return False
    return True


def _joins(op, sample, tensors, cut, at, whole):
    """For each output, the dims along which the two pieces' outputs join into it."""
    pieces = []
    for side in (0, 1):
        operands = [t if d is None else t.tensor_split([at], d)[side] for t, d in zip(tensors, cut)]
        pieces.append(_outputs(op, sample, operands))
        if len(pieces[-1]) != len(whole):
            return [set()]
    tolerance = tolerance_for(whole)
    return [
        {d for d in range(w.ndim) if _fit(a, b, w, d) and not difference(torch.cat([a, b], d), w, tolerance)}
        for a, b, w in zip(*pieces, whole)
    ]


def _fit(a, b, whole, dim):
    if not a.ndim == b.ndim == whole.ndim or a.shape[dim] + b.shape[dim] != whole.shape[dim]:
        return False
    return all(a.shape[d] == b.shape[d] == whole.shape[d] for d in range(whole.ndim) if d != dim)


def _outputs(op, sample, tensors):
    """The outputs that hold anything. There are none if the op fails, draws random numbers or gives other things."""
    args, kwargs = sample.holding(t.clone(memory_format=torch.contiguous_format) for t in tensors)
    state = random_state()
    try:
        outputs = [output for output in tree_leaves(op.op(*args, **kwargs)) if output is not None]
    except Exception:
        return []
    if not all(map(is_dense, outputs)) or not torch.equal(state, random_state()):
        return []
    return [output for output in specified(name_of(op), outputs, args, kwargs) if output.numel()]
