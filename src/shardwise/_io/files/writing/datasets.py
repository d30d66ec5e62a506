"""This module leads the ranks through a save of named variables to a NetCDF, HDF5 or Zarr path."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._io.files.crash_safety import (
    Marks,
    backup_path,
    check_replaceable,
    draft_beside,
    publish,
    refresh_nfs_cache,
    remove,
)
from shardwise._io.files.errors import on_all_ranks
from shardwise._io.files.formats.base import DatasetFile
from shardwise._io.files.formats.hdf5_zarr import Hdf5File, ZarrFile
from shardwise._io.files.formats.netcdf import ClassicFile, NetCdf4File, is_classic
from shardwise._io.files.libraries import library
from shardwise._io.files.reading.opening import SUFFIXES, format_in, open_dataset, variables_in
from shardwise._io.files.regions import Channels
from shardwise._io.files.writing.changes import FileChange, SaveRequest, assign_channels
from shardwise._io.files.writing.operands import PiecesToSave, Writers, WriteTarget
from shardwise._io.files.writing.values import check_values, write_in_parallel, write_via_one_rank

UNNAMED = "data"
"""A tensor that is saved without a name becomes this variable."""


class SaveOptions(NamedTuple):
    """These are the arguments of `save` that only a file with named variables takes."""

    variable: str | Sequence[str] | None
    dims: Sequence[str] | Mapping[str, Sequence[str]] | None
    coords: Mapping[str, Any] | None
    attrs: Mapping[str, Any] | None
    global_attrs: Mapping[str, Any] | None
    compression: int | None

    @property
    def is_stacked(self) -> bool:
        return self.variable is not None and not isinstance(self.variable, str)

    def names(self) -> tuple[str, list[str]]:
        """Return the group of the variables, and their names within it."""
        given = [*self.variable] if self.variable is not None and self.is_stacked else [self.variable or UNNAMED]
        paths = [str(name).strip("/").split("/") for name in given]
        if self.variable == "" or not paths or any({"", ".", ".."} & {*path} for path in paths):
            raise ValueError(f'variable={self.variable!r} is no name. Give one such as "t" or "air/t"')
        groups, names = {"/".join(path[:-1]) for path in paths}, [path[-1] for path in paths]
        if len(groups) > 1 or len(set(names)) < len(names):
            raise ValueError(f"the variables {given} must be different ones of one group")
        return groups.pop(), names


class _SavePlan(NamedTuple):
    """The first rank sends this to the others once it has checked the file."""

    path: Path
    """This is the path of the file, or of its draft."""
    kind: str
    targets: list[WriteTarget]
    channels: list[Channels]
    """If the variables are stacked, these are each one's channels in the tensor."""


def save_variables(
    x: Tensor, pieces: PiecesToSave, path: Path, options: SaveOptions, region: Any, failure: str
) -> None:
    """Save `x` as variables of a file, which the first rank prepares.

    That rank also writes the values of NetCDF and HDF5, which allow one writer. All ranks write those of Zarr.
    """
    mesh, (group, names) = pieces.mesh, options.names()
    writer = _Writer(path, group) if pieces.coordinate == 0 else None
    arrays: list[Any] = [None] * len(names)

    def on_first_rank(step: Callable[[_Writer], Any]) -> Any:
        return on_all_ranks(mesh, failure, lambda: None if writer is None else step(writer))[0]

    def check() -> None:
        if (box := pieces.boxes.get(pieces.coordinate)) is not None:
            for index, target in enumerate(plan.targets):
                values = pieces.local
                if options.is_stacked:
                    own = plan.channels[index].within(box[0])
                    values = values[own.start : own.stop]
                if values.numel():
                    check_values(values, target.coding, pieces.dtype)

    def prepare(writer: _Writer) -> dict[str, str]:
        with writer.write_errors_first():
            added = writer.change.prepare()
        arrays[:] = map(writer.change.file.array, names)
        return added

    def join() -> None:
        refresh_nfs_cache(plan.path.parent)
        if not Marks.within(plan.path / group / names[0]).has(marks[names[0]]):
            raise OSError("it is not on a file system that all ranks share")
        arrays[:] = [library("zarr", "zarr").open_array(plan.path, path=f"{group}/{name}", mode="r+") for name in names]

    try:
        plan: _SavePlan = on_first_rank(lambda writer: writer.open(pieces, options, region))
        on_all_ranks(mesh, failure, check)
        marks = on_first_rank(prepare)
        if plan.kind == "zarr":
            on_all_ranks(mesh, failure, join)
        for index, (array, target) in enumerate(zip(arrays, plan.targets, strict=True)):
            own = PiecesToSave(plan.channels[index].of(x.detach()), mesh, failure) if options.is_stacked else pieces
            if plan.kind == "zarr":
                write_in_parallel(own, array, target, failure)
            else:
                write_via_one_rank(0, own, array, target, failure)
        on_first_rank(_Writer.commit)
    finally:  # also after an error, no rank may go on while the file is locked
        on_first_rank(lambda writer: writer.files.close())
    refresh_nfs_cache(path.parent)


