"""This module reads one rank's piece of stored arrays. Nothing here communicates, so a loader's worker can do it.

The piece gets the dtype of the slices that are read, which a packed variable's `dtype` does not tell. Masked elements
become NaN, so masked integers become floats.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._io.files.cf_values import PACKING, decodes_itself
from shardwise._io.files.libraries import dtype_of, is_scipy_variable, read_chunks_of, undecoded
from shardwise._io.files.reading.opening import Lazy, OpenedArray, open_all
from shardwise._io.files.regions import Channels, channels_of, level_dims, without_level
from shardwise._layout import Layout, Shape, Split
from shardwise._layout.held import Slices, box_held

SAMPLED_ROWS, SAMPLED_LENGTH = 8, 128


class ReadRequest(NamedTuple):
    """This describes the whole tensor that a rank has set out to read. It must be equal on all ranks."""

    shape: Shape
    dtype: torch.dtype
    splits: tuple[Split, ...]


@dataclass
class ReadReport:
    """A report tells the other ranks what one rank has found in its slices."""

    request: ReadRequest
    origins: list[str | None]
    seen: set[torch.dtype] = field(default_factory=set)
    """The slices came in these dtypes. The set stays empty if a dtype was chosen beforehand."""
    masked: bool = False
    exceeds_float64: bool = False


class PieceReader:
    """This reads one rank's piece into `local`, a slab at a time."""

    local: Tensor
    layout: Layout
    report: ReadReport

    def __init__(self, dtype: torch.dtype | None, device_type: str, *, alone: bool = False) -> None:
        """A rank that reads `alone` cannot agree on the dtype with its peers later, so it finds it beforehand."""
        self.dtype, self.device_type, self.alone = dtype, device_type, alone

    def read(self, source: Lazy | Sequence[Lazy], layout_of: Callable[[Shape, Sequence[str]], Layout]) -> ReadReport:
        """Read this rank's piece of a source, or of several sources that are stacked as a batch.

        `layout_of` chooses the layout from the whole shape, and from the dims' names if they have any.
        """
        with ExitStack() as files:
            opened = [open_all(lazy, files) for lazy in ([source] if isinstance(source, Lazy) else source)]
            parts = [part for found, _ in opened for part in found]
            stacks = {} if isinstance(source, Lazy) else {"batch": len(source)}
            channels, rest, names = _stack_layout([found for found, _ in opened])
            stacks |= {"variable": channels[-1].stop} if opened[0][1] else {}
            if stacks or self.alone:
                self.dtype = self.dtype or reduce(_common_dtype, map(_decoded_dtype, parts))

            shape, claimed = (*stacks.values(), *rest), _claimed_dtype(parts[0])
            self.layout = layout_of(shape, (*stacks, *names) if names else ())
            self.local = torch.empty(
                self.layout.local_shape(shape), dtype=self.dtype or claimed, device=self.device_type
            )
            self.report = ReadReport(
                ReadRequest(shape, self.local.dtype, self.layout.splits), [p.origin for p in parts]
            )
            box = box_held(self.layout, shape)
            held = dict(zip(stacks, box))
            samples, rows = (held.get(stack, slice(0, 1)) for stack in ("batch", "variable"))
            with_both = tuple(slice(None) if stack in stacks else None for stack in ("batch", "variable"))
            for sample, (found, _) in enumerate(opened[samples]):
                for part, whole in zip(found, channels, strict=True):
                    own, wanted = whole.within(rows), list(box[len(stacks) :])
                    if own.level is not None:
                        first = own.start + rows.start - whole.start
                        wanted.insert(own.level, slice(first, first + own.stop - own.start))
                    if own.start < own.stop:
                        self._read_part(part, tuple(wanted), partial(_place_of, with_both, sample, own))
            if 0 in shape and _is_recoded_by_netcdf4(parts[0].array):  # no rank has a slab to tell the dtype by
                self._note_dtype(_decoded_dtype(parts[0]))
        return self.report

    def _read_part(self, part: OpenedArray, box: Slices, view: Callable[[Tensor], Tensor]) -> None:
        """Read a box of one array. `view` finds its place in the piece, which a change of dtype may replace."""
        for place, values, mask in _values_in(part, box):
            self._note_dtype(values.dtype)
            self._note_values(values, mask)
            _as_stored(view(self.local), part)[place] = values
            if mask is not None:
                _as_stored(view(self.local), part)[place].masked_fill_(mask.to(self.local.device), math.nan)

    def cast_to(self, dtype: torch.dtype) -> None:
        self.local = self.local.to(dtype)

    def _note_dtype(self, found: torch.dtype) -> None:
        """Record the dtype of a slice, and give the piece that dtype if the claimed one cannot hold it."""
        if self.dtype is not None:
            return
        claimed = self.report.request.dtype
        if _holds(claimed, found):
            found = claimed
        elif not self.report.seen:  # nothing is in the piece yet, so free it before making the right one
            shape, self.local = self.local.shape, self.local.new_empty(0)
            self.local = self.local.new_empty(shape, dtype=found)
        self.report.seen.add(found)

    def _note_values(self, values: Tensor, mask: Tensor | None) -> None:
        """Record missing elements and integers beyond 2**53, and make the piece able to hold NaN if needed."""
        report = self.report
        if mask is not None:
            if self.dtype and with_nan(self.dtype) != self.dtype:
                raise TypeError(
                    f"it has masked elements, and {self.dtype} has no NaN. Fill them, or pass a float dtype"
                )
            report.masked = True
            self.cast_to(with_nan(self.local.dtype))
        if values.is_cpu and values.dtype in (torch.int64, torch.uint64):
            present = values.numpy() if mask is None else values.numpy()[~mask.numpy()]
            report.exceeds_float64 |= max(int(present.max(initial=0)), -int(present.min(initial=0))) > 1 << 53


