"""`load` and `save` with arrays that are packed, masked, lazy or temporary, from the libraries that make them."""

import warnings
from contextlib import ExitStack, chdir, contextmanager

import dask.array
import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import torch
import torch.distributed as dist
import xarray
import zarr
from scipy.io import netcdf_file
from torch.testing import assert_close

import shardwise
from shardwise import ShardError
from tests.compare import split
from tests.io.test_files import once, small

pytestmark = pytest.mark.cpu_only  # the references are numpy arrays

RAW = np.arange(6 * 4, dtype="i2").reshape(6, 4) + 5
RAW[5, 1] = -32767
KELVIN = np.where(RAW == -32767, np.nan, RAW * 0.25 + 270)
PACKED = {"scale_factor": 0.25, "add_offset": 270.0}
SIZES = [[2, 2, 2], [0, 5, 1], [6, 0, 0]]
"""The masked element is on one rank only, and some ranks read nothing."""


def write_netcdf(path, variables, format="NETCDF3_CLASSIC", **options):
    def write():
        with netCDF4.Dataset(path, "w", format=format) as file:
            dims = [file.createDimension(name, n) for name, n in zip("yx", RAW.shape)]
            for name, (values, fill, attributes) in variables.items():
                variable = file.createVariable(name, values.dtype, dims, fill_value=fill, **options)
                variable[...] = values
                variable.setncatts(attributes)

    once(write)
    return path


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "load|save")
        yield


def check_load(source, want, mesh, **options):
    """Dtypes are compared too."""
    for sizes in SIZES:
        with small(1):
            x = shardwise.load(source, 0, mesh, sizes=sizes, **options)
        assert_close(x.to_local(), torch.from_numpy(want).split(sizes)[dist.get_rank()], equal_nan=True, atol=0, rtol=0)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_load_packed_and_masked_variables(mesh, tmp_path, format):
    plain, single = abs(RAW), {name: np.float32(value) for name, value in PACKED.items()}
    holes = np.where(RAW < 0, np.nan, RAW).astype("f4")
    octets = (np.arange(24).reshape(6, 4) + 120).astype("u1")
    cases = {
        "era5": (RAW, -32767, PACKED, KELVIN),
        "single": (RAW, -32767, single, KELVIN.astype("f4")),
        "missing": (RAW.astype("f4"), None, {"missing_value": np.float32(-32767)}, holes),
        "counts": (RAW, -32767, {}, holes),
        "wide": (RAW.astype("i4"), -32767, {}, holes.astype("f8")),
        "range": (plain, None, {"valid_range": np.array([0, 100], "i2")}, holes),
        "labels": (plain, -1, {}, plain),
        "unsigned": (octets.view("i1"), None, {"_Unsigned": "true"}, octets),
    }
    options = {"chunksizes": (4, 3), "compression": "zlib"} if format == "NETCDF4" else {}
    path = write_netcdf(tmp_path / "x.nc", {name: case[:3] for name, case in cases.items()}, format, **options)
    with netCDF4.Dataset(path) as file, no_warning():
        assert shardwise.load(file["era5"], 0, mesh).full_tensor()[0, 0] == 271.25
        for always_mask in (True, False):
            file.set_always_mask(always_mask)
            for name, case in cases.items():
                check_load(file[name], case[3], mesh)
        check_load(file["era5"], KELVIN.astype("f2"), mesh, dtype=torch.float16)
        check_load(file["labels"], plain.astype("i8"), mesh, dtype=torch.int64)
        with pytest.raises(ShardError, match=r"on rank\(s\) \[2\]: it has masked elements"):
            shardwise.load(file["counts"], 0, mesh, dtype=torch.int64)
        file.set_auto_maskandscale(dist.get_rank() == 1)
        with pytest.raises(ShardError, match="come as torch.float64 and torch.int16"):
            shardwise.load(file["era5"], 0, mesh)
        file.set_auto_maskandscale(False)
        check_load(file["era5"], RAW, mesh)
    for chunks in (None, {"y": 4}):
        with xarray.open_dataset(path, chunks=chunks) as file, no_warning():
            for name in ("era5", "counts", "unsigned"):
                check_load(file[name], cases[name][3], mesh)


