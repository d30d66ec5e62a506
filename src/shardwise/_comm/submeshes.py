"""Relates layouts on different sub-meshes of one mesh. A tensor is replicated along the dims that its mesh lacks."""

from functools import lru_cache

from shardwise._comm.groups import FACTORED, device_mesh_of, mesh_info_of, require_one_world
from shardwise._layout import Layout, MeshInfo
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.tracing import unset_fake_temporarily


def equivalent_meshes(a: MeshInfo, b: MeshInfo) -> bool:
    """Whether a layout means the same on both meshes."""
    if a is b:
        return True
    require_one_world(a, b)
    return (a.shape, a.ranks) == (b.shape, b.ranks)


@lru_cache(maxsize=256)
def axes_within(part: MeshInfo, mesh: MeshInfo) -> tuple[int, ...] | None:
    """Return the axis of `mesh` for each axis of `part`, or None if `part` is not a sub-mesh of it."""
    if equivalent_meshes(part, mesh):
        return mesh.axes
    ours, theirs = (list(zip(side.names or (), side.groups, strict=False)) for side in (part, mesh))
    axes = tuple(theirs.index(axis) for axis in ours if axis in theirs)
    return axes if len(axes) == len(part.shape) and list(axes) == sorted(axes) else None


@lru_cache(maxsize=256)
def spanning_mesh(a: MeshInfo, b: MeshInfo) -> MeshInfo | None:
    """Return the smallest mesh that has the axes of both, or None if there is none."""
    for mesh in (a, b):
        if mesh in FACTORED:  # made for one op, from a mesh that spans its operands
            return mesh
    for part, mesh in ((b, a), (a, b)):
        if axes_within(part, mesh) is not None:
            return mesh
    root = device_mesh_of(a)._get_root_mesh()
    if any(axes_within(part, mesh_info_of(root)) is None for part in (a, b)):
        return None
    with disable_current_modes(), unset_fake_temporarily():
        return mesh_info_of(
            root[tuple(n for n in root.mesh_dim_names or () if n in (*(a.names or ()), *(b.names or ())))]
        )


def translate_layout(layout: Layout, mesh: MeshInfo) -> Layout | None:
    """Return the same pieces as a layout on `mesh`, or None if that lacks an axis which `layout` uses."""
    if layout.mesh is mesh:
        return layout
    if mesh in FACTORED:
        on_base = translate_layout(layout, FACTORED[mesh][0])
        return on_base and _on_factored(on_base, mesh)
    if (axes := axes_within(layout.mesh, mesh)) is not None:
        new = dict(enumerate(axes))
    elif (axes := axes_within(mesh, layout.mesh)) is not None:
        new = {old: axis for axis, old in enumerate(axes)}
    else:
        return None
    if not {*layout.split_axes, *dict(layout.partials)} <= set(new):
        return None
    splits = tuple(split._replace(axes=tuple(new[axis] for axis in split.axes)) for split in layout.splits)
    return Layout(mesh, splits, tuple((new[axis], op) for axis, op in layout.partials))


def _on_factored(layout: Layout, mesh: MeshInfo) -> Layout:
    doubled = FACTORED[mesh][1]

    def new(axis: int) -> tuple[int, ...]:
        return (axis, axis + 1) if axis == doubled else (axis + (axis > doubled),)

    splits = tuple(split._replace(axes=sum(map(new, split.axes), ())) for split in layout.splits)
    return Layout(mesh, splits, tuple((axis, op) for old, op in layout.partials for axis in new(old)))
