"""What `save` stores comes back as the same values, labels and times, in every format, or is refused."""

import datetime
import os
from unittest.mock import patch

import cftime
import dask
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import xarray
import zarr

import shardwise
from shardwise import ShardError
from shardwise._io.files.reading import opening
from shardwise._io.files.writing import values as writing
from tests.compare import split
from tests.io.test_datasets import DIMS, LAT, TIMES, same, weather
from tests.io.test_files import once, small

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:Consolidated metadata")]

KINDS = "4.nc", "3.nc", "x.h5", "2.zarr", "3.zarr"
ALL_KINDS = pytest.mark.parametrize("kind", KINDS)


def write(dataset, path):
    """With xarray, in the format that the file's name stands for. A time dim can grow."""
    if path.suffix == ".zarr":
        dataset.to_zarr(path, zarr_format=int(path.stem[-1]))
        return
    format = {"3": "NETCDF3_64BIT", "c": "NETCDF4_CLASSIC"}.get(path.stem[-1], "NETCDF4")
    dataset.to_netcdf(path, format=format, unlimited_dims={"time"} & {*dataset.dims}, engine="netcdf4")


def read(path, **options):
    dist.barrier()
    found = xarray.load_dataset(path, **options)
    dist.barrier()
    return found


@ALL_KINDS
@pytest.mark.mesh(2)
def test_the_extremes_of_each_dtype_come_back(mesh, tmp_path, kind):
    once(lambda: write(xarray.Dataset({"other": 1.0}), tmp_path / kind))
    path = tmp_path / kind
    for name in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "?"):
        dtype = np.dtype(name)
        values = [True, False] if name == "?" else [np.inf, np.nan, netCDF4.default_fillvals["f4"] * (name == "f4")]
        if dtype.kind in "iu":
            values = [np.iinfo(dtype).min, netCDF4.default_fillvals[name], np.iinfo(dtype).max]
        if kind.endswith(".nc") and name in ("i4", "i8"):  # there, that fill value marks what has not been written
            with pytest.raises(ShardError, match="reads back as"):
                shardwise.save(path, shardwise.shard(torch.from_numpy(np.array(values, dtype)), 0, mesh), variable=name)
            values[1] += 1
        want = torch.from_numpy(np.array(values, dtype))
        x = shardwise.shard(want, 0, mesh)
        if kind == "3.nc" and name in ("u4", "u8", "i8"):
            with pytest.raises(ShardError, match="it holds int32.*, so .* reads back as"):
                shardwise.save(path, x, variable=dtype.name)
            continue
        shardwise.save(path, x, variable=dtype.name)
        found = shardwise.load(path, 0, mesh, variable=dtype.name).full_tensor()
        np.testing.assert_array_equal(found, want)
        assert found.dtype == want.dtype or kind == "3.nc" or (name, kind) == ("f2", "4.nc")


@pytest.mark.mesh(2)
def test_wide_integers_that_netcdf4_left_unwritten_are_missing(mesh, tmp_path):
    def write_one():
        with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
            file.createDimension("time", 2)
            file.createVariable("count", "i4", ("time",))[1] = 7

    once(write_one)
    np.testing.assert_array_equal(shardwise.load(tmp_path / "x.nc", 0, mesh).full_tensor(), [np.nan, 7])