@pytest.mark.mesh(3)
def test_load_masked_arrays(mesh, tmp_path):
    path = write_netcdf(tmp_path / "x.nc", {"t": (RAW, -32767, PACKED)})
    with netcdf_file(path, maskandscale=True, mmap=False) as file, no_warning():
        check_load(file.variables["t"], KELVIN, mesh)
    for dtype, result in (("?", "f4"), ("u1", "f4"), (">i8", "f8"), ("f2", "f2"), ("c8", "c8")):
        masked = np.ma.array(RAW.astype(dtype), mask=RAW < 0)
        for source in (masked, dask.array.from_array(masked, (4, 3), asarray=False)):
            check_load(source, masked.astype(result).filled(np.nan), mesh)
    assert shardwise.load(np.ma.array(1.0, mask=True), None, mesh).isnan()
    large = RAW.astype("i8")
    large[0, 0] = 2**53 + 1
    check_load(np.ma.array(large, mask=False), large, mesh)
    with pytest.raises(ShardError, match="would round"):
        shardwise.load(np.ma.array(large, mask=RAW < 0), 0, mesh)


@pytest.mark.mesh(3)
def test_load_a_packed_variable_without_records(mesh, tmp_path):
    with netCDF4.Dataset(tmp_path / f"{dist.get_rank()}.nc", "w") as file:
        variable = file.createVariable("t", "i2", [file.createDimension("time", None)])
        variable.setncatts(PACKED)
        assert shardwise.load(variable, 0, mesh).dtype == torch.float64


@pytest.mark.mesh(3)
def test_load_decodes_what_the_library_does_not(mesh, tmp_path):
    variables = {"t": (RAW, -32767, PACKED), "holes": (RAW, -32767, {}), "full": (RAW, -1, {})}
    old, new = write_netcdf(tmp_path / "3.nc", variables), write_netcdf(tmp_path / "4.nc", variables, "NETCDF4")
    stored = {
        name: zarr.create_array({}, data=values, attributes={"_FillValue": fill, **attributes})
        for name, (values, fill, attributes) in variables.items()
    }
    with (
        h5py.File(new) as hdf5,
        h5netcdf.File(new) as h5netcdfs,
        netcdf_file(old, mmap=False) as scipys,
        xarray.open_dataset(old, mask_and_scale=False) as undecoded,
    ):
        for file in (hdf5, h5netcdfs.variables, scipys.variables, stored):
            check_load(file["t"], KELVIN, mesh)
            check_load(file["holes"], np.where(RAW < 0, np.nan, RAW).astype("f4"), mesh)
            check_load(file["full"], RAW, mesh)
        check_load(undecoded["t"], RAW, mesh)


def on_one_rank(files, opener):
    return files.enter_context(opener()).variables["t"] if dist.get_rank() == 1 else None


@pytest.mark.mesh(3)
@pytest.mark.parametrize("library", ["NETCDF3_CLASSIC", "NETCDF4", "scipy"])
@pytest.mark.parametrize("packed", [False, True])
def test_save_into_netcdf(mesh, tmp_path, library, packed):
    def opener(path):
        return netcdf_file(path, "a", maskandscale=True) if library == "scipy" else netCDF4.Dataset(path, "r+")

    variables = {"t": (RAW * 0, -32767, PACKED) if packed else (np.zeros(RAW.shape), None, {})}
    format = "NETCDF3_CLASSIC" if library == "scipy" else library
    # A file each, since HDF5 locks one that is open for writing.
    paths = [write_netcdf(tmp_path / f"{rank}.nc", variables, format) for rank in range(3)]
    x = shardwise.shard(torch.from_numpy(KELVIN), 0, mesh, sizes=SIZES[1])
    with opener(paths[dist.get_rank()]) as file, pytest.raises(ShardError, match="Open the file on one rank"):
        shardwise.save(file.variables["t"], x)
    with ExitStack() as files, small(1), no_warning():
        variable = on_one_rank(files, lambda: opener(paths[1]))
        for wrong in (1e5, np.inf, 270 - 32767 / 4) if packed else ():
            with pytest.raises(ShardError, match=r"on rank\(s\) \[2\]: it is packed as .* reads back as"):
                shardwise.save(variable, x.nan_to_num(wrong))
        shardwise.save(variable, x + 0.1 * packed)
    dist.barrier()
    with netCDF4.Dataset(paths[1]) as file:
        np.testing.assert_array_equal(file["t"][...].filled(np.nan), KELVIN)


