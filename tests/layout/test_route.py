"""Plans of moves and reshapes, against a model that tracks every element's index. No ranks."""

import math
import random
from itertools import pairwise, product

import numpy as np

from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.reshape import reshaped
from shardwise._layout.route import plan_route

MESHES = [(1,), (2,), (3,), (4,), (2, 2), (1, 3), (3, 2), (2, 2, 2)]


def random_grids(rng):
    """One mesh, as each of its ranks sees it."""
    shape = rng.choice(MESHES)
    ranks = tuple(rng.sample(range(20), math.prod(shape)))
    return [MeshInfo("", shape, ranks, at, ()) for at in product(*map(range, shape))]


def random_shape(rng, primes):
    shape = [1] * rng.randint(1, 4)
    for prime in primes:
        shape[rng.randrange(len(shape))] *= prime
    return tuple(shape)


def random_layout(rng, grid, shape, free):
    dims = {axis: rng.choice([None, *range(len(shape)), *range(len(shape))]) for axis in free}
    splits = []
    for dim, size in enumerate(shape):
        axes = tuple(axis for axis in free if dims[axis] == dim)
        factors = [(axis,) for axis in axes] if rng.random() < 0.3 else [axes] * bool(axes)
        for i, factor in enumerate(factors):
            span = size if i == len(factors) - 1 else random_divisor(rng, size)
            size //= span
            outer = random_divisor(rng, span) if rng.random() < 0.3 else 1
            cuts = sorted(rng.randint(0, span // outer) for _ in range(grid.count(factor) - 1))
            splits.append(Split(dim, factor, tuple(b - a for a, b in pairwise([0, *cuts, span // outer])), outer))
    return Layout(grid, tuple(splits))


def random_divisor(rng, n):
    return rng.choice([d for d in range(1, n + 1) if n % d == 0])


def held(shape, layout, grid):
    """The flat index of each element of a rank's piece."""
    piece = np.arange(math.prod(shape)).reshape(shape)
    for dim in range(len(shape)):
        splits = layout.on(dim)
        if splits:
            rows = np.arange(shape[dim]).reshape([n for s in splits for n in (s.outer, s.total)])
            cut = [c for s in splits for c in (slice(None), slice(s.start(grid), s.start(grid) + s.size(grid)))]
            piece = piece.take(rows[tuple(cut)].ravel(), dim)
    assert piece.shape == layout._replace(mesh=grid).local_shape(shape)
    return piece


def box(corner, size):
    return tuple(slice(start, start + n) for start, n in zip(corner, size, strict=True))


def cases(count):
    for seed in range(count):
        rng = random.Random(seed)
        primes = rng.choices([2, 2, 3, 3, 5], k=rng.randint(0, 5))
        yield seed, rng, random_grids(rng), random_shape(rng, primes), random_shape(rng, primes)


def test_a_route_delivers_each_wanted_element_once_and_nothing_else():
    for seed, rng, grids, shape, other in cases(1200):
        first, new_shape = grids[0], rng.choice([shape, other])
        reduced = [axis for axis in first.axes if rng.random() < 0.2]
        source = random_layout(rng, first, shape, [a for a in first.axes if a not in reduced]).summed_over(reduced)
        target = random_layout(rng, first, new_shape, first.axes)
        routes, pieces = {}, {}
        for grid in grids:
            rank = grid.rank_at(grid.coordinate)
            routes[rank] = plan_route(shape, source._replace(mesh=grid), new_shape, target._replace(mesh=grid))
            pieces[rank] = (held(shape, source, grid) + 1000 * grid.index(reduced)).reshape(routes[rank].source_shape)
        assert len({(route.axes, route.largest) for route in routes.values()}) == 1, seed

        for grid in grids:
            rank = grid.rank_at(grid.coordinate)
            route = routes[rank]
            result = np.full(route.target_shape, -1)
            for peer, blocks in {rank: route.kept, **route.received}.items():
                assert peer == rank or routes[peer].sent[rank] == blocks, seed
                for block in blocks:
                    leaving, landing = (
                        pieces[peer][box(block.source, block.size)],
                        result[box(block.target, block.size)],
                    )
                    assert (landing == -1).all(), seed
                    landing[...] = leaving
                    assert landing[(0,) * (landing.ndim - block.run)].flags.c_contiguous, seed
            terms = [held(new_shape, target, grid).ravel() + 1000 * i for i in range(grid.count(reduced))]
            assert result.ravel().tolist() == np.concatenate(terms).tolist(), seed
            assert max(result.size, pieces[rank].size) <= route.largest, seed


def test_a_reshaped_layout_covers_the_tensor_and_stays_only_if_no_element_moves():
    stayed = 0
    for seed, rng, grids, shape, new_shape in cases(3000):
        source = random_layout(rng, grids[0], shape, grids[0].axes)
        target, stays = reshaped(shape, source, new_shape)
        assert target.split_axes == source.split_axes, seed
        assert all(n >= 0 for split in target.splits for n in split.sizes), seed
        pieces = [held(new_shape, target, grid).ravel().tolist() for grid in grids]
        copies = len(grids) // grids[0].count(target.split_axes)
        assert sorted(i for piece in pieces for i in piece) == sorted([*range(math.prod(shape))] * copies), seed
        if stays:
            assert pieces == [held(shape, source, grid).ravel().tolist() for grid in grids], seed
        stayed += stays
    assert stayed > 1500