class _Writer:
    """This opens and commits the file on the first rank. A new file, or one that is replaced, is written as a draft."""

    change: FileChange

    def __init__(self, path: Path, group: str) -> None:
        self.given, self.path, self.group = path, path.resolve(), group
        self.draft: Path | None = None
        self.files = ExitStack()

    def open(self, pieces: PiecesToSave, options: SaveOptions, region: Any) -> _SavePlan:
        """Open the file or its draft, and check the save against it."""
        path, kind = self.path, SUFFIXES[self.given.suffix.lower()]
        if not path.exists() and backup_path(path).exists():
            backup_path(path).rename(path)
        check_replaceable(path, folder=kind == "zarr")
        is_empty = not path.exists() or not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)
        if is_empty or (options.variable is None and region is None and self._check_unnamed()):
            if not path.parent.is_dir() and kind != "zarr":
                raise FileNotFoundError(f"there is no folder {path.parent}")
            self.draft = draft_beside(path)
            self.files.callback(remove, self.draft)
        elif (kind := format_in(self.given)) == "npy":
            raise ValueError("it exists, and holds a .npy array. Remove it first")
        file = _open_to_write(self.draft or path, kind, self.group, self.files)
        wanted, channels = _variables(pieces, options, region), list[Channels]()
        if options.is_stacked:
            wanted, channels = assign_channels(file, wanted, _dims_by_name(options), pieces.shape)
        elif isinstance(options.dims, Mapping):
            raise ValueError("a dict of dims goes with a list of variables. Give the one variable's dims as a tuple")
        self.change = FileChange(file, wanted)
        writers = Writers.BY_CHUNK if kind == "zarr" else Writers.ONE_OPENER
        return _SavePlan(self.draft or path, kind, self.change.targets(writers), channels)

    def _check_unnamed(self) -> bool:
        """Raise if the file has other variables, since a tensor without a name replaces it. Else return True."""
        if (kind := format_in(self.given)) != "npy":
            with ExitStack() as files:
                found = open_dataset(self.path, kind, files)
                if hasattr(found, "shape"):
                    raise ValueError("it is a single Zarr array. To write into it, open it and pass that")
                names = variables_in(found)
            if names != [UNNAMED]:
                raise ValueError(
                    f"it has the variables {names}, which a tensor without a name would replace. "
                    'Name the variable, as in variable="t2m", or remove the file'
                )
        return True

    @contextmanager
    def write_errors_first(self) -> Iterator[None]:
        """Raise the error of a failed write in place of the library's own, which would hide the cause."""
        try:
            yield
        finally:
            self.change.file.check()

    def commit(self) -> None:
        file = self.change.file
        with self.write_errors_first():
            file.commit()
        for name, box in self.change.boxes().items():
            file.marks(name).clear(box)
        if self.draft:
            publish(self.draft, self.path)
            Marks.beside(self.path).clear_file()


def _open_to_write(path: Path, kind: str, group: str, files: ExitStack) -> DatasetFile:
    """Open a group of a file of this format, and make either if it does not exist."""
    if kind == "netcdf":
        return (ClassicFile if path.is_file() and is_classic(path) else NetCdf4File)(path, group, files)
    return (Hdf5File if kind == "hdf5" else ZarrFile)(path, group, files)


def _variables(pieces: PiecesToSave, options: SaveOptions, region: Any) -> SaveRequest:
    (group, names), attrs, stacked = options.names(), dict(options.attrs or {}), options.is_stacked
    by_name = {name.removeprefix(f"{group}/"): value for name, value in attrs.items() if isinstance(value, Mapping)}
    common = {name: value for name, value in attrs.items() if not isinstance(value, Mapping)}
    return SaveRequest(
        names,
        None if options.dims is None or isinstance(options.dims, Mapping) else _as_dims(options.dims),
        options.coords or {},
        region,
        by_name | {name: common | dict(by_name.get(name, {})) for name in names},
        options.global_attrs or {},
        int(options.compression or 0),
        pieces.shape[stacked:],
        _chunks_for(pieces)[stacked:],
        pieces.dtype,
    )


def _as_dims(dims: Sequence[str]) -> tuple[str, ...]:
    return (dims,) if isinstance(dims, str) else tuple(dims)


def _dims_by_name(options: SaveOptions) -> dict[str, tuple[str, ...]]:
    group, given = options.names()[0], options.dims if isinstance(options.dims, Mapping) else {}
    return {name.removeprefix(f"{group}/"): _as_dims(dims) for name, dims in given.items()}


def _chunks_for(pieces: PiecesToSave) -> tuple[int, ...]:
    """Choose a shape of chunks that no cut divides, so that no rank has to send values.

    That is not worth chunks of a few rows, so along such a dim a chunk is as long as the longest piece.
    """
    chunks = []
    for dim, size in enumerate(pieces.shape):
        longest = max(box[dim].stop - box[dim].start for box in pieces.boxes.values())
        common = math.gcd(*(box[dim].start for box in pieces.boxes.values() if box[dim].start < size)) or size
        chunks.append(common if 8 * common >= longest else longest)
    return tuple(chunks)
