"""Regions, variables and named dims of NetCDF, HDF5 and Zarr files, read and written against xarray."""

import random

import cftime
import dask.array
import h5py
import netCDF4
import numpy as np
import pytest
import torch
import torch.distributed as dist
import xarray
import zarr
from torch.testing import assert_close

import shardwise
from shardwise import ShardError
from tests.io.test_files import once, small

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:Consolidated metadata")]

DIMS = "time", "lat", "lon"
TIMES = np.datetime64("2024-02-28T18", "ns") + np.arange(4) * np.timedelta64(6, "h")
LAT = np.linspace(60, -60, 7)
FORMATS = pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])


def weather():
    values = np.arange(4 * 7 * 5, dtype="f4").reshape(4, 7, 5)
    t2m = 270 + values / 4
    t2m[2, 6, 1] = np.nan
    found = xarray.Dataset({"t2m": (DIMS, t2m), "u10": (DIMS, -values)}, {"time": TIMES, "lat": LAT})
    found.lat.attrs["units"] = "degrees_north"
    found.t2m.encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 270.0, "_FillValue": -32767}
    return found


def same(x, want):
    assert_close(shardwise.full(x).double(), torch.tensor(np.array(want, float)), equal_nan=True, atol=0, rtol=0)


@pytest.mark.mesh(3)
def test_load_variables_and_regions_by_name(mesh, tmp_path):
    def write():
        want.to_netcdf(tmp_path / "x.nc", encoding={"u10": {"chunksizes": (2, 3, 2), "zlib": True}})
        want.to_netcdf(tmp_path / "classic.nc", format="NETCDF3_CLASSIC")
        want.to_zarr(tmp_path / "x.zarr", encoding={"u10": {"chunks": (2, 3, 2)}})
        want.to_zarr(tmp_path / "old.zarr", zarr_format=2)

    want = weather()
    once(write)
    paths = [tmp_path / name for name in ("x.nc", "classic.nc", "x.zarr", "old.zarr")]
    with xarray.open_dataset(paths[0]) as lazy, netCDF4.Dataset(paths[0]) as raw, small(1):
        for source in (*paths, want, lazy, lazy.chunk(lat=3), raw):
            x = shardwise.load(source, "lat", mesh, variable="t2m", region={"time": 2}, sizes=[5, 0, 2])
            assert x.piece_sizes() == (5, 0, 2)
            same(x, want.t2m[2])
            region = {"time": [3, 0, 1], "lat": slice(None, None, -2)}
            for dim in ("lon", "variable"):
                x = shardwise.load(source, dim, mesh, variable=["u10", "t2m"], region=region)
                same(x, want[["u10", "t2m"]].isel(region).to_array())
        same(shardwise.load(lazy.u10.sel(time=TIMES[1]), "lon", mesh), want.u10[1])
    for options, message in [
        ({}, r"the variables \['t2m', 'u10'\]. Choose with variable="),
        ({"variable": "z"}, "no variable 'z'"),
        ({"variable": "t2m", "region": {"level": 0}}, r"names \['level'\], but it has the dims"),
        ({"variable": "t2m", "region": {"time": 4}}, "index 4 for dim 0, whose size is 4"),
        ({"variable": "t2m", "region": {"time": TIMES[0]}}, "Give positions"),
        ({"variable": "t2m", "region": {"lat": 0}}, r"dim is 'lat', but the result has the dims \('time', 'lon'\)"),
        ({"variable": ["t2m", "lat"]}, "cannot be stacked"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.load(paths[0], "lat", mesh, **options)


@pytest.mark.mesh(3)
def test_random_regions_of_any_array(mesh, tmp_path):
    def write():
        np.save(tmp_path / "c.npy", values)
        np.save(tmp_path / "f.npy", np.asfortranarray(values))
        zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(3, 2, 4))
        with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
            file.create_dataset("x", data=values, chunks=(3, 2, 4))

    def index(size):
        ends = [draw.choice([None, draw.randint(-size, size)]) for _ in range(2)]
        some = [draw.randrange(-size, size) for _ in range(draw.randint(0, 4))]
        return draw.choice([draw.randrange(-size, size), slice(None), slice(*ends, draw.choice([1, 2, -1, -3])), some])

    values, draw = np.arange(5 * 7 * 6).reshape(5, 7, 6), random.Random(0)
    once(write)
    sources = [tmp_path / name for name in ("c.npy", "f.npy", "x.zarr", "x.h5")]
    sources += [torch.from_numpy(values), dask.array.from_array(values, ((1, 4), (2, 2, 3), (6,)))]
    for source in sources * 12:
        region = tuple(map(index, values.shape))
        want = xarray.Variable(DIMS, values)[tuple(np.array(i, int) if type(i) is list else i for i in region)]
        with small(1):
            same(shardwise.load(source, draw.randrange(want.ndim) if want.ndim else None, mesh, region=region), want)


@pytest.mark.mesh(2)
def test_a_chunk_of_dask_is_computed_once(mesh):
    def counted(block):
        reads.append(block.shape)
        return block

    reads, values = [], np.arange(8 * 40 * 40.0).reshape(8, 40, 40)
    chunked = dask.array.from_array(values, (8, 10, 10)).map_blocks(counted, meta=values[:0])
    for source, dim in ((chunked, 1), (xarray.DataArray(chunked, dims=DIMS), "lat")):
        reads.clear()
        with small(1):
            same(shardwise.load(source, dim, mesh), values)
        assert len(reads) == 8


@FORMATS
@pytest.mark.mesh(3, (2, 2))
def test_a_forecast_is_written_step_by_step_and_opens_in_xarray(mesh, tmp_path, suffix):
    want, path = weather(), tmp_path / f"forecast{suffix}"
    want = want.assign_coords(lon=np.arange(5), height=(DIMS[1:], np.ones((7, 5))))
    fields = torch.from_numpy(want.to_array().values)
    for step in (0, 1, 3, 2):
        sizes = [1, 0, 6] if mesh.ndim == 1 and step == 1 else None
        x = shardwise.shard(fields[:, step], 1 if mesh.ndim == 1 else (2, 1), mesh, sizes=sizes)
        coords = {**want.coords, "time": TIMES[step]}
        shardwise.save(path, x, variable=["t2m", "u10"], dims=DIMS, coords=coords, region={"time": step})
        if step == 3:
            with xarray.open_dataset(path) as found:
                assert found.u10[2].isnull().all() and found.time[2].isnull() and found.time[3] == TIMES[3]
            dist.barrier()
    with xarray.open_dataset(path) as found:
        xarray.testing.assert_equal(found, want)
        assert found.lat.units == "degrees_north"
    same(shardwise.load(path, "lat", mesh, variable="u10", region={"time": -1}), want.u10[-1])


@FORMATS
@pytest.mark.mesh(2)
def test_variables_are_added_and_what_does_not_fit_is_refused(mesh, tmp_path, suffix):
    path, lead = tmp_path / f"x{suffix}", np.arange(3) * np.timedelta64(6, "h")
    x = shardwise.shard(torch.randn(7, 5).bfloat16(), 0, mesh)
    shardwise.save(path, x, variable="a", dims=DIMS[1:], coords={"lat": LAT, "lon": list("abcde")})
    shardwise.save(path, x > 0, variable="mask", dims=DIMS[1:])
    shardwise.save(
        path, x, variable="b", dims=("lead", *DIMS[1:]), coords={"lead": lead, "lon": list("abcde")}, region=0
    )
    shardwise.save(path, x[2:5] * 2, variable="b", region={"lead": 1, "lat": slice(2, 5)})
    for value, options, message in [
        (x[1:], {"variable": "a"}, r"the region has shape \(7, 5\)"),
        (x[1:], {"variable": "c", "dims": DIMS[1:]}, r"the region has shape \(7, 5\)"),
        (x, {"variable": "a", "dims": ("y", "x")}, "has the dims"),
        (x, {"variable": "a", "coords": {"lat": -LAT}}, "'lat' has other values"),
        (x, {"variable": "a", "coords": {"time": [3, 4]}}, "the coordinate 'time' needs"),
        (x, {"variable": "c", "region": 0}, "needs the names of its dims"),
        (x, {"variable": ["c", "d"]}, r"2 variable\(s\)"),
        (x, {"dims": DIMS[1:]}, r"it has the variables \['.*', '.*', '.*'\], which a tensor without a name"),
        (x[::2], {"variable": "a", "region": slice(0, 7, 2)}, "without a step"),
        (x, {"variable": "b", "region": dist.get_rank()}, "Pass the same on all ranks"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.save(path, value, **options)
    with xarray.open_dataset(path) as found:
        assert set(found.data_vars) == {"a", "b", "mask"} and found.a.dtype == "f4" and list(found.lon) == list("abcde")
        assert (found.lead == lead).all() and found.b[2].isnull().all()
        for got, want in ((found.a, x), (found.b[0], x), (found.b[1, 2:5], x[2:5] * 2), (found.mask, x > 0)):
            same(want, got)


@pytest.mark.mesh(3)
def test_save_into_a_region_of_an_array(mesh, tmp_path):
    def create():
        np.save(tmp_path / "x.npy", np.zeros((3, 9, 4), "f4"))
        zarr.create_array(tmp_path / "x.zarr", shape=(3, 9, 4), dtype="f4", chunks=(2, 2, 4))

    once(create)
    x, want = torch.randn(6, 4), np.zeros((3, 9, 4), "f4")
    want[1, 1:7] = x
    alone = np.zeros_like(want) if dist.get_rank() == 1 else None
    for target in (tmp_path / "x.npy", zarr.open_array(tmp_path / "x.zarr"), alone):
        with small(1):
            shardwise.save(target, shardwise.shard(x, 0, mesh), region=(1, slice(1, 7)))
    for found in (np.load(tmp_path / "x.npy"), zarr.open_array(tmp_path / "x.zarr")[...], alone):
        assert found is None or (found == want).all()


@FORMATS
@pytest.mark.mesh(2)
def test_a_suffix_alone_chooses_the_format(mesh, tmp_path, suffix):
    def write_npy():
        with path.open("wb") as file:
            np.save(file, np.arange(6.0))

    path = tmp_path / f"p{suffix}"
    once(write_npy)
    same(shardwise.load(path, 0, mesh), np.arange(6.0))
    with pytest.raises(ShardError, match="holds a .npy array"):
        shardwise.save(path, shardwise.ones(6, dim=0, device_mesh=mesh), variable="x")
    for shape in ((5, 3), (4,)):
        x = shardwise.shard(torch.randn(shape), 0, mesh)
        shardwise.save(path, x, coords={"height": 2.0})
        same(shardwise.load(path, 0, mesh), shardwise.full(x))
        with xarray.open_dataset(path) as found:
            same(x, found["data"])
    assert [found.name for found in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.mesh(2)
def test_appending_to_what_xarray_wrote_never_relabels_its_data(mesh, tmp_path, suffix):
    def write():
        found = want.assign(square=(("lat", "y"), np.ones((7, 5))))
        found.to_zarr(path) if suffix == ".zarr" else found.to_netcdf(path, unlimited_dims=["time"])

    want, path, later = weather(), tmp_path / f"x{suffix}", TIMES[-1] + np.timedelta64(6, "h")
    once(write)
    x = shardwise.shard(torch.randn(7, 5), 0, mesh)
    for step, time, options, message in [
        (0, later, {}, "'time' has other values"),
        (4, None, {}, "needs a value for it"),
        (5, later, {}, "Write step 4 next"),
        (4, later + np.timedelta64(1, "m"), {}, "cannot take"),
        (4, cftime.DatetimeNoLeap(2024, 3, 1), {}, "with the calendar"),
        (4, later, {"variable": ["u10", "square"]}, "has the dims"),
    ]:
        value, coords = torch.stack([x, x]) if type(options.get("variable")) is list else x, time and {"time": time}
        with pytest.raises(ShardError, match=message):
            shardwise.save(path, value, region={"time": step}, coords=coords, **{"variable": "u10"} | options)
    with xarray.open_dataset(path) as found:
        xarray.testing.assert_equal(found[["t2m", "u10"]], want)
    dist.barrier()
    shardwise.save(path, x, variable="u10", region={"time": 4}, coords={"time": later})
    with xarray.open_dataset(path) as found:
        assert (found.time == [*TIMES, later]).all()
        same(x, found.u10[4])


@pytest.mark.mesh(2)
def test_h5py_views_with_another_dtype(mesh, tmp_path):
    with h5py.File(tmp_path / f"{dist.get_rank()}.h5", "w") as file:
        same(shardwise.load(file.create_dataset("a", data=np.arange(5)).astype("f4"), 0, mesh), np.arange(5))


@pytest.mark.mesh(2)
def test_the_repr_of_a_lazy_is_equal_on_ranks_that_name_the_same_data(mesh, tmp_path):
    def write():
        for n in range(2):
            weather().drop_vars("time").to_netcdf(tmp_path / f"{n}.nc")
            weather().to_zarr(tmp_path / f"{n}.zarr")

    def samples(n):
        values, path = np.arange(4000.0).reshape(4, 1000), tmp_path / "0.nc"
        long = np.zeros(5000, int)
        long[2500] = n
        sources = [tmp_path / f"{n}.nc", values[n], torch.from_numpy(values)[n], xarray.DataArray(values)[n]]
        sources += [zarr.create_array({}, data=values[n]), {"x": values[n]}, zarr.open(tmp_path / f"{n}.zarr/u10")]
        sources += [dask.array.from_array(values)[n], xarray.DataArray(dask.array.from_array(values))[n]]
        with (
            netCDF4.Dataset(tmp_path / f"{n}.nc") as netcdf,
            h5py.File(tmp_path / f"{n}.nc") as hdf5,
            xarray.open_dataset(path) as unlabelled,
            xarray.open_zarr(tmp_path / "0.zarr") as labelled,
        ):
            lazies = [shardwise.Lazy(source) for source in (*sources, unlabelled.u10[n], labelled.u10[n])]
            lazies += [shardwise.Lazy(file, variable=["t2m"]) for file in (netcdf, hdf5, labelled.isel(time=n))]
            lazies += [shardwise.Lazy(path, region=region) for region in (n, {"time": n}, long, slice(n, 3))]
            return [*map(repr, lazies), repr(shardwise.Lazy(path, variable=["t2m", "u10"][n]))]

    once(write)
    rank = dist.get_rank()
    spelled = shardwise.Lazy([tmp_path / "0.nc", f"{tmp_path}/./0.nc"][rank], region=[1, np.int64(1)][rank])
    dist.all_gather_object(found := [None] * 2, ([*samples(0), repr(spelled)], samples(rank)))
    assert found[0][0] == found[1][0]
    assert [ours for ours, theirs in zip(found[0][1], found[1][1]) if ours == theirs] == []
