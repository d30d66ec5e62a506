"""A save that is killed, or meets a full disk or a limit on file sizes, leaves old data, new data or a clear error.

Each interrupted save runs in a forked process, on a copy of a file. Real ranks then load and repeat it.
"""

import ctypes
import os
import resource
import shutil
import signal
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import dask.array
import h5netcdf  # noqa: F401 (so that no forked process has to import it)
import h5py
import netCDF4
import numpy as np
import pytest
import torch
import torch.distributed as dist
import xarray
import zarr

import shardwise
from shardwise import ShardError
from shardwise._io.files import crash_safety
from shardwise._io.files.writing import values as writing
from shardwise.testing import RankError, run
from tests.io.test_datasets import same
from tests.io.test_files import once
from tests.io.test_stored_values import KINDS, write

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")]

TIMES = np.datetime64("2024-01-01", "ns") + np.arange(3) * np.timedelta64(6, "h")
OLD = np.random.default_rng(0).random((2, 4, 5000), "f4")
NEW = np.random.default_rng(1).random((2, 4, 5000), "f4")
DIMS = "time", "y", "x"
SAVES = {  # the values, the options, and the variable with its values afterwards
    "append": (NEW[0], {"variable": "v", "region": 2, "coords": {"time": TIMES[2]}}, np.concatenate([OLD, NEW[:1]])),
    "overwrite": (NEW[1], {"variable": "v", "region": 1}, np.stack([OLD[0], NEW[1]])),
    "add": (NEW, {"variable": "w", "dims": DIMS, "attrs": {"units": "K"}}, NEW),
    "replace": (NEW[0], {}, NEW[0]),
}
QUICK = {("append", "4.nc"), ("append", "3.nc"), ("append", "3.zarr"), ("overwrite", "x.h5"), ("overwrite", "x.npy")}
CASES = [
    pytest.param((action, kind), id=f"{action}-{kind}", marks=() if (action, kind) in QUICK else pytest.mark.slow)
    for action in SAVES
    for kind in (*KINDS, "latest.h5", "x.npy")
    if kind != "x.npy" or action in ("overwrite", "replace")
]
FAILED, UNAVAILABLE = 3, 4


def create(path, action):
    name = "data" if action == "replace" else "v"
    path.parent.mkdir()
    if path.suffix == ".npy":
        np.save(path, OLD)
    elif path.stem == "latest":  # such a file says in its header that a writer has it open
        with h5py.File(path, "w", libver="latest") as file:
            file.create_dataset(name, data=OLD, chunks=(2, 1, 5000), maxshape=(None, 4, 5000), compression="gzip")
            for dim, label in zip(file[name].dims, DIMS):
                dim.label = label
    else:
        dataset = xarray.Dataset({name: (DIMS, OLD)}, {"time": TIMES[:2]})
        dataset[name].encoding["chunks"] = (2, 1, 5000)  # in Zarr, two steps share a chunk
        write(dataset, path)


def save(path, action, cut=lambda x: x):
    values, options, _ = SAVES[action]
    options = {name: value for name, value in options.items() if name == "region" or path.suffix != ".npy"}
    shardwise.save(path, cut(torch.from_numpy(values)), **options)


def forked(step):
    """The exit status of a process that does `step`, or minus the signal that has ended it."""
    if not (child := os.fork()):
        status = 1
        try:
            torch.set_num_threads(1)
            signal.alarm(100)
            status = step() or 0
        except ShardError as error:
            status = FAILED if "No space left" in str(error) or "too large" in str(error) else 1
            print(error, flush=True)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed(path, action, number):
    """SIGKILL before the change to the file system that has this number."""

    def change(*_):
        if next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(function):
        return lambda *arguments: (change(), function(*arguments))[1]

    changes, events = count(), ("os.rename", "os.remove", "os.rmdir", "os.link")
    sys.addaudithook(lambda event, _: event in events and change())
    os.fsync, os.pwrite = counted(os.fsync), counted(os.pwrite)
    save(path, action)


