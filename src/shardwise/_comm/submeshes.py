"""Layouts on different sub-meshes of one mesh. Along the mesh dims that it lacks, a tensor counts as copies."""

from functools import lru_cache

from shardwise._comm.groups import grid_of, mesh_of, require_one_world
from shardwise._compat.dispatcher import without_modes
from shardwise._compat.distributed import root_of
from shardwise._compat.tracing import untraced
from shardwise._sharding import Grid, Layout


def alike(a: Grid, b: Grid) -> bool:
    """Whether a layout means the same on both."""
    if a is b:
        return True
    require_one_world(a, b)
    return (a.shape, a.ranks) == (b.shape, b.ranks)


@lru_cache(maxsize=256)
def axes_within(part: Grid, grid: Grid) -> tuple[int, ...] | None:
    """Which axes of `grid` those of `part` are, if it is a sub-mesh."""
    if alike(part, grid):
        return grid.axes
    ours, theirs = (list(zip(side.names or (), side.groups, strict=False)) for side in (part, grid))
    axes = tuple(theirs.index(axis) for axis in ours if axis in theirs)
    return axes if len(axes) == len(part.shape) and list(axes) == sorted(axes) else None


@lru_cache(maxsize=256)
def spanning(a: Grid, b: Grid) -> Grid | None:
    """The smallest grid that has the axes of both, if there is one."""
    for part, grid in ((b, a), (a, b)):
        if axes_within(part, grid) is not None:
            return grid
    root = root_of(mesh_of(a))
    if any(axes_within(part, grid_of(root)) is None for part in (a, b)):
        return None
    with without_modes(), untraced():
        return grid_of(root[tuple(n for n in root.mesh_dim_names or () if n in (*(a.names or ()), *(b.names or ())))])


def carried(layout: Layout, grid: Grid) -> Layout | None:
    """The same pieces as a layout on `grid`. None if that lacks an axis which the layout uses."""
    if layout.grid is grid:
        return layout
    if (axes := axes_within(layout.grid, grid)) is not None:
        new = dict(enumerate(axes))
    elif (axes := axes_within(grid, layout.grid)) is not None:
        new = {old: axis for axis, old in enumerate(axes)}
    else:
        return None
    if not {*layout.split_axes, *dict(layout.pending)} <= set(new):
        return None
    splits = tuple(split._replace(axes=tuple(new[axis] for axis in split.axes)) for split in layout.splits)
    return Layout(grid, splits, tuple((new[axis], op) for axis, op in layout.pending))