@pytest.mark.mesh(3)
def test_save_refuses_what_would_not_reach_the_file(mesh, tmp_path):
    path = write_netcdf(tmp_path / "x.nc", {"t": (np.zeros(RAW.shape), None, {})})
    x = shardwise.shard(torch.from_numpy(KELVIN), 0, mesh)
    with xarray.open_dataset(path) as lazy, xarray.open_dataset(path, chunks={}) as chunked:
        for array in (lazy["t"], lazy["t"].variable, chunked["t"], chunked["t"].data):
            for target in (array, None if dist.get_rank() else array):
                with pytest.raises(ShardError, match="it is lazy"):
                    shardwise.save(target, x)


@pytest.mark.mesh(3, (2, 2))
def test_an_array_of_which_each_rank_has_its_own_gets_the_whole_tensor(mesh, tmp_path):
    class Custom:
        shape, dtype, values = RAW.shape, KELVIN.dtype, np.zeros(RAW.shape)

        def __setitem__(self, box, values):
            self.values[box] = values

    rank, zeros = dist.get_rank(), np.zeros(RAW.shape)
    x = split(torch.from_numpy(KELVIN), mesh, 0 if mesh.ndim == 1 else (0, 1))
    once(lambda: np.save(tmp_path / "x.npy", np.zeros((4, *RAW.shape))))
    with h5py.File(tmp_path / f"{rank}.h5", "w") as file, small(1):
        for array in (
            zeros.copy(),
            torch.zeros(RAW.shape),
            xarray.DataArray(zeros.copy()),
            Custom(),
            zarr.create_array({}, data=zeros),
            zarr.create_array(tmp_path / f"{rank}.zarr", data=zeros, chunks=(1, 1)),
            np.memmap(tmp_path / f"{rank}.raw", float, "w+", shape=RAW.shape),
            np.load(tmp_path / "x.npy", "c")[0],
            np.load(tmp_path / "x.npy", "r+")[rank],
            file.create_dataset("x", data=zeros),
        ):
            shardwise.save(array, x)
            np.testing.assert_array_equal(array.values if isinstance(array, Custom) else array[...], KELVIN)
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.mesh(2)
def test_one_path_on_the_disks_of_two_machines(mesh, tmp_path):
    """Each rank has a working directory of its own, in which the same relative path names another file."""
    (own := tmp_path / str(dist.get_rank())).mkdir()
    x = shardwise.shard(torch.from_numpy(KELVIN), 0, mesh)
    with chdir(own):
        shardwise.save(array := zarr.create_array("x.zarr", data=KELVIN * 0, chunks=(3, 4)), x)
        np.testing.assert_array_equal(array[...], KELVIN)