@ALL_KINDS
@pytest.mark.mesh(2)
def test_a_value_is_encoded_or_refused_before_anything_is_written(mesh, tmp_path, kind):
    cases = {  # the encoding, values that it holds, and values that it does not
        "bytes": ({"dtype": "i1"}, [-128, 127], [300, -129]),
        "scaled": ({"dtype": "f4", "scale_factor": 0.5, "add_offset": 200.0}, [250.0, np.nan], [1e39]),
        "packed": ({"dtype": "i2", "scale_factor": 0.5, "_FillValue": -2}, [250.5, np.nan], [-1.0, 2e4, np.inf]),
        "unmasked": ({"dtype": "i2", "scale_factor": 0.5}, [250.5, 1.0], [np.nan]),
        "counts": ({"dtype": "i2", "_FillValue": -9}, [7.0, np.nan], [-9.0, 0.5]),
        "marked": ({"dtype": "f4", "_FillValue": 1e20}, [1.5, np.nan], [1e20]),
        "single": ({"dtype": "f4"}, [2**24, -3], [2**24 + 1, 1e39]),
        "unsigned": ({"dtype": "i1", "_Unsigned": "true", "_FillValue": np.int8(-1)}, [200.0, np.nan], [-3.0, 255.0]),
    }

    def create():
        dataset = xarray.Dataset({name: (("time", "x"), np.ones((1, 2))) for name in cases})
        for name, (encoding, *_) in cases.items():
            dataset[name].encoding = dict(encoding)
        with pytest.warns(xarray.SerializationWarning):
            write(dataset, path)

    path = tmp_path / kind
    once(create)
    for name, (_, good, bad) in cases.items():
        for value in bad:
            x = shardwise.shard(torch.from_numpy(np.array([2, value])), 0, mesh)
            for step in (0, 1):
                with pytest.raises(ShardError, match=r"on rank\(s\) \[1\]: it .* reads back as"):
                    shardwise.save(path, x, variable=name, region=step)
        same(shardwise.load(path, 1, mesh, variable=name), [[1, 1]])
        shardwise.save(path, shardwise.shard(torch.from_numpy(np.array(good)), 0, mesh), variable=name, region=0)
        same(shardwise.load(path, 1, mesh, variable=name), [good])
    found = read(path)
    for name, (_, good, _) in cases.items():
        np.testing.assert_array_equal(found[name], [good])


@pytest.mark.mesh(2)
def test_an_open_array_encodes_a_value_or_refuses_it(mesh, tmp_path):
    def pair(*values):
        return shardwise.shard(torch.tensor(values), 0, mesh)

    rank = dist.get_rank()
    with h5py.File(tmp_path / f"{rank}.h5", "w") as hdf5, netCDF4.Dataset(tmp_path / f"{rank}.nc", "w") as netcdf:
        netcdf.createDimension("x", 2)
        zeros, packing = np.zeros(2, "i1"), {"scale_factor": 0.5, "add_offset": 200.0}
        arrays = [zeros, torch.zeros(2, dtype=torch.int8), zarr.create_array({}, data=zeros)]
        arrays += [hdf5.create_dataset("x", data=zeros), netcdf.createVariable("y", "i1", "x")]
        arrays += [netcdf.createVariable("valid", "i4", "x")]
        arrays[-1].valid_range = np.array([0, 100], "i4")
        for array in arrays:
            shardwise.save(None if rank else array, pair(1, 100))
            with pytest.raises(ShardError, match="300 reads back as"):
                shardwise.save(None if rank else array, pair(2, 300))
            assert rank or array[...].tolist() == [1, 100]
        scaled = [zarr.create_array({}, data=np.zeros(2, "f4"), attributes=packing)]
        scaled += [hdf5.create_dataset("scaled", data=np.zeros(2, ">i2"))]
        scaled[1].attrs.update(packing)
        for array in scaled:
            shardwise.save(array, pair(250.0, 200.5))
            assert array[...].tolist() == [100, 1]
            same(shardwise.load(array, 0, mesh), [250, 200.5])


def append(path, mesh, step, time, **coords):
    coords["time"] = time
    x = shardwise.shard(torch.full((3,), float(step)), 0, mesh)
    shardwise.save(path, x, variable="v", dims=("time", "x"), region=step, coords=coords)