def _place_of(with_both: tuple[slice | None, ...], sample: int, channels: Channels, local: Tensor) -> Tensor:
    """Return a view of one variable of one sample. The index `with_both` gives the piece both dims if it lacks them."""
    return channels.of(local[with_both][sample])


def _values_in(part: OpenedArray, box: Slices) -> Iterator[tuple[Slices, Tensor, Tensor | None]]:
    """Read a box of the region, and yield each slab's place within `_as_stored` of that box, values and mask."""
    array, region = part.array, part.region.narrowed(box)
    region = region._replace(picks=region.picks[::-1]) if part.transposed else region
    itemsize = 8 if _is_recoded_by_netcdf4(array) else _claimed_dtype(part).itemsize
    stored = undecoded(array) if part.coding or is_scipy_variable(array) else array
    for slab, wanted in region.reads(tuple(map(int, array.shape)), read_chunks_of(array), itemsize):
        values, mask = _values_and_mask(part.coding.decode(stored[slab]) if part.coding else stored[slab])
        for one in wanted:
            yield one.place, one.of(values), one.of(mask) if mask is not None and one.of(mask).any() else None


def _as_stored(values: Tensor, part: OpenedArray) -> Tensor:
    """Return a view of `values` that has the stored array's dims, in its order."""
    for dim in part.region.dropped:
        values = values.unsqueeze(dim)
    return values.permute(tuple(reversed(range(values.ndim)))) if part.transposed else values


