"""Which channels of a tensor go to which of the variables that `save` is to write."""

from collections.abc import Mapping

import numpy as np

from shardwise._io.files.channels import Channels, channels_of, level_dims, without_level
from shardwise._io.files.coordinates import coordinates_in
from shardwise._io.files.formats import File
from shardwise._io.files.regions import Region, indices_by_dim
from shardwise._io.files.variables import Variables

Dims = Mapping[str, tuple[str, ...]]


def unstacked(file: File, wanted: Variables, given: Dims, shape: tuple[int, ...]) -> tuple[Variables, list[Channels]]:
    """`wanted` with each variable's own dims, which are `given` or stored, and its channels in a tensor of `shape`."""
    stored = {name: found.dims for name in wanted.names if (found := file.stored(name)) is not None and found.dims}
    own, count = stored | dict(given), len(wanted.names)
    if given or (wanted.dims is None and len(set(stored.values())) > 1):
        if missing := [name for name in wanted.names if name not in own]:
            raise ValueError(f"the variable {missing[0]!r} needs the names of its dims, in a dict of dims by variable")
        wanted, channels = _with_own_dims(file, wanted, {name: own[name] for name in wanted.names})
    else:
        channels = channels_of([1] * count, [None] * count)
    if shape[:1] != (channels[-1].stop,):
        counts = {name: found.stop - found.start for name, found in zip(wanted.names, channels, strict=True)}
        advice = "If some have levels, give each one's dims in a dict"
        advice = f"Their numbers of levels are {counts}" if wanted.own_dims else advice
        raise ValueError(f"there are {count} variable(s) for the first dim of {shape}. {advice}")
    return wanted, channels


def _with_own_dims(file: File, wanted: Variables, own: Dims) -> tuple[Variables, list[Channels]]:
    dims, region = tuple(dict.fromkeys(dim for names in own.values() for dim in names)), wanted.region
    by_name = region is None or (isinstance(region, Mapping) and all(isinstance(key, str) for key in region))
    if not by_name and len(set(own.values())) > 1:
        raise ValueError('the variables have different dims, so the region must name them, as in region={"time": 0}')
    indices = dict(zip(dims, indices_by_dim(region, len(dims), dims), strict=True))
    steps = {dim: int(at) for dim, at in indices.items() if not isinstance(at, slice) and np.ndim(at) == 0}
    kept = [[dim for dim in names if dim not in steps] for names in own.values()]
    levels = level_dims(kept)
    shared, *others = set(map(without_level, kept, levels))
    if others or len(shared) != len(wanted.shape):
        examples = {names: name for name, names in own.items()}
        found = ", and ".join(f"{name!r} has the dims {names}" for names, name in examples.items())
        raise ValueError(
            f"the variables cannot share channels of the shape {wanted.shape}: {found}. Beyond the dims of a "
            "channel and those that the region indexes with an int, some may have one dim of levels"
        )

    coords = coordinates_in(wanted.coords, file, dims, steps)
    totals = {dim: len(coords[dim].values) for dim in dims if dim in coords and dim not in steps} | file.sizes()
    sizes = dict(zip(shared, wanted.shape, strict=True))
    for dim in (dim for dim in dims if dim not in steps and dim not in shared):
        if dim not in totals:
            raise ValueError(f"the number of levels along {dim!r} is not known. Give their values in coords")
        (sizes[dim],) = Region.of({0: indices[dim]}, [totals[dim]]).shape
    counts = [1 if level is None else sizes[names[level]] for names, level in zip(kept, levels, strict=True)]
    piece, left = dict(zip(shared, wanted.piece, strict=True)), [dim for dim in dims if dim not in steps]
    shape, chunks = tuple(sizes[dim] for dim in left), tuple(piece.get(dim, 1) for dim in left)
    return wanted._replace(dims=dims, shape=shape, piece=chunks, own_dims=own), channels_of(counts, levels)