@ALL_KINDS
@pytest.mark.mesh(2)
def test_a_time_is_appended_in_the_calendar_of_the_file(mesh, tmp_path, kind):
    day, late = np.datetime64("2021-03-05"), np.datetime64("2021-03-05T00:00:00.010")
    cases = [  # the units, the calendar, the dtype, the time, and its number or None if it has none
        ("days since 0001-01-01", "standard", "f8", day, 737855),
        ("days since 1-1-1 00:00:0.0", None, "i4", day, 737855),
        ("days since 0001-01-01", "proleptic_gregorian", "f8", datetime.date(2021, 3, 5), 737853),
        ("days since 0001-01-01", "proleptic_gregorian", "f8", cftime.DatetimeGregorian(2021, 3, 5), 737853),
        ("days since 1900-01-01", "gregorian", "f8", day + np.timedelta64(1, "h"), 44258 + 1 / 24),
        ("hours since 2021-03-04 00:00:00 +02:00", "standard", "i4", pd.Timestamp(day), 26),
        ("days since 2021-01-01", "360_day", "f4", cftime.Datetime360Day(2021, 2, 30, 12), 59.5),
        ("days since 2020-01-01", "365_day", "i4", cftime.DatetimeNoLeap(2020, 3, 1), 59),
        ("milliseconds since 2021-03-05", "standard", "i4", late, 10),
        ("hours", None, "i4", np.timedelta64(2, "D"), 48),
        ("seconds", None, "f8", np.timedelta64(1500, "ms"), 1.5),
        ("hours", None, "f8", np.timedelta64(90, "m"), 1.5),
        ("days since 0850-01-01", "standard", "f8", cftime.DatetimeGregorian(850, 2, 1, 12), 31.5),
        ("seconds since 1970-01-01", "proleptic_gregorian", "f8", late, None),
        ("days since 1900-01-01", "standard", "f4", day + np.timedelta64(1, "m"), None),
        ("seconds since 1900-01-01", "standard", "i4", day, None),
        ("days since 2020-01-01", "noleap", "i4", day, None),
        ("hours", None, "i4", day, None),
    ]
    for case, (units, calendar, dtype, time, number) in enumerate(cases):
        attributes = {"units": units} | ({"calendar": calendar} if calendar else {})
        first = xarray.Dataset(
            {"v": (("time", "x"), np.zeros((1, 3)))}, {"time": ("time", np.zeros(1, dtype), attributes)}
        )
        path = tmp_path / f"{case}-{kind}"
        once(lambda: write(first, path))  # noqa: B023
        if number is None:
            with pytest.raises(ShardError, match="cannot take"):
                append(path, mesh, 1, time)
        else:
            append(path, mesh, 1, time)
        found = read(path, decode_times=False, decode_timedelta=False).time.values
        assert found.tolist() == pytest.approx([0] if number is None else [0, number], rel=1e-15), units


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.mesh(2)
def test_a_template_takes_the_integer_times_that_it_lacks(mesh, tmp_path, format):
    def create():
        with netCDF4.Dataset(tmp_path / "x.nc", "w", format=format) as file:
            file.createDimension("time", 2)
            file.createVariable("time", "i4", ("time",)).units = "hours since 2024-01-01"

    once(create)
    times = np.array(["2024-01-01T06", "2024-01-01T12"], "M8[h]")
    for step, time in enumerate(times):
        append(tmp_path / "x.nc", mesh, step, time)
    np.testing.assert_array_equal(read(tmp_path / "x.nc").time, times)
    with pytest.raises(ShardError, match="has other values"):
        append(tmp_path / "x.nc", mesh, 0, times[1])


