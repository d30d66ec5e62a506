"""The cases of one op: its samples, with the operands placed in many ways."""

import random
from dataclasses import dataclass, replace
from itertools import cycle

from tests.opinfo.independence import independent_cut, matching_dims
from tests.opinfo.placing import Place
from tests.opinfo.samples import Arguments, choose_samples, name_of

OTHERS = ("alike", "plain", "boundaries", "dim", "replicate")
SECOND_ORDER_SHARE = 0.2


@dataclass(frozen=True)
class Case:
    sample: Arguments
    places: tuple[Place | None, ...]
    variant: str = "call"
    """One of "call", "inplace" or "out"."""
    order: int = 1
    """The highest derivative to compare."""
    out: Place | None = None
    natural: bool = False
    """Whether the first operand is split, and the others are split alike or plain."""
    along: str | None = None
    """Either "independent" or "working", if the experiment has told which kind of dim is split."""

    def __str__(self):
        places = " ".join(str(place or "plain") for place in self.places)
        variant = {"call": "", "inplace": " in place", "out": f" out={self.out}"}[self.variant]
        return f"({self.sample}) as {places}{variant}{' twice differentiated' * (self.order == 2)}"


def cases_of(op, settings, device):
    """The same list on every rank, and after every restart."""
    main, extra = choose_samples(op, settings.samples, settings.seed, device)
    rng = random.Random(f"{settings.seed} {name_of(op)} cases")
    maker = _Maker(op, len(settings.mesh), rng)
    cases = [case for sample in main for case in maker.cases(sample, thorough=True)]
    cases += [case for sample in extra for case in maker.cases(sample, thorough=False)]
    if not settings.backend:
        cases = [replace(c, order=2) if c.order and rng.random() < SECOND_ORDER_SHARE else c for c in cases]
    if settings.limit is not None and len(cases) > settings.limit:
        cases = rng.sample(cases, settings.limit)
    return cases


class _Maker:
    """Choices take turns, since their product is too large, and chance alone would leave some out."""

    def __init__(self, op, axes, rng):
        self.op, self.axes, self.rng = op, axes, rng
        self.replicated = Place((None,) * axes)
        self.others = cycle(rng.sample(OTHERS, len(OTHERS)))
        self.forms = cycle(rng.sample(["two dims", "both axes", "first axis", "second axis"], 4))
        variants = ["inplace"] * bool(op.inplace_variant) + ["out"] * bool(op.supports_out)
        self.variants = cycle(rng.sample(variants, len(variants)))

    def cases(self, sample, thorough):
        lead, *others = sample.tensors
        for dim in range(lead.ndim):
            yield from self._along(sample, dim, thorough)
        if not lead.ndim:
            places = (self.replicated, *(self._anywhere(other) for other in others))
            yield Case(sample, places)
            yield from self._variant(sample, places)
        indices = [index for index, other in enumerate(others, 1) if other.ndim]
        for index in self.rng.sample(indices, min(len(indices), 2 if thorough else 1)):
            yield Case(sample, tuple(self._anywhere(t) if i == index else None for i, t in enumerate(sample.tensors)))

    def _along(self, sample, dim, thorough):
        lead = sample.tensors[0]
        kinds = ["chunk", "ragged", self.rng.choice(["empty", "last"])]
        tested = thorough and lead.shape[dim] >= 2 and lead.numel() > 0
        cut = independent_cut(self.op, sample, dim) if tested else None
        if cut:
            for kind in kinds:
                on = self._dims(0, 1)
                places = (d if d is None else Place(tuple(a if a is None else d for a in on), kind) for d in cut)
                yield Case(sample, tuple(places), natural=True, along="independent")
        # The cases above have used each kind, so what is left to vary is the other operands or the second axis.
        if not thorough:
            kinds = self.rng.sample(kinds, 1)
        elif cut:
            kinds = self.rng.sample(kinds, 2 if len(cut) > 1 else self.axes - 1)
        for kind in kinds:
            mode = next(self.others) if len(sample.tensors) > 1 else "alike"
            # Along an independent dim, only the experiment tells a counterpart from a dim of equal size.
            certain = (tested and not cut) or all(t.shape == lead.shape or not t.ndim for t in sample.tensors)
            natural = mode == "plain" or (mode == "alike" and certain)
            along = "working" if tested and natural and not cut else None
            yield Case(sample, self._places(sample, dim, kind, mode), natural=natural, along=along)
        yield from self._variant(sample, self._places(sample, dim, self._kind(), next(self.others)))

    def _variant(self, sample, places):
        variant = next(self.variants, None)
        if variant == "inplace":
            yield Case(sample, places, variant)
        elif variant == "out":
            out = self.rng.choice([places[0], Place(self._dims(self.rng.randrange(3), 3), self._kind())])
            yield Case(sample, places, variant, order=0, out=out)

    def _places(self, sample, dim, kind, mode):
        lead, *others = sample.tensors
        first = Place(self._dims(dim, lead.ndim), kind)
        return (first, *(self._beside(lead, first, other, mode) for other in others))

    def _beside(self, lead, place, other, mode):
        if mode in ("plain", "replicate"):
            return self.replicated if mode == "replicate" else None
        dims = tuple(None if d is None else next(iter(matching_dims(lead, d, other)), None) for d in place.dims)
        matched = dims != self.replicated.dims
        if mode == "alike":
            return Place(dims, place.kind) if matched else None
        if mode == "boundaries" and matched:
            return Place(dims, self._kind(but=place.kind))
        return self._anywhere(other, but=dims)

    def _anywhere(self, x, but=()):
        if not x.ndim:
            return self.rng.choice([self.replicated, None])
        dim = self.rng.choice([dim for dim in range(x.ndim) if dim not in but] or range(x.ndim))
        return Place(self._dims(dim, x.ndim), self._kind())

    def _kind(self, but=None):
        return self.rng.choice([kind for kind in ("chunk", "ragged", "empty", "last") if kind != but])

    def _dims(self, dim, ndim):
        if self.axes == 1:
            return (dim,)
        second = self.rng.choice([d for d in range(ndim) if d != dim] or [dim])
        forms = {"two dims": (dim, second), "both axes": (dim, dim), "first axis": (dim, None)}
        return forms.get(next(self.forms), (None, dim))