@pytest.mark.mesh(2)
@pytest.mark.new_ranks
def test_save_refuses_a_temporary_target(mesh, tmp_path):
    """A failed compilation leaves Dynamo's frame hook on for good, and `save` then knows only NumPy's temporaries."""
    own, values = tmp_path / str(dist.get_rank()), np.zeros((6, 4))
    x = shardwise.ones(4, dim=0, device_mesh=mesh)
    path = write_netcdf(tmp_path / "x.nc", {"t": (values, None, {})})
    once(lambda: np.save(tmp_path / "x.npy", values))
    stored, tensor, labelled = zarr.create_array(own, data=values), torch.zeros(6, 4), xarray.DataArray(values)
    with h5py.File(own / "x.h5", "w") as hdf5, netCDF4.Dataset(path) as netcdf:
        hdf5["x"] = values
        for copy in (
            lambda: stored[3],
            lambda: stored[:][3],
            lambda: hdf5["x"][3],
            lambda: netcdf["t"][3],
            lambda: values[[3, 2, 1, 0], 0],
            lambda: values.astype("f4")[3],
            lambda: tensor.double()[3],
            lambda: labelled[[3, 2, 1, 0], 0],
            lambda: np.load(tmp_path / "x.npy")[3],
            lambda: np.load(tmp_path / "x.npy", "c")[3],
            lambda: torch.from_numpy(stored[3]),
            lambda: tensor.double().numpy()[3],
        ):
            with pytest.raises(ShardError, match="temporary array"):
                shardwise.save(copy(), x)
        with pytest.raises(ShardError, match=r"on rank\(s\) \[0\]: it is a temporary array"):
            shardwise.save(None if dist.get_rank() else stored[3], x)
    named, shared = stored[3], torch.from_numpy(values)
    for view in (
        lambda: named,
        lambda: values[3],
        lambda: np.ma.array(values)[3],
        lambda: labelled[3],
        lambda: tensor[3],
        lambda: tensor.detach()[3],
        lambda: tensor.numpy()[3],
        lambda: shared[3],
        lambda: np.load(tmp_path / "x.npy", "r+")[3],
        lambda: np.asarray(np.load(tmp_path / "x.npy", "r+"))[3],
    ):
        view()[...] = 0
        dist.barrier()
        with no_warning():
            shardwise.save(view(), x)
        assert (view() == 1).all()
        dist.barrier()


@pytest.mark.mesh(2)
def test_save_refuses_a_copy_of_a_stored_array_after_a_failed_compilation(mesh, tmp_path):
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: (torch._dynamo.graph_break(), x), backend="eager", fullgraph=True)(torch.ones(1))
    own, values = tmp_path / str(dist.get_rank()), np.zeros((6, 4))
    x, stored = shardwise.ones(4, dim=0, device_mesh=mesh), zarr.create_array(own, data=values)
    with h5py.File(own / "x.h5", "w") as hdf5:
        hdf5["x"] = values
        for copy in (lambda: stored[3], lambda: stored[:][3], lambda: hdf5["x"][3]):
            with pytest.raises(ShardError, match="temporary array"):
                shardwise.save(copy(), x)
    named = stored[3]
    for view in (lambda: named, lambda: values[3]):
        shardwise.save(view(), x)
        assert (view() == 1).all()


@pytest.mark.mesh(2)
def test_an_array_that_is_read_only_is_refused_and_still_loads(mesh, tmp_path):
    def create():
        np.save(tmp_path / "x.npy", KELVIN)
        zarr.create_array(tmp_path / "x.zarr", data=KELVIN)

    once(create)
    path = write_netcdf(tmp_path / "x.nc", {"t": (KELVIN, None, {})}, "NETCDF4")
    x, mapped = shardwise.ones(RAW.shape, dim=0, device_mesh=mesh), np.load(tmp_path / "x.npy", "r")
    with h5py.File(path) as hdf5, netCDF4.Dataset(path) as netcdf:
        stored = zarr.open_array(tmp_path / "x.zarr", mode="r")
        for array in (mapped, xarray.DataArray(mapped), stored, hdf5["t"], netcdf["t"]):
            with pytest.raises(ShardError, match="read.only|HDF error"):
                shardwise.save(None if dist.get_rank() else array, x)
            np.testing.assert_array_equal(shardwise.load(array, 0, mesh).full_tensor(), KELVIN)
