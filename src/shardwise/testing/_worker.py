"""This is the rank's side of a pool: it joins the process group, and then runs calls until it is stopped."""

import faulthandler
import io
import multiprocessing.util
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist

from shardwise._torch.dispatcher import pickle_op

DUMP_STACK = signal.SIGUSR1
STOP = b"stop"
"""Sent in place of a call, this asks an idle rank to exit."""

_device_type = "cpu"


def pickled_by_value(value: Any) -> bytes:
    """Pickle with cloudpickle, which is the only way for lambdas and a script's own definitions to reach a rank."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) is MethodType and _is_apply(value):  # by value, it would take our patch of it along
                return getattr, (value.__self__, "apply")
            reduced = pickle_op(value)
            return super().reducer_override(value) if reduced is NotImplemented else reduced

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def _is_apply(method: MethodType) -> bool:
    owner = method.__self__
    return method.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


@dataclass(frozen=True)
class PoolSettings:
    """These are the settings that all ranks of one start of a pool share."""

    size: int
    device_type: str
    backend: str
    dumps: Callable[[Any], bytes]
    folder: Path
    environ: dict[str, str]

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack-{rank}.txt"


def rank_device() -> str:
    """Return the type of device that this rank's pool runs on, or "cpu" outside a pool."""
    return _device_type


def without_tf32() -> None:
    """Turn TF32 off for a comparison. It rounds float32 products to 10 bits, and differently for each shape."""
    torch.backends.cuda.matmul.allow_tf32 = False
    # Importing torch's operator database forbids assigning to cuDNN's flags.
    torch.backends.cudnn.set_flags(_allow_tf32=False, _fp32_precision=None)


def serve(rank: int, launch: PoolSettings, connection: Connection) -> None:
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
            if call == STOP:
                _stop()
            connection.send(_answer(call, launch))


def join_group(launch: PoolSettings) -> None:
    """Join the process group. This is each rank's first call, so that a failure is reported like any other."""
    global _device_type
    rank = int(multiprocessing.current_process().name.removeprefix("rank-"))
    _device_type = launch.device_type
    if launch.device_type == "cuda":
        index = rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        torch.cuda.init()
        os.environ["LOCAL_RANK"] = str(index)  # torch 2.16 binds NCCL by this, and the parent may have its own
        if launch.size > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU of one host. As hosts apart, they talk through sockets on loopback.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
    # With "gloo" alone, a mesh of GPUs would make itself a group on NCCL.
    backend = f"cpu:gloo,cuda:{launch.backend}" if launch.device_type == "cuda" else "gloo"
    store = dist.FileStore(str(launch.folder / "store"), launch.size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=launch.size)


def _answer(call: bytes, launch: PoolSettings) -> tuple[bool, bytes | str]:
    try:
        return True, launch.dumps(pickle.loads(call)())
    except BaseException:  # Test frameworks signal failure with exceptions outside Exception.
        return False, traceback.format_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _stop() -> None:
    """Release this rank's named semaphores, and exit without the interpreter's slow shutdown.

    The compiler's progress bar makes such a semaphore. If the rank were just killed, Python would warn of a leak.
    """
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    os._exit(0)


def _exit_with_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None, "a rank is always started by a pool"
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
