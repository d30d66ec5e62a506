"""`load` and `save`, with numpy, h5py and zarr themselves."""

import io
import math
import os
import signal
from contextlib import ExitStack
from itertools import chain
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist
import zarr
from torch.distributed.tensor import Partial
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise._io.files import regions
from shardwise._io.files.formats import npy
from shardwise._io.files.reading import reader
from shardwise._io.files.writing import values as writing
from shardwise.testing import RankError, run
from tests.compare import KINDS, sizes_for, split

pytestmark = pytest.mark.cpu_only  # the references are numpy arrays

MESHES = pytest.mark.mesh(3, (2, 2))
VALUES = np.arange(4 * 7 * 5, dtype=np.float32).reshape(4, 7, 5)
WHOLE = torch.from_numpy(VALUES)


def once(step):
    dist.barrier()
    if dist.get_rank() == 0:
        step()
    dist.barrier()


def small(run_bytes):
    """Have a tiny file take several slabs and blocks, and either way of reading."""
    patches = ExitStack()
    patches.enter_context(patch.object(regions, "SLAB_BYTES", 100))
    patches.enter_context(patch.object(writing, "BLOCK_BYTES", 64))
    patches.enter_context(patch.object(npy, "RUN_BYTES", run_bytes))
    return patches


def dims_for(mesh):
    return [0, 1, 2] if mesh.ndim == 1 else [(0, 2), (2, 1), (None, 1)]


@MESHES
@pytest.mark.parametrize("dtype", ["<f4", ">f8", ">i2", "?", ">c8"])
def test_load_any_order_of_dims_and_bytes(mesh, tmp_path, dtype):
    want = torch.from_numpy(VALUES.astype(np.dtype(dtype).newbyteorder("=")))
    for order in "CF":
        once(lambda order=order: np.save(tmp_path / "x.npy", np.asarray(VALUES, dtype, order)))
        for dim, run_bytes, kind in zip(dims_for(mesh) * 2, [1] * 3 + [4096] * 3, KINDS * 2):
            dims = [dim] if mesh.ndim == 1 else dim
            sizes = {a: sizes_for(VALUES.shape[d], mesh.size(a), kind) for a, d in enumerate(dims) if d is not None}
            with small(run_bytes):
                x = shardwise.load(tmp_path / "x.npy", dim, mesh, sizes=sizes)
            assert all(list(x.piece_sizes(axis)) == given for axis, given in sizes.items())
            assert_close(x.full_tensor(), want, atol=0, rtol=0)


@MESHES
def test_load_arrays(mesh, tmp_path):
    def write():
        np.save(tmp_path / "x.npy", np.asfortranarray(VALUES))
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", data=VALUES.astype(">f4"), chunks=(3, 2, 2), compression="gzip")
        zarr.create_array(tmp_path / "x.zarr", data=VALUES, chunks=(3, 2, 2))

    once(write)
    with h5py.File(tmp_path / "x.h5") as file, small(1):
        for source in (
            np.load(tmp_path / "x.npy", mmap_mode="r"),
            file["x"],
            zarr.open_array(tmp_path / "x.zarr"),
            WHOLE,
        ):
            for dim in dims_for(mesh):
                assert_close(shardwise.load(source, dim, mesh, dtype=torch.float64).full_tensor(), WHOLE.double())


@pytest.mark.mesh(3)
def test_a_rank_reads_its_own_slice_only(mesh):
    class Counting:
        shape, dtype, read = VALUES.shape, VALUES.dtype, 0

        def __getitem__(self, box):
            self.read += VALUES[box].size
            return VALUES[box]

    source = Counting()
    with patch.object(reader, "SAMPLED_LENGTH", 1):  # the ranks also compare a few values of an array without a name
        piece = shardwise.load(source, 1, mesh, sizes=[5, 0, 2]).to_local()
    assert 0 <= source.read - piece.numel() <= 2 * reader.SAMPLED_ROWS


