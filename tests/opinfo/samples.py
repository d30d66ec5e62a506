"""A seeded choice among an op's samples."""

import random
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from shardwise.testing._worker import rank_device

MAIN_DTYPES = (torch.float64, torch.float32, torch.complex128, torch.int64, torch.bfloat16, torch.uint8, torch.bool)
MOST_GENERATED = 300
MOST_ELEMENTS = 20_000


def name_of(op):
    return ".".join(filter(None, [op.name, op.variant_test_name]))


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _generators():
    """The CPU's, and that of this rank's GPU if it has one."""
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if rank_device() == "cuda" else []
    return [torch.default_generator, *on_gpu]


def seed_torch(seed):
    for generator in _generators():
        generator.manual_seed(seed)


def random_state():
    return torch.cat([generator.get_state() for generator in _generators()])


class Arguments:
    """A call's arguments, with the tensors that can be split taken out as `tensors`."""

    def __init__(self, args, kwargs):
        self._leaves, self._tree = tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self._leaves if is_dense(leaf)]

    def holding(self, tensors):
        """`(args, kwargs)`, with these in place of the tensors."""
        rest = iter(tensors)
        return tree_unflatten([next(rest) if is_dense(leaf) else leaf for leaf in self._leaves], self._tree)

    def __str__(self):
        args, kwargs = self.holding(map(_Brief, self.tensors))
        words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return " ".join(", ".join(words).split())[:240]


@dataclass
class _Brief:
    tensor: torch.Tensor

    def __repr__(self):
        dtype = str(self.tensor.dtype).removeprefix("torch.")
        for long, short in (("float", "f"), ("complex", "c"), ("int", "i")):
            dtype = dtype.replace(long, short)
        return f"{dtype}[{','.join(map(str, self.tensor.shape))}]"


def choose_samples(op, count, seed, device):
    """The main samples, and the extra ones: 0-dim, empty, complex and integer."""
    rng = random.Random(f"{seed} {name_of(op)}")
    supported = op.supported_dtypes(device)
    dtype = next((dtype for dtype in (*MAIN_DTYPES, *sorted(supported, key=str)) if dtype in supported), None)
    if dtype is None:
        return [], []
    found = _generate(op, dtype, rng, device)
    main = _varied(found, count)
    rest = [sample for sample in found if sample not in main]
    extra = [sample for sample in rest if sample.tensors[0].ndim == 0][:1]
    extra += [sample for sample in rest if sample.tensors[0].numel() == 0][:1]
    for other in (torch.complex128, torch.int64):
        if other in supported and other != dtype:
            extra += _varied(_generate(op, other, rng, device), 1)
    return main, extra


def _generate(op, dtype, rng, device):
    seed = rng.getrandbits(32)
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed)
    differentiable = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    # Not `sample_inputs`, which searches the stack for a running test at every step.
    made = islice(op.sample_inputs_func(op, device, dtype, differentiable), MOST_GENERATED)
    found = [Arguments((sample.input, *sample.args), dict(sample.kwargs)) for sample in made]
    found = [sample for sample in found if sample.tensors]
    rng.shuffle(found)
    return [sample for sample in found if sum(t.numel() for t in sample.tensors) <= MOST_ELEMENTS] or found[:1]


def _varied(samples, count):
    """Each next sample is the one with the most traits not seen yet. Those with nothing to cut come last."""
    rest, seen, chosen = {sample: _traits(sample) for sample in samples}, set(), []
    while rest and len(chosen) < count:
        chosen.append(max(rest, key=lambda sample: (sample.tensors[0].numel() > 1, len(rest[sample] - seen))))
        seen |= rest.pop(chosen[-1])
    return chosen


def _traits(sample):
    args, kwargs = sample.holding(f"{t.ndim} dims" for t in sample.tensors)
    return {(place, repr(value)) for place, value in (*enumerate(args), *kwargs.items())}