@pytest.mark.mesh(2)
def test_a_dataset_of_many_files_opens_those_that_are_read(mesh, tmp_path):
    values, paths = np.arange(15.0).reshape(5, 3), [tmp_path / f"{step}x.nc" for step in range(5)]
    once(lambda: [write(xarray.Dataset({"v": (("time", "x"), row[None])}), path) for row, path in zip(values, paths)])
    with (
        xarray.set_options(file_cache_maxsize=3),
        xarray.open_mfdataset(paths, combine="nested", concat_dim="time") as dataset,
    ):
        with patch.object(opening, "has_journal", wraps=opening.has_journal) as looks:
            same(shardwise.load(dataset.v[3], 0, mesh), values[3])
            same(shardwise.load(dataset, 1, mesh, region={"time": [1, 0]}), values[[1, 0]])
        assert {os.path.basename(call.args[0]) for call in looks.call_args_list} == {"0x.nc", "1x.nc", "3x.nc"}
        with dask.config.set(scheduler="synchronous"):
            same(shardwise.load(dataset.v, 1, mesh), values)


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.mesh(2)
def test_the_times_of_a_new_file_are_exact(mesh, tmp_path, suffix):
    start, short = np.datetime64("2021-03-05"), np.timedelta64(10, "ms")
    for case, times in enumerate(
        [
            [start, start + short, start + np.timedelta64(999_999, "us")],
            ["first", "second", "third"],  # labels need not be times
            [start + np.timedelta64(n, "ns") for n in (1, 2, 3)],
            [np.timedelta64(0, "h"), short, np.timedelta64(400, "D") + short],
            [cftime.DatetimeGregorian(1000, 2, day) for day in (1, 2, 29)],  # a Julian leap year
            [cftime.Datetime360Day(2021, 2, 30, microsecond=n) for n in (0, 10_000, 999_990)],
        ]
    ):
        path, whole = tmp_path / f"{case}{suffix}", tmp_path / f"whole{case}{suffix}"
        for step in (0, 2, 1):
            append(path, mesh, step, times[step], x=[0, 1, 2])
        shardwise.save(whole, shardwise.ones(3, dim=0, device_mesh=mesh), dims=["time"], coords={"time": times})
        for found in (path, whole):
            assert list(read(found).time.values) == times


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
@pytest.mark.mesh(2)
def test_an_append_leaves_variables_of_other_lengths_alone(mesh, tmp_path, suffix):
    def create():
        for name, n in lengths.items():
            values = np.full((n, 3), 7.0)
            if suffix == ".zarr":
                zarr.open_group(path).create_array(name, data=values, dimension_names=("time", "x"))
                continue
            with h5py.File(path, "a") as file:
                for dim, label in zip(file.create_dataset(name, data=values, maxshape=(None, 3)).dims, ("time", "x")):
                    dim.label = label

    path, lengths = tmp_path / f"x{suffix}", {"long": 5, "v": 1, "alike": 1, "empty": 0}
    once(create)
    x = shardwise.ones(3, dim=0, device_mesh=mesh)
    shardwise.save(path, x, variable="v", region={"time": 1})
    shardwise.save(path, x, variable="v", region={"time": 0})
    same(shardwise.load(path, 1, mesh, variable="v"), np.ones((2, 3)))
    same(shardwise.load(path, 1, mesh, variable="long"), np.full((5, 3), 7))
    assert [len(shardwise.load(path, 1, mesh, variable=name)) for name in ("alike", "empty")] == [2, 0]


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.mesh(2)
def test_a_truncated_netcdf_file_is_refused(mesh, tmp_path, format):
    for records in (0, 1, 2):
        path = tmp_path / f"{records}-{dist.get_rank()}.nc"
        with netCDF4.Dataset(path, "w", format=format) as file:
            file.title = "odd"
            file.createDimension("time", None), file.createDimension("x", 1001)
            file.createVariable("v", "i4", "x")[:] = 1
            for name, dtype in [("a", "i2"), ("b", "f4")][:records]:
                file.createVariable(name, dtype, ("time", "x"))[:4] = np.ones((4, 1001))
        same(shardwise.load(path, 0, mesh, variable="v"), np.ones(1001))
        for size in (path.stat().st_size - 3, 2000, 30):
            os.truncate(path, size)
            with pytest.raises(ShardError, match="HDF error|file format" if format == "NETCDF4" else "truncated"):
                shardwise.load(path, 0, mesh, variable="v")
            if format != "NETCDF4" and size > 30:
                with netCDF4.Dataset(path) as file, xarray.open_dataset(path) as lazy:
                    for source in (file, lazy):
                        with pytest.raises(ShardError, match="truncated"):
                            shardwise.load(source, 0, mesh, variable="v")


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.mesh(2)
def test_a_bad_chunk_raises_on_every_rank(mesh, tmp_path, suffix):
    def damage():
        if suffix == ".zarr":
            (path / "v/c/1").write_bytes(b"junk")
            return
        with h5py.File(path) as file:
            start = file["v"].id.get_chunk_info_by_coord((500,)).byte_offset
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"junk" * 4, start)

    path, x = tmp_path / f"x{suffix}", shardwise.shard(torch.arange(1000.0), 0, mesh)
    shardwise.save(path, x, variable="v", compression=1)
    once(damage)
    with pytest.raises(ShardError, match=r"load cannot read .* on rank\(s\) \[1\]"):
        shardwise.load(path, 0, mesh)
    with pytest.raises(ShardError, match=r"save cannot write .* on rank\(s\)"):
        shardwise.save(path, x[:20], variable="v", region=slice(490, 510))
    same(shardwise.load(path, 0, mesh, region=slice(490)), np.arange(490))


@pytest.mark.mesh(3, (2, 2))
def test_zarr_chunks_stay_large_for_pieces_of_prime_length(mesh, tmp_path):
    whole, path = torch.randn(101 * mesh.size(0), 14), tmp_path / "x.zarr"
    x = shardwise.shard(whole, 0 if mesh.ndim == 1 else (0, 1), mesh)
    with (
        patch("shardwise._io.files.writing.changes.CHUNK_BYTES", 30 * x.to_local()[0].nbytes),
        patch.object(writing, "gather_boxes", wraps=writing.gather_boxes) as collect,
    ):
        shardwise.save(path, x, variable="v")
    assert zarr.open(path / "v").chunks == (26, x.to_local().shape[1])
    assert collect.call_count == 1, "the chunks at the cuts are dealt out at once"
    np.testing.assert_array_equal(zarr.open(path / "v")[...], whole)


