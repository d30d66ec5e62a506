"""The rank's side of a pool: join the process group, then run calls until stopped."""

import faulthandler
import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from cloudpickle import dumps
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

DUMP_STACK = signal.SIGUSR1


@dataclass(frozen=True)
class Launch:
    """What all ranks of one start of a pool share."""

    size: int
    device_type: str
    folder: Path
    environ: dict[str, str]

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack-{rank}.txt"


def rank_mesh(shape: int | tuple[int, ...] | None = None) -> DeviceMesh:
    """On a rank of a pool: a mesh over all its ranks with dims "x", "y", "z", made once per shape."""
    if shape is None:
        shape = dist.get_world_size()
    return _cached_mesh((shape,) if isinstance(shape, int) else tuple(shape))


@functools.cache
def _cached_mesh(shape: tuple[int, ...]) -> DeviceMesh:
    device_type = "cuda" if "nccl" in dist.get_backend() else "cpu"
    return init_device_mesh(device_type, shape, mesh_dim_names=tuple("xyzuvw"[: len(shape)]))


def without_tf32() -> None:
    """For comparisons. With TF32 a GPU rounds float32 products to 10 bits, and differently for each shape."""
    torch.backends.cuda.matmul.allow_tf32 = False
    # Importing torch's operator database forbids assigning to cuDNN's flags.
    torch.backends.cudnn.set_flags(_allow_tf32=False, _fp32_precision=None)  # type: ignore[no-untyped-call]


def serve(rank: int, launch: Launch, connection: Connection) -> None:
    """Answer each call with `(True, pickled result)` or `(False, traceback)`."""
    threading.Thread(target=_exit_with_parent, args=(launch.folder,), daemon=True).start()
    # Ctrl-C reaches the whole process group; the parent alone acts on it, by stopping the ranks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A forked rank has the fork server's environment, which may be out of date.
    os.environ.clear()
    os.environ.update(launch.environ)
    torch.set_num_threads(1)

    with launch.stack_file(rank).open("w") as stack_file:
        faulthandler.enable(stack_file)
        faulthandler.register(DUMP_STACK, stack_file)
        while True:
            try:
                sys.path[:], call = connection.recv()
            except EOFError:
                _exit_with_parent(launch.folder)
            connection.send(_answer(call))


def join_group(launch: Launch) -> None:
    """The first call on every rank, so that a failure to start is reported like any other."""
    rank = int(multiprocessing.current_process().name.removeprefix("rank-"))
    backend = "gloo"
    if launch.device_type == "cuda":
        torch.cuda.set_device(rank)
        os.environ["LOCAL_RANK"] = str(rank)  # torch 2.16 binds NCCL by this, and the parent may have its own
        backend = "cpu:gloo,cuda:nccl"
    store = dist.FileStore(str(launch.folder / "store"), launch.size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=launch.size)


def _answer(call: bytes) -> tuple[bool, bytes | str]:
    try:
        return True, dumps(pickle.loads(call)())
    except BaseException:  # Test frameworks signal failure with exceptions outside Exception.
        return False, traceback.format_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _exit_with_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None, "a rank is always started by a pool"
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