def limited(path, action, number, *, fatal):
    """As `ulimit -f` does. Python ignores its signal, which otherwise kills a process in the middle of a write."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    start = path.stat().st_size if path.is_file() and number else 0
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (start + 10 + 1000 * number**3,) * 2)
    save(path, action)


def on_a_full_disk(path, action, number):
    """On a small tmpfs, which only this process sees."""
    libc, disk, ids = ctypes.CDLL(None), path.parent.with_suffix(".disk"), (os.getuid(), os.getgid())
    disk.mkdir()
    try:
        assert libc.unshare(0x10000000 | 0x20000) == 0  # CLONE_NEWUSER | CLONE_NEWNS
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {ids[0]} 1"), ("gid_map", f"0 {ids[1]} 1")):
            Path("/proc/self", name).write_text(text)
        assert libc.mount(b"none", bytes(disk), b"tmpfs", 0, b"size=4m") == 0
    except (AssertionError, AttributeError, OSError):
        return UNAVAILABLE
    shutil.copytree(path.parent, disk / "files")
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 4096 * number**2))
    try:
        save(disk / "files" / path.name, action)
    finally:
        shutil.rmtree(path.parent)
        shutil.copytree(disk / "files", path.parent)


INTERRUPTIONS = {
    "kill": (killed, -signal.SIGKILL),
    "ulimit": (partial(limited, fatal=False), FAILED),
    "ulimit-signal": (partial(limited, fatal=True), -signal.SIGXFSZ),
    "full": (on_a_full_disk, FAILED),
}


@pytest.fixture(params=CASES)
def case(request):
    return request.param


@pytest.fixture(params=["kill", "ulimit", pytest.param("ulimit-signal", marks=pytest.mark.slow), "full"])
def remains(request, case, tmp_path):
    """What is left of a file by saves that get further and further, up to one that ends well."""
    (action, kind), (interrupt, expected), paths = case, INTERRUPTIONS[request.param], []
    create(tmp_path / "old" / kind, action)
    for number in count(0, 1 if case not in QUICK or request.param == "kill" else 3):
        paths.append(shutil.copytree(tmp_path / "old", tmp_path / str(number)) / kind)
        status = forked(partial(interrupt, paths[-1], action, number))
        if status == UNAVAILABLE:
            pytest.skip("this system lets no process mount a tmpfs of its own")
        assert status in (0, expected, *[FAILED] * (request.param == "ulimit-signal"))
        if not status:
            assert len(paths) > 1
            return paths


@pytest.mark.mesh(2, timeout=300)
def test_an_interrupted_save_leaves_old_data_or_says_that_it_is_incomplete(mesh, case, remains):
    def values(path, **options):
        return shardwise.load(path, -1, mesh, **options).full_tensor().numpy()

    (action, kind), want = case, SAVES[case[0]][2]
    is_named = action != "replace" and kind != "x.npy"
    old, new = ({"variable": name} if is_named else {} for name in ("v", SAVES[action][1].get("variable")))
    for path in remains:
        if action != "replace":
            kept = slice(1 if action == "overwrite" else 2)
            np.testing.assert_array_equal(values(path, **old, region=kept), OLD[kept])
        try:
            found = values(path, **new)
        except ShardError as error:
            assert path != remains[-1]
            assert (action == "add" and "no variable 'w'" in str(error)) or "it is incomplete" in str(error)
            assert kind not in ("4.nc", "x.h5", "latest.h5") or "incomplete" not in str(error)
        else:
            assert np.array_equal(found, want) or (np.array_equal(found, OLD) and path != remains[-1])
        if action == "append" and kind != "latest.h5":
            once(lambda: np.testing.assert_array_equal(xarray.load_dataset(path).v[:2], OLD))  # noqa: B023
        save(path, action, lambda x: shardwise.shard(x, -2, mesh))
        np.testing.assert_array_equal(values(path, **new), want)
        if action == "append" and kind != "latest.h5":
            once(lambda: np.testing.assert_array_equal(xarray.load_dataset(path).time, TIMES))  # noqa: B023


@pytest.mark.parametrize("kind", ["memmap", "view", "zarr", "fsspec", "h5py", "netCDF4"])
@pytest.mark.mesh(2)
def test_a_failed_save_into_an_open_array_is_incomplete_until_it_is_made_up(mesh, tmp_path, kind):
    def create():
        np.save(tmp_path / "x.npy", OLD)
        zarr.create_array(tmp_path / "x.zarr", data=OLD, chunks=(1, 1, 5000))
        xarray.Dataset({"v": (DIMS, OLD)}).to_netcdf(tmp_path / "x.nc")

    def into_array(x, **options):
        if kind in ("h5py", "netCDF4") and dist.get_rank():
            shardwise.save(None, x, **options)
        elif kind in ("h5py", "netCDF4"):
            with (h5py.File if kind == "h5py" else netCDF4.Dataset)(path, "r+") as file:
                shardwise.save(file["v"], x, **options)
        elif kind in ("memmap", "view"):
            shardwise.save(np.load(path, "r+")[: 2 if kind == "memmap" else 1], x, **options)
        else:
            store = (
                zarr.storage.FsspecStore.from_url(f"file://{path}", {"auto_mkdir": True}) if kind == "fsspec" else path
            )
            shardwise.save(zarr.open_array(store), x, **options)

    once(create)
    path = tmp_path / {"memmap": "x.npy", "view": "x.npy", "zarr": "x.zarr", "fsspec": "x.zarr"}.get(kind, "x.nc")
    x = shardwise.shard(torch.from_numpy(NEW[0]), 0, mesh)
    with patch("shardwise._io.files.writing.values._flush", side_effect=OSError(5, "Input/output error")):  # noqa: SIM117
        with pytest.raises(ShardError, match="Input/output error"):
            into_array(x, region=0)
    dist.barrier()
    if kind != "view":
        same(shardwise.load(path, 0, mesh, region=1), OLD[1])
    if kind in ("zarr", "netCDF4"):
        lazies = [dask.array.from_zarr(str(path))] if kind == "zarr" else []
        with ExitStack() as files:
            for chunks in () if lazies else (None, {}):
                lazies += [files.enter_context(xarray.open_dataset(path, chunks=chunks)).v[:, 1:]]
            for lazy in lazies:
                with pytest.raises(ShardError, match="it is incomplete"):
                    shardwise.load(lazy, 0, mesh)
        dist.barrier()
    for rows in (slice(1, 3), slice(0, 1), slice(3, 4)):
        with pytest.raises(ShardError, match="it is incomplete"):
            shardwise.load(path, 0, mesh, region=0)
        into_array(x[rows] * 2, region=(0, rows))
        dist.barrier()
    same(shardwise.load(path, 0, mesh), [NEW[0] * 2, OLD[1]])
    assert not [mark for mark in tmp_path.rglob("*.json") if "incomplete" in mark.parent.name]


@pytest.mark.parametrize("library", [h5py.File, netCDF4.Dataset])
def test_an_open_file_that_cannot_grow_is_refused_before_it_is_damaged(tmp_path, library):
    def step():
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 1000,) * 2)
        with library(path, "r+") as file:
            shardwise.save(file["w"], torch.from_numpy(NEW))

    create(path := tmp_path / "old" / "4.nc", "add")
    with netCDF4.Dataset(path, "r+") as file:
        file.createVariable("w", "f4", (file.createDimension("member", 2), "y", "x"))
    assert forked(step) == FAILED
    np.testing.assert_array_equal(xarray.load_dataset(path).v, OLD)


def test_a_classic_file_is_put_back_if_a_record_does_not_fit_after_all(tmp_path):
    """A quota, or another job that fills the disk, does not show in the free space beforehand."""

    def step():
        with patch("shardwise._io.files.formats.netcdf.check_disk_space"):
            limited(path, "append", 3, fatal=False)

    create(path := tmp_path / "old" / "3.nc", "append")
    old = path.read_bytes()
    assert forked(step) == FAILED
    assert path.read_bytes() == old


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
@pytest.mark.mesh(2)
def test_an_append_writes_its_own_bytes_and_a_few_pages(mesh, tmp_path, suffix):
    path, x, written = tmp_path / f"x{suffix}", shardwise.randn(100_000, dim=0, device_mesh=mesh), []
    for step in range(12):
        with patch.object(crash_safety, "write_all", wraps=crash_safety.write_all) as spy:
            shardwise.save(path, x, variable="v", dims=("time", "x"), region=step, coords={"time": step})
        written.append(sum(len(call.args[1]) for call in spy.call_args_list))
    assert dist.get_rank() or x.nbytes < written[-1] < x.nbytes + 12 * crash_safety.PAGE_BYTES
    with h5py.File(path) if dist.get_rank() else open(os.devnull), pytest.raises(ShardError, match="it is open"):
        shardwise.save(path, x, variable="v", region=0)


@pytest.mark.parametrize("kind", [pytest.param("4.nc", marks=pytest.mark.slow), "3.zarr"])
def test_the_first_rank_raises_if_another_is_killed_in_an_append(tmp_path, kind):
    def job():
        def slabs(*arguments):
            if dist.get_rank():
                os.kill(os.getpid(), signal.SIGKILL)
            return whole(*arguments)

        whole = writing._slabs
        with patch.object(writing, "_slabs", slabs):
            save(path, "append", lambda x: shardwise.shard(x, 0))

    create(path := tmp_path / "old" / kind, "append")
    with pytest.raises(RankError, match="rank 0 raised, rank 1 crashed"):
        run(job)
    np.testing.assert_array_equal(xarray.load_dataset(path).v, OLD)