@pytest.mark.mesh(3, (2, 2))
def test_chunks_that_cuts_divide_have_one_writer(mesh, tmp_path):
    draw, whole = np.random.default_rng(0), torch.randn(7, 6)
    for case, kind in enumerate(["chunk", "ragged", "empty"] * 3):
        path, chunks, start = tmp_path / str(case), draw.integers(1, 6, 2).tolist(), int(draw.integers(4))
        once(lambda: zarr.create_array(path, shape=(11, 6), dtype="f4", chunks=chunks))  # noqa: B023
        array, want = zarr.open_array(path), np.zeros((11, 6), "f4")
        want[start : start + 7] = whole
        with (
            small(1),
            patch.object(zarr.Array, "__setitem__", autospec=True, side_effect=zarr.Array.__setitem__) as spy,
        ):
            x = split(whole, mesh, case % 2 if mesh.ndim == 1 else (0, 1), kind)
            shardwise.save(array, x, region=slice(start, start + 7))
        touched = np.zeros((11, 6), int)
        for call in spy.call_args_list:
            touched[tuple(slice(i.start // n, -(-i.stop // n)) for i, n in zip(call.args[1], chunks))] += 1
        dist.all_reduce(total := torch.from_numpy(touched))
        assert total.max() == 1
        np.testing.assert_array_equal(array[...], want)


@pytest.mark.parametrize("kind", ["4.nc", "x.h5", "2.zarr", "3.zarr"])
@pytest.mark.mesh(2)
def test_variables_in_groups(mesh, tmp_path, kind):
    path, x = tmp_path / kind, shardwise.shard(torch.randn(2, 7), 1, mesh)
    once(lambda: write(xarray.Dataset({"top": ("lat", np.arange(3.0))}), path))
    for step in range(2):
        options = {"dims": DIMS[:2], "coords": {"time": TIMES[step], "lat": LAT}, "region": step}
        shardwise.save(path, x + step, variable=["air/low/t", "air/low/u"], **options)
    same(shardwise.load(path, "lat", mesh, variable=["air/low/t", "/air/low/u"], region=1), shardwise.full(x + 1))
    same(x[0], read(path, group="air/low").t.sel(time=TIMES[0], lat=LAT))
    same(shardwise.load(path, 0, mesh, variable="top"), range(3))
    for variable, message in [("air/z", "no variable 'air/z', only .*'air/low/t'"), (None, "has the variables")]:
        with pytest.raises(ShardError, match=message):
            shardwise.load(path, 0, mesh, variable=variable)
    for variable, message in [("air", "name of a group"), ("../t", "is no name"), (["t", "air/t"], "of one group")]:
        with pytest.raises(ShardError, match=message):
            shardwise.save(path, x, variable=variable)


@pytest.mark.mesh(2)
def test_a_netcdf_group_grows_along_a_dim_of_its_parent(mesh, tmp_path):
    def create():
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("time", None), file.createDimension("x", 3)
            file.createVariable("time", "f8", "time")[:] = [5.0]
            file.createGroup("air").createVariable("t", ">f4", ("time", "x"), endian="big")

    path = tmp_path / "x.nc"
    once(create)
    shardwise.save(path, shardwise.ones(3, dim=0, device_mesh=mesh), variable="air/t", region=1, coords={"time": 6})
    same(shardwise.load(path, 1, mesh), [[np.nan] * 3, [1] * 3])
    assert read(path).time.values.tolist() == [5, 6]


@pytest.mark.parametrize("kind", [*KINDS, "c.nc"])
@pytest.mark.mesh(2)
def test_output_that_can_be_published(mesh, tmp_path, kind):
    path, has_text = tmp_path / kind, kind not in ("3.nc", "c.nc")
    want = weather().assign_coords(height=((), 2.0, {"units": "m"}), start=TIMES[0], lead=("time", TIMES - TIMES[0]))
    want = want.assign_coords({"model": "ours"} if has_text else {}).assign_coords(lon=np.arange(5.0))
    want.attrs = {"title": "A forecast", "version": 2}
    want.t2m.attrs, want.u10.attrs = {"source": "ours", "units": "°K"}, {"source": "ours", "units": "m s-1"}
    want.time.attrs = {"axis": "T"}
    options = {"variable": ["t2m", "u10"], "dims": DIMS, "global_attrs": want.attrs}
    options |= {"compression": None if kind == "3.nc" else 4}
    attrs = {
        "source": "ours",
        "t2m": {"units": "°K"},
        "u10": {"units": "m s-1", "_FillValue": 1e20},
        "time": {"axis": "T"},
    }
    once(lambda: write(xarray.Dataset(), path))
    for step in range(4):
        x = shardwise.shard(torch.from_numpy(want.to_array().values[:, step]), 1, mesh)
        coords = {**want.isel(time=step).coords, "lead": ("time", want.lead.values[step])}
        shardwise.save(path, x, coords=coords, attrs=attrs, region=step, **options)
    for changes, message in [
        ({"attrs": {"units": "C"}}, "is stored with units="),
        ({"attrs": {"scale_factor": 2.0}}, "is stored with scale_factor=None"),
        ({"attrs": {"z": {"units": "m"}}}, r"attrs names \['z'\]"),
        ({"attrs": {"note": print}}, "Give text or numbers"),
        ({"coords": {"height": 10.0}}, r"'height' has other values. If it changes with each step"),
        ({"coords": {"../height": 10.0}}, "without a slash"),
        ({"compression": "gzip"}, "Give a level"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.save(path, x * 0, region=3, **options | changes)
    found = read(path)
    for variable in found.variables.values():
        variable.attrs.pop("DIMENSION_LABELS", None)  # of HDF5
    xarray.testing.assert_identical(found, want)
    assert found.u10.encoding["_FillValue"] == np.float32(1e20)
    if kind.endswith("zarr"):
        assert [codec.level for codec in found.u10.encoding["compressors"]] == [4]
    elif kind != "3.nc":
        assert found.u10.encoding["complevel"] == 4
    if kind.endswith("nc") and dist.get_rank() == 0:
        with netCDF4.Dataset(path, "a") as file:  # the NetCDF library can go on with the file
            file.createVariable("more", "f4", DIMS)[4] = 1
            assert file["u10"].shape == (5, 7, 5)


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
@pytest.mark.mesh(2)
def test_files_of_the_first_release_load_whole_and_take_more_steps(mesh, tmp_path, suffix):
    """The plain libraries write what version 0.1.0 wrote: float seconds, and no fill value but NaN."""
    seconds = (TIMES[:2] - np.datetime64(0, "s")) / np.timedelta64(1, "s") + [0, 0.01]
    stored = {
        "time": (seconds, {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}),
        "v": (np.array([[0, np.nan, 2], [3, 4, 5]], "f4"), {}),
        "counts": (np.array([[0, 65535, 2], [3, 4, 5]], "u2"), {}),
        "mask": (np.array([[1, 0, 1], [0, 0, 1]], bool), {}),
    }

    def create():
        for name, (values, attributes) in stored.items():
            dims, fill = ("time", "x")[: values.ndim], np.nan if values.dtype.kind == "f" else None
            chunks = (1024,) if name == "time" else (1, 2)
            if suffix == ".zarr":
                options = {"chunks": chunks, "fill_value": fill, "dimension_names": dims, "attributes": attributes}
                zarr.open_group(path, use_consolidated=False).create_array(name, data=values, **options)
                zarr.consolidate_metadata(path)
            elif suffix == ".h5":
                with h5py.File(path, "a") as file:
                    maxshape = None, *values.shape[1:]
                    array = file.create_dataset(name, data=values, chunks=chunks, maxshape=maxshape, fillvalue=fill)
                    array.attrs.update(attributes)
                    for dim, label in zip(array.dims, dims):
                        dim.label = label
                    array.make_scale("time") if name == "time" else array.dims[0].attach_scale(file["time"])
            else:
                with netCDF4.Dataset(path, "a" if path.exists() else "w") as file:
                    if name == "time":
                        file.createDimension("time", None), file.createDimension("x", 3)
                    dtype = "i1" if name == "mask" else values.dtype
                    array = file.createVariable(name, dtype, dims, chunksizes=chunks, fill_value=fill)
                    array.setncatts(attributes | ({"dtype": "bool"} if name == "mask" else {}))
                    array[:] = values

    def check():
        for name, (values, _) in stored.items():
            found = shardwise.load(path, 0, mesh, variable=name, region=slice(2)).full_tensor().numpy()
            np.testing.assert_array_equal(found, values, strict=True)

    path = tmp_path / f"x{suffix}"
    once(create)
    check()
    append(path, mesh, 2, TIMES[2])
    check()
    same(shardwise.load(path, 0, mesh, variable="v", region=2), [2] * 3)
    same(shardwise.load(path, 0, mesh, variable="time"), [*seconds, seconds[0] + 12 * 3600])
