"""Reads this process's place in its job from the variables that its launcher has set. Nothing here connects."""

import re
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardwise._errors import ShardError

Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
PORTS = range(20_000, 32_007)
"""A job's port is one of these. They lie below those of outgoing connections, and their number is a prime."""

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""SLURM gives numbers from here on to a batch script and to salloc's shell."""
_OTHER_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE")
_OTHER_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
_BY_HAND = "Set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each process, or use torchrun."


class Launch(NamedTuple):
    """A process's place in its job. The defaults describe a job of one rank."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """The rank among those on this machine."""
    address: str = ""
    """With `port`, this is where rank 0 or torchrun hosts the job's store."""
    port: int = 0

    def variables(self) -> dict[str, str]:
        """Return the environment variables that torchrun would have set."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
        return dict(zip(names, map(str, self), strict=True))


def launch_of(environ: Environment) -> Launch:
    """Return this process's place by its innermost launcher, since srun may have started torchrun or mpirun."""
    if environ.get("RANK") and environ.get("WORLD_SIZE"):
        launch = Launch(_number(environ, "RANK"), _number(environ, "WORLD_SIZE"), _local_rank(environ))
        return _with_address(environ, "RANK and WORLD_SIZE", launch)
    if "OMPI_COMM_WORLD_SIZE" in environ:
        return _from_open_mpi(environ)
    # MPICH's and Intel's mpiexec set this, and within SLURM they leave the variables of a step that is not ours.
    if _is_slurm_step(environ) and "MPI_LOCALNRANKS" not in environ:
        return _from_slurm(environ)
    _refuse_other_launchers(environ)
    return Launch(local_rank=_local_rank(environ))


def first_host(nodes: str) -> str:
    """Return the first name in a node list of SLURM's, such as `gpu01` for `gpu[01-04,07],x`."""
    first = re.match(r"(?:[^\s,\[\]]|\[\d+(?:[-,]\d+)*\])+(?=,|$)", nodes.strip())
    if first is None:
        raise ShardError(f"init cannot read SLURM's node list {nodes!r}. Set MASTER_ADDR to the node of task 0.")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", first.group())


def _local_rank(environ: Environment) -> int:
    return next((_number(environ, name) for name in ("LOCAL_RANK", "RANK") if environ.get(name)), 0)


def _from_open_mpi(environ: Environment) -> Launch:
    rank, size, local, local_size = (
        _number(environ, f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid")
    port = PORTS[zlib.crc32(job.encode()) % len(PORTS)] if job else 0
    return _with_address(environ, "mpirun", Launch(rank, size, local, LOOPBACK if local_size == size else "", port))


def _is_slurm_step(environ: Environment) -> bool:
    """Whether srun has started this process as one task of a step.

    A batch script has SLURM_NTASKS and SLURM_PROCID too, although it is one process. So has `srun --pty bash`.
    """
    if "SLURM_PROCID" not in environ or ("SLURM_PTY_PORT" in environ and _is_typed_at_a_prompt()):
        return False
    if "SLURM_STEP_ID" in environ or "SLURM_STEPID" in environ:
        return 0 <= _number(environ, "SLURM_STEP_ID", "SLURM_STEPID") < _FIRST_SPECIAL_STEP
    return "SLURM_STEP_NUM_TASKS" in environ


def _is_typed_at_a_prompt() -> bool:
    """Whether an interactive shell has started this process, or one that led to it.

    The shell of `srun --pty` hands SLURM_PTY_PORT on to every `srun` inside it, so the variables cannot tell. But SLURM
    gives a terminal only to the first task of `srun --pty`, which leads its session and its process group. Only an
    interactive shell then puts each command into another process group. A command such as Jupyter starts its children
    without a terminal, so the ancestors within the step count too. Those of a task end at SLURM's daemon.
    """
    process = Path("/proc/self")
    with suppress(OSError):
        while True:
            status = (process / "stat").read_bytes().rpartition(b")")[2]  # the command's name comes before
            parent, group, session, terminal = map(int, status.split()[1:5])
            if terminal and group != session:
                return True
            process = Path(f"/proc/{parent}")
            if b"SLURM_PTY_PORT=" not in (process / "environ").read_bytes():
                break
    return False


def _from_slurm(environ: Environment) -> Launch:
    rank, size = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    local = _number(environ, "SLURM_LOCALID", "SLURM_PROCID")
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    address, port = "", 0
    if nodes and not environ.get("MASTER_ADDR"):
        address = LOOPBACK if first_host(nodes) == nodes else first_host(nodes)
    if "SLURM_JOB_ID" in environ:
        # Jobs that share a node have ids close together, and so have the steps of one job.
        step = int(environ.get("SLURM_STEP_ID", environ.get("SLURM_STEPID", 0)))
        port = PORTS[(_number(environ, "SLURM_JOB_ID") + 7919 * step) % len(PORTS)]
    return _with_address(environ, "srun", Launch(rank, size, local, address, port))


def _with_address(environ: Environment, source: str, launch: Launch) -> Launch:
    """Check `launch`, and return it with the address and port that the user has set in place of derived ones."""
    if not 0 <= launch.rank < launch.size:
        raise ShardError(f"By {source}, this is rank {launch.rank} of {launch.size}. Ranks count from 0.")
    if launch.size == 1:
        return Launch(local_rank=launch.local_rank)
    address = environ.get("MASTER_ADDR") or launch.address
    port = _number(environ, "MASTER_PORT") if environ.get("MASTER_PORT") else launch.port
    fixes = ["MASTER_ADDR to the host name of rank 0"] * (not address) + ["MASTER_PORT to a free port"] * (not port)
    if fixes:
        hint = " mpirun passes a variable on with `-x NAME=VALUE`." if source == "mpirun" else ""
        raise ShardError(
            f"By {source}, this is rank {launch.rank} of {launch.size}, but init can find no address at which to meet "
            f"the others. On all ranks, set {', and '.join(fixes)}.{hint}"
        )
    return launch._replace(address=address, port=port)


def _refuse_other_launchers(environ: Environment) -> None:
    """Raise under a launcher that `init` does not know, each of whose processes would run the whole job alone."""
    sizes = [name for name in (*_OTHER_SIZES, "WORLD_SIZE") if environ.get(name)]
    ranks = [name for name in _OTHER_RANKS if environ.get(name)]
    signs = [name for name in sizes if environ[name] != "1"]
    signs += [name for name in (*ranks, "SLURM_PROCID") if environ.get(name, "0") != "0"]
    if signs:
        raise ShardError(
            f"{signs[0]}={environ[signs[0]]} says that this process is one of several, but init joins only the jobs of "
            f"torchrun, srun and Open MPI's mpirun. {_BY_HAND} To run it alone, set RANK=0 and WORLD_SIZE=1."
        )
    if ranks and not sizes:
        message = f"{ranks[0]} is set by a launcher that init does not know, so this is a job of one rank. {_BY_HAND}"
        warnings.warn(message, stacklevel=4)


def _number(environ: Environment, *names: str) -> int:
    """Return the value of the first of these variables that is set."""
    name = next((name for name in names if name in environ), names[0])
    try:
        return int(environ[name])
    except (KeyError, ValueError):
        raise ShardError(f"init needs a whole number in {name}, but it is {environ.get(name, 'not set')!r}.") from None