@pytest.mark.mesh(2)
def test_a_bad_file_raises_on_every_rank(mesh, tmp_path):
    def write():
        for name, values in (("good", VALUES), ("cut", VALUES), ("other", VALUES[1:]), ("text", np.array(["a"]))):
            np.save(tmp_path / f"{name}.npy", values)
        os.truncate(tmp_path / "cut.npy", 600)
        (tmp_path / "junk.npy").write_text("not an array")

    once(write)
    for names, message in [
        (["none"] * 2, "none.npy: No such file"),
        (["good", "none"], r"on rank\(s\) \[1\]: No such file"),
        (["cut"] * 2, "cut.npy: it is truncated"),
        (["junk"] * 2, "junk.npy: the magic string"),
        (["text"] * 2, "needs numbers"),
        (["good", "other"], r"rank 1 has torch.float32 \(3, 7, 5\)"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.load(tmp_path / f"{names[dist.get_rank()]}.npy", 0, mesh)


@MESHES
def test_save_one_ordinary_file(mesh, tmp_path):
    tensors = [split(WHOLE, mesh, dim, kind) for dim, kind in zip(dims_for(mesh), KINDS)]
    tensors += [tensors[1].flatten(0, 1), tensors[2].mT.requires_grad_(), tensors[0] > 50, tensors[1][:, :0]]
    tensors += [ShardTensor.from_local(WHOLE, mesh, [Partial()] * mesh.ndim), WHOLE, WHOLE.sum()]
    tensors += [(tensors[1] * 1j).cdouble().conj(), tensors[2].short()]
    for x in tensors:
        want = io.BytesIO()
        np.save(want, shardwise.full(x).contiguous().numpy(force=True))
        for block_bytes in (64, 192, 4096):
            with patch.object(writing, "BLOCK_BYTES", block_bytes):
                shardwise.save(tmp_path / "x.npy", x)
            assert (tmp_path / "x.npy").read_bytes() == want.getvalue()
    dist.barrier()
    assert os.listdir(tmp_path) == ["x.npy"]


@MESHES
def test_no_page_of_a_file_has_two_writers(mesh, tmp_path):
    """On NFS, one machine's copy of such a page would overwrite the other's. Pages have up to 64 KiB."""
    whole, path = torch.arange(5 * 301 * 1001.0).view(5, 301, 1001), tmp_path / "x.npy"
    pwrite = os.pwrite

    def recorded(file, data, offset):
        done = pwrite(file, data[:100_000], offset)  # a write may be short
        pages.update(range(offset >> 16, ((offset + done - 1) >> 16) + 1))
        return done

    for dim, kind in zip(dims_for(mesh), KINDS):
        pages = {0} if dist.get_rank() == 0 else set()  # the header's
        x = split(whole, mesh, dim, kind)
        with patch("os.pwrite", recorded):
            shardwise.save(path, x)
        dist.all_gather_object(everyones := [None] * mesh.size(), sorted(pages))
        assert sorted(chain(*everyones)) == list(range(math.ceil(path.stat().st_size / 2**16)))
        np.testing.assert_array_equal(np.load(path), whole)


@pytest.mark.mesh(2)
def test_save_sends_only_the_blocks_that_pieces_share(mesh, tmp_path):
    for dim, rounds in ((0, 1), (1, 4)):
        x = split(torch.ones(2048, 1024), mesh, dim, "chunk")
        with patch.object(writing, "all_to_all", wraps=writing.all_to_all) as exchange:
            shardwise.save(tmp_path / "x.npy", x)
        assert exchange.call_count == rounds
        assert max(buffer.nbytes for call in exchange.call_args_list for buffer in call.args[:2]) < 1.01 * 2**20


@pytest.mark.mesh(2)
def test_ranks_on_different_machines_share_no_page_or_chunk_of_an_array(mesh, tmp_path):
    def create():
        np.save(tmp_path / "x.npy", np.zeros_like(VALUES))
        for name, chunks in (("fine", (1, 7, 5)), ("coarse", (3, 7, 5))):
            zarr.create_array(tmp_path / name, shape=VALUES.shape, dtype="f4", chunks=chunks)

    once(create)
    arrays = [np.load(tmp_path / "x.npy", "r+"), *(zarr.open_array(tmp_path / name) for name in ("coarse", "fine"))]
    for array, writers in zip(arrays, ([0], [0, 1], [0, 1])):
        with (
            patch("socket.gethostname", return_value=f"node{dist.get_rank()}"),
            patch.object(type(array), "__setitem__", create=True, new=counted(type(array).__setitem__, calls := [])),
        ):
            shardwise.save(array, split(WHOLE, mesh, 0, "chunk"))
        assert bool(calls) == (dist.get_rank() in writers)
        if hasattr(array, "chunks"):  # rank 1 has a row of the first coarse chunk, and hands it over
            dist.all_gather_object(everyones := [None] * 2, [rows for rows, *_ in calls])
            chunks = [{row // array.chunks[0] for rows in own for row in range(4)[rows]} for own in everyones]
            assert not chunks[0] & chunks[1]
        np.testing.assert_array_equal(array[...], VALUES)


def counted(function, calls):
    return lambda *arguments: (calls.append(arguments[1]), function(*arguments))[1]


@pytest.mark.mesh(2)
def test_ranks_that_disagree_on_the_tensor_all_raise_and_write_nothing(mesh, tmp_path):
    rank, path, array = dist.get_rank(), tmp_path / "x.npy", np.zeros(VALUES.shape)
    x = split(WHOLE, mesh, 0, "chunk")
    shardwise.save(path, x)
    partial = ShardTensor.from_local(WHOLE, mesh, [Partial()])
    for other, message in [
        (x.double(), r"rank 0 has torch.float32 .* rank 1 has torch.float64"),
        (x.int(), "rank 1 has torch.int32"),
        (x[:, 1:], r"rank 1 has torch.float32 \(4, 6, 5\)"),
        (split(WHOLE, mesh, 1, "chunk"), "dim 0 cut into .* dim 1 cut into"),
        (shardwise.shard(WHOLE, 0, mesh, sizes=[4, 0]), r"cut into \[2, 2\].* cut into \[4, 0\]"),
        (partial, "a partial sum"),
        (WHOLE, "the same tensor"),
        (x.to(torch.float8_e5m2), r"on rank\(s\) \[1\].*Save x.float\(\)"),
        (None, r"on rank\(s\) \[1\].*got a NoneType"),
        (VALUES, "got a ndarray"),
        (WHOLE.to_sparse(), "dense"),
        (WHOLE.to("meta"), "on meta"),
    ]:
        for target in (path, array, None if rank else array):
            with pytest.raises(ShardError, match=message):
                shardwise.save(target, other if rank else x)
    for other in (array, "a\0b", 3):
        with pytest.raises(ShardError, match="the same path|null byte|neither"):
            shardwise.save(other if rank else path, x)
    with pytest.raises(ShardError, match="the same path or array"):
        shardwise.save(array.astype("f4") if rank else array, x)
    np.testing.assert_array_equal(np.load(path), VALUES)
    assert os.listdir(tmp_path) == ["x.npy"] and not array.any()


@MESHES
def test_save_into_arrays(mesh, tmp_path):
    def create():
        np.save(tmp_path / "x.npy", np.zeros_like(VALUES))
        for name, chunks in (("fine", (1, 1, 1)), ("coarse", (3, 4, 5))):
            zarr.create_array(tmp_path / name, shape=VALUES.shape, dtype="f4", chunks=chunks)
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["flat"] = np.zeros_like(VALUES)
            file.create_dataset("chunked", VALUES.shape, "f4", chunks=(3, 2, 2), compression="gzip")

    once(create)
    x = split(WHOLE, mesh, dims_for(mesh)[1])
    with h5py.File(tmp_path / "x.h5", "r+", locking=False) as file:
        arrays = [np.load(tmp_path / "x.npy", "r+"), *(zarr.open_array(tmp_path / name) for name in ("fine", "coarse"))]
        for array in [*arrays, file["flat"]]:
            shardwise.save(array, x)
            shardwise.save(array, x * 2)
        with pytest.raises(ShardError, match="Open the file on one rank"):
            shardwise.save(file["chunked"], x)
    dist.barrier()
    with ExitStack() as files, small(1):
        owner = dist.get_rank() == 1
        shardwise.save(files.enter_context(h5py.File(tmp_path / "x.h5", "r+"))["chunked"] if owner else None, x * 2)
    dist.barrier()
    with h5py.File(tmp_path / "x.h5") as file:
        for array in (*arrays, file["flat"], file["chunked"]):
            np.testing.assert_array_equal(array[...], VALUES * 2)


@pytest.mark.mesh(2)
def test_a_failed_save_raises_on_all_and_leaves_the_old_file(mesh, tmp_path):
    x, path = split(WHOLE, mesh, 0), tmp_path / "x.npy"
    shardwise.save(path, x)
    with small(1) as patches, pytest.raises(ShardError, match=r"x.npy on rank\(s\) \[1\]: No space left"):
        if dist.get_rank() == 1:
            patches.enter_context(patch("os.pwrite", side_effect=OSError(28, "No space left on device")))
        shardwise.save(path, x * 2)
    for target, value, message in [
        (tmp_path / "none" / "x.npy", x, "No such file"),
        (path, x.to(torch.float8_e5m2), r"Save x.float\(\)"),
        (np.zeros((4, 7)), x, r"it has shape \(4, 7\)"),
        (np.zeros(VALUES.shape, int), x, "Cast the tensor"),
        (torch.zeros(VALUES.shape, dtype=torch.int64), x, "Cast the tensor"),
        (x.clone(), x, "split itself"),
        (tmp_path, x, "not a regular file"),
        (tmp_path / f"{dist.get_rank()}.npy", x, "the same path"),
        (None if dist.get_rank() else path, x, "every rank needs the path"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.save(target, value)
    with patch("os.access", return_value=False), pytest.raises(ShardError, match="read-only"):
        shardwise.save(path, x * 2)
    with pytest.raises(ShardError, match="split already"):
        shardwise.load(x, 0, mesh)
    np.testing.assert_array_equal(np.load(path), VALUES)
    assert os.listdir(tmp_path) == ["x.npy"]


@pytest.mark.mesh(2)
def test_a_failure_without_a_message_is_no_success(mesh, tmp_path):
    x, path = split(WHOLE, mesh, 0), tmp_path / "x.npy"
    shardwise.save(path, x)
    with small(1) as patches, pytest.raises(ShardError, match=r"on rank\(s\) \[1\]: MemoryError"):
        if dist.get_rank() == 1:
            patches.enter_context(patch("os.pwrite", side_effect=MemoryError))
        shardwise.save(path, x * 2)
    np.testing.assert_array_equal(np.load(path), VALUES)


def test_a_killed_save_leaves_the_old_file(tmp_path):
    def killed():
        with patch("os.fsync", lambda file: dist.get_rank() and os.kill(os.getpid(), signal.SIGKILL)):
            shardwise.save(tmp_path / "x.npy", shardwise.ones(VALUES.shape, dim=0))

    np.save(tmp_path / "x.npy", VALUES)
    with pytest.raises(RankError, match="rank 0 raised, rank 1 crashed"):
        run(killed)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), VALUES)
