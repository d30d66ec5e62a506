"""Surface and pressure-level variables as the channels of one tensor, read and written against xarray."""

from unittest.mock import patch

import numpy as np
import pytest
import xarray

import shardwise
from shardwise import DataLoader, Lazy, ShardError
from shardwise._io.files.reading import reader
from tests.io.test_datasets import DIMS, FORMATS, same, weather
from tests.io.test_files import once

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:Consolidated metadata")]

NAMES = ["z", "t2m", "soil", "u10", "q"]


def with_levels():
    """`q` has its levels last, `soil` has levels of its own, and `land` has no time."""
    random, found = np.random.default_rng(0), weather()
    found = found.assign_coords(level=("level", [850, 500, 250], {"units": "hPa"}), depth=[0.1, 1.0], lon=np.arange(5))
    sizes = dict(found.sizes)
    for name, dims in {
        "z": ("time", "level", "lat", "lon"),
        "q": (*DIMS, "level"),
        "soil": ("time", "depth", "lat", "lon"),
        "land": DIMS[1:],
    }.items():
        found[name] = dims, random.random([sizes[dim] for dim in dims], "f4"), {"units": f"of {name}"}
    return found


def stacked(data, names):
    shared = [dim for dim in DIMS if dim in data.sizes]
    shape = [data.sizes[dim] for dim in shared]
    return np.concatenate([data[name].transpose(..., *shared).values.reshape(-1, *shape) for name in names])


@pytest.mark.mesh(3)
def test_load(mesh, tmp_path):
    want, path = with_levels(), tmp_path / "x.nc"
    once(lambda: want.to_netcdf(path))
    for source, names, region in [
        (path, [*NAMES, "land"], {"time": 2}),
        (want, NAMES, {"time": [3, 0], "level": [2, 0]}),
        (path, NAMES, {"level": 1, "lat": slice(5, 7)}),
    ]:
        for dim in "lat", "variable":
            x = shardwise.load(source, dim, mesh, variable=names, region=region)
            same(x, stacked(want.isel(region), names))
    same(shardwise.load(path, "lon", mesh, variable=NAMES, region=1), stacked(want.isel(time=1), NAMES))
    assert shardwise.load(path, "lat", mesh, variable=["z", "z"], region=0).shape == (2, 3, 7, 5)

    with patch.object(reader, "_values_in", wraps=reader._values_in) as read:
        x = shardwise.load(path, "lat", mesh, variable=["t2m", "z"], region=0, sizes=[5, 0, 2])
    assert [box[-2].stop - box[-2].start for (_, box), _ in read.call_args_list] == [x.to_local().shape[1]] * 2

    for options, message in [
        ({"variable": ["land", "z"]}, "cannot be stacked"),
        ({"variable": ["soil", "z"], "region": 0}, "cannot be stacked"),
        ({"variable": ["land", "t2m"], "region": 0}, "Name the dims"),
        ({"variable": NAMES, "region": {"height": 0}}, r"names \['height'\]"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.load(path, 0, mesh, **options)


@pytest.mark.mesh(3)
def test_loader(mesh, tmp_path):
    want, path = with_levels(), tmp_path / "x.nc"
    once(lambda: want.to_netcdf(path))
    samples = [Lazy(path, variable=NAMES, region={"time": time, "level": [0, 2]}) for time in range(2)]
    for dim in "lat", "batch":
        (batch,) = DataLoader(samples, dim, mesh, batch_size=2)
        same(batch, [stacked(want.isel(time=time, level=[0, 2]), NAMES) for time in range(2)])
    samples[1] = Lazy(path, variable=NAMES, region={"time": 0})
    with pytest.raises(ShardError, match="cannot be stacked"):
        next(iter(DataLoader(samples, "lat", mesh, batch_size=2)))


@FORMATS
@pytest.mark.mesh(3)
def test_save_gives_the_variables_back(mesh, tmp_path, suffix):
    names, path = [*NAMES, "land"], tmp_path / f"forecast{suffix}"
    want = with_levels()[names].isel(time=[0, 2]).assign_coords(height=("level", [1.5, 5.5, 10.0]))
    dims, attrs = ({name: getattr(want[name], kind) for name in names} for kind in ("dims", "attrs"))

    def save(x, step, **options):
        coords = {**want.coords, "time": want.time.values[step]}
        shardwise.save(path, x, **{"variable": names, "coords": coords, "region": {"time": step}} | options)

    x, y = (
        shardwise.load(want, dim, mesh, variable=names, region={"time": step})
        for step, dim in enumerate(["lat", "variable"])
    )
    for options, message in [
        ({"dims": DIMS}, "give each one's dims in a dict"),
        ({"dims": dims, "coords": {}}, "number of levels along 'level' is not known"),
        ({"dims": dims, "region": 0}, "must name them"),
        ({"dims": {"z": dims["z"]}}, "'t2m' needs the names of its dims"),
        ({"dims": dims | {"u10": ("time", "lon", "lat")}}, "cannot share channels"),
    ]:
        with pytest.raises(ShardError, match=message):
            save(x, 0, **options)
        assert not path.exists()
    save(x, 0, dims=dims, attrs=attrs)
    with pytest.raises(ShardError, match="numbers of levels are {'z': 3, 't2m': 1, 'soil': 2"):
        save(y[1:], 1)
    save(y, 1)  # the file knows the dims by now
    with xarray.open_dataset(path, engine={".zarr": "zarr", ".h5": "h5netcdf"}.get(suffix)) as found:
        xarray.testing.assert_equal(found, want)
        assert (found.z.units, found.level.units) == ("of z", "hPa")