def sample_values(source: Lazy) -> Tensor:
    """Read a few short runs along the region's diagonal, by which ranks can tell that their data differ."""
    with ExitStack() as files:
        (part, *_), _ = open_all(source, files)
        rows = []
        for row in range(SAMPLED_ROWS):
            starts = [(2 * row + 1) * n // (2 * SAMPLED_ROWS) for n in part.region.shape]
            box = [slice(start, start + 1) for start in starts]
            box[-1] = slice(max(starts[-1] - SAMPLED_LENGTH, 0), starts[-1] + SAMPLED_LENGTH)
            rows += [values.flatten() for _, values, _ in _values_in(part, tuple(box))]
    return torch.cat(rows)


def _stack_layout(samples: list[list[OpenedArray]]) -> tuple[list[Channels], Shape, tuple[str, ...]]:
    """Return each variable's channels, which all samples must share, and the shape and dim names of one channel."""
    channels, shapes, names = [], list[Shape](), list[tuple[str, ...]]()
    for parts in samples:
        levels = level_dims([part.names for part in parts])
        counts = [1 if level is None else part.region.shape[level] for part, level in zip(parts, levels, strict=True)]
        channels.append(channels_of(counts, levels))
        shapes += map(without_level, [part.region.shape for part in parts], levels)
        names += map(without_level, [part.names for part in parts], levels)
    everything = [part for parts in samples for part in parts]
    advice = "cannot be stacked. They may differ only by one named dim of levels. Read them one at a time"
    if len(set(shapes)) > 1 or any(found != channels[0] for found in channels):
        raise ValueError(f"arrays of the shapes {list(dict.fromkeys(p.region.shape for p in everything))} {advice}")
    if len(set(filter(None, names))) > 1:
        raise ValueError(f"arrays with the dims {list(dict.fromkeys(p.names for p in everything if p.names))} {advice}")
    return channels[0], shapes[0], names[0]


def _is_recoded_by_netcdf4(array: Any) -> bool:
    return decodes_itself(array) and not {*PACKING, "_Unsigned"}.isdisjoint(array.ncattrs())


def _claimed_dtype(part: OpenedArray) -> torch.dtype:
    """Return the dtype that the array's metadata promise, without reading any values."""
    stored = _torch_dtype(dtype_of(part.array))
    return _torch_dtype(part.coding.decode(np.empty(0, part.coding.dtype)).dtype) if part.coding else stored


def _decoded_dtype(part: OpenedArray) -> torch.dtype:
    """Return the dtype in which the array's slices come. Only netCDF4 claims another."""
    array, claimed = part.array, _claimed_dtype(part)
    if not _is_recoded_by_netcdf4(array):
        return claimed
    found = _values_and_mask(array[tuple(slice(0, min(n, 1)) for n in array.shape)])[0].dtype
    return claimed if _holds(claimed, found) else found


def _common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    wider = torch.promote_types(a, b)
    return wider if _holds(wider, a) and _holds(wider, b) else torch.promote_types(wider, torch.float64)


def with_nan(dtype: torch.dtype) -> torch.dtype:
    """Return a dtype that can hold NaN too.

    As in xarray, integers get the smallest of float32 and float64 that fits.
    """
    if dtype.is_floating_point or dtype.is_complex:
        return dtype
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Return whether `wide` holds all values of `narrow` by numpy's rules. Torch's would let float16 hold int64."""
    if wide == narrow or torch.bfloat16 in (wide, narrow):
        return wide == narrow
    source, target = (torch.empty(0, dtype=dtype, device="cpu").numpy().dtype for dtype in (narrow, wide))
    return np.can_cast(source, target)


def _torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    if np.dtype(dtype).kind not in "biufc":
        raise TypeError(f"it holds {dtype} values, and a tensor needs numbers")
    return _tensor_of(np.empty(0, dtype)).dtype


def _values_and_mask(values: Any) -> tuple[Tensor, Tensor | None]:
    """Convert a slice of an array to a tensor and its mask, which is None if nothing is masked."""
    if isinstance(values, Tensor):
        return values.detach(), None
    if hasattr(type(values), "__dask_graph__"):
        values = values.compute()  # `asarray` would drop the mask
    mask = _tensor_of(np.ma.getmaskarray(values)) if np.ma.isMaskedArray(values) and np.ma.is_masked(values) else None
    return _tensor_of(values), mask


def _tensor_of(values: Any) -> Tensor:
    values = np.asarray(values)
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W", "A"]))
