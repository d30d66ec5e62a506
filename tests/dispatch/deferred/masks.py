"""Attention masks for `n` tokens, written as models write them, and random ones."""

import operator

import torch
import torch.nn.functional as F

LOWEST = torch.finfo(torch.float32).min


def distance(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def window(n):
    at = torch.arange(n)
    return (at <= at[:, None]) & (at > at[:, None] - 5)


def documents(n):
    ids = torch.stack([torch.arange(n) // 13, torch.arange(n) // 20])
    return (ids[:, None, :, None] == ids[:, None, None]).tril()


def left_padding(n):
    """The first rows of one sample have the lowest bias throughout, so they read all keys."""
    present = torch.arange(n) >= torch.tensor([[0], [7]])
    return torch.where(window(n) & present[:, None, None], 0.0, LOWEST)


def written(n):
    mask = torch.full((1, n, n), -torch.inf)
    for start in range(0, n - 8, 4):
        mask[:, start : start + 4, start : start + 8] = 0
    mask[:, :, 0] = 0.5
    return mask


def alibi(n):
    slopes = torch.tensor([0.5, 400.0])[:, None, None]
    return (-slopes * distance(n)).masked_fill(distance(n) < 0, -torch.inf)[None]


def scattered(n):
    mask, at = torch.zeros(n, n, dtype=torch.bool), torch.arange(n)
    mask[at, at * 7 % n] = True
    return mask


def by_rows(n):
    """Rows without a key see all, as older Transformers has it."""
    mask = left_padding(n)
    return mask * ~(mask == LOWEST).all(-1, keepdim=True)


MASKS = {
    "window": window,
    "both sides": lambda n: (distance(n).abs() <= 4).expand(2, 1, n, n),
    "band": lambda n: torch.ones(n, n, dtype=torch.bool).tril().triu(-6),
    "chunks": lambda n: torch.arange(n)[:, None] // 12 == torch.arange(n) // 12,
    "additive": lambda n: (1.0 - window(n).float()) * LOWEST,
    "joined": lambda n: F.pad(torch.cat([window(n)[8:], window(n).t()[:4]]), (0, 0, 4, 0), value=1).flip(0),
    "heads": lambda n: window(n).repeat(4, 1, 1).view(2, 2, n, n),
    "documents": documents,
    "left padding": left_padding,
    "written": written,
    "alibi": alibi,
    "unknown": lambda n: (distance(n) * 0.1).cos() > 0.9,
    "scattered": scattered,
    "by rows": by_rows,
}


def random_mask(rng, n, depth=3):
    """Booleans or numbers, some of which overflow or are NaN."""
    return rng.choice([_truth, _truth, _number])(rng, n, depth)


def _vector(rng, n):
    at, values = torch.arange(n), [-torch.inf, torch.inf, torch.nan, 0.0, 1.0, -2.5]
    return rng.choice(
        [
            lambda: at - rng.randrange(n),
            lambda: at // rng.randint(2, 20),
            lambda: (at * 5).to(rng.choice([torch.int8, torch.uint8])),
            lambda: at * 2**57,
            lambda: (at - 20) * 0.3,
            lambda: torch.tensor([rng.choice(values) for _ in range(n // 8)]).repeat_interleave(8),
        ]
    )()


def _moved(rng, n, x, other):
    """Takes the parts of `x` elsewhere, or puts parts of `other` in their place."""
    a, b = sorted(rng.sample(range(n + 1), 2))

    def write():
        copy = x.clone()
        index = rng.choice([(slice(a, b),), (slice(a, b), slice(n - b, n - a)), (..., a), (slice(a, b, 2),)])
        copy[index] = rng.choice([other[index], 1])
        return copy

    return rng.choice(
        [
            write,
            x.t,
            lambda: x.flip(rng.choice([0, -1])),
            lambda: rng.choice([x.tril, x.triu])(rng.randint(-9, 9)),
            lambda: torch.cat([x[:, b:], other[:, :a], x[:, a:b]], 1),
            lambda: F.pad(x, (a, -a, -3, 3), value=1),
            lambda: torch.cat([x, other])[1::2],
            lambda: torch.stack([x, other]).permute(2, 0, 1)[:, rng.randrange(2)],
            lambda: x[a].repeat(n, 1),
        ]
    )()


def _number(rng, n, depth):
    if not depth:
        return rng.choice([operator.add, operator.sub, operator.mul])(_vector(rng, n)[:, None], _vector(rng, n))

    def x():
        return _number(rng, n, rng.randrange(depth))

    def test():
        return _truth(rng, n, depth - 1)

    return rng.choice(
        [
            lambda: rng.choice([torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum])(x(), x()),
            lambda: rng.choice([torch.abs, torch.neg, torch.square, torch.sin])(x()),
            lambda: rng.choice([lambda y: 3 - y, lambda y: y // 7, lambda y: y / 3, lambda y: y.clamp(0, 9)])(x()),
            lambda: torch.where(test(), x(), rng.choice([0, LOWEST, -torch.inf])),
            lambda: x().clone().masked_fill_(test(), 2).mul_(3),
            lambda: x().nan_to_num(0, 0, 0).clamp(0, 100).to(rng.choice([torch.int8, torch.float64])),
            lambda: (distance(n) * 9).to(rng.choice([torch.int8, torch.uint8])),
            lambda: test().float() * rng.choice([LOWEST, -torch.inf]),
            lambda: _vector(rng, n)[distance(n).abs()],
            lambda: _moved(rng, n, y := x(), y.t()),
        ]
    )()


def _truth(rng, n, depth):
    compare = rng.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
    if not depth:
        return compare(_vector(rng, n)[:, None], _vector(rng, n))

    def x():
        return _truth(rng, n, rng.randrange(depth))

    return rng.choice(
        [
            lambda: compare(_number(rng, n, depth - 1), rng.choice([0, 2, 6.5, _vector(rng, n), torch.tensor(3)])),
            lambda: rng.choice([operator.and_, operator.or_, operator.xor, operator.iand, torch.logical_or])(x(), x()),
            lambda: rng.choice([torch.Tensor.bool, torch.logical_not])(_number(rng, n, depth - 1)),
            lambda: ~x(),
            lambda: _moved(rng, n, x(), x()),
        ]
    )()
