"""Joining the jobs of torchrun, srun and mpirun, choosing a backend, and how a rank exits. All on loopback."""

import json
import os
import pty
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardwise import ShardError
from shardwise._runtime import joining
from shardwise._runtime.joining import RankDevice, choose_backend
from shardwise._runtime.launch import LOOPBACK, PORTS, Launch, first_host, launch_of

pytestmark = pytest.mark.cpu_only
slow = pytest.mark.slow

PATIENCE = 200
"""Seconds until a process counts as hung, on a busy machine."""

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
BATCH = {"SLURM_JOB_ID": "71", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "gpu[01-04]"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_NAMESPACE": "prterun-head-812@1",
    "PMIX_RANK": "1",
}
ADDRESS = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("gpu[01-04,07],x", "gpu01"),
        ("x,gpu[01-04,07]", "x"),
        ("gpu[09,11-12]", "gpu09"),
        ("rack[2-3]-node[008-011]-ib,y[1-2]", "rack2-node008-ib"),
        ("a-1.example,a-2.example", "a-1.example"),
    ],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("environ", "place"),
    [
        ({}, (0, 1, 0, "")),
        ({"LOCAL_RANK": "2"}, (0, 1, 2, "")),
        (TORCHRUN, (5, 8, 1, "head")),
        (STEP | OPEN_MPI | TORCHRUN, (5, 8, 1, "head")),
        ({"RANK": "6", "WORLD_SIZE": "8"} | ADDRESS, (6, 8, 6, "head")),
        (STEP, (3, 4, 1, "gpu03")),
        (STEP | {"WORLD_SIZE": "4", "PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4, 1, "gpu03")),
        (STEP | {"SLURM_STEP_NODELIST": "gpu03"}, (3, 4, 1, LOOPBACK)),
        (STEP | {"MASTER_ADDR": "head"}, (3, 4, 1, "head")),
        (STEP | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1, 0, "")),
        (BATCH, (0, 1, 0, "")),
        (BATCH | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "16"}, (0, 1, 0, "")),
        (OPEN_MPI, (1, 2, 1, LOOPBACK)),
        (STEP | OPEN_MPI, (1, 2, 1, LOOPBACK)),
        (OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "4", "MASTER_ADDR": "head"}, (1, 4, 1, "head")),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, (0, 1, 0, "")),
    ],
)
def test_the_innermost_launcher_counts(environ, place):
    assert launch_of(environ)[:4] == place


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("has_terminal", "in_own_group", "size"),
    [(True, True, 1), (True, False, 4), (False, True, 4)],
    ids=["python in the shell of srun --pty", "srun --pty python", "srun python in that shell"],
)
def test_the_port_of_a_pseudo_terminal_may_be_inherited(has_terminal, in_own_group, size):
    """The sessions and process groups are set up as slurmstepd and an interactive shell do it."""
    task, terminal = pty.fork() if has_terminal else (os.fork(), None)
    if not task:
        status = 99
        try:
            if not has_terminal:
                os.setsid()
            if in_own_group and (command := os.fork()):
                status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
            else:
                if in_own_group:
                    os.setpgid(0, 0)
                status = launch_of(STEP | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}).size
        finally:
            os._exit(status)
    found = os.waitstatus_to_exitcode(os.waitpid(task, 0)[1])
    if has_terminal:
        os.close(terminal)
    assert found == size


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_notebook_in_the_shell_of_srun_is_one_rank():
    """Jupyter starts a kernel in a session of its own, which has no terminal."""
    kernel = "import os; from shardwise._runtime.launch import launch_of; exit(10 + launch_of(os.environ).size)"
    server = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], start_new_session=True))"
    environ = clean_environment() | STEP | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}
    shell, terminal = pty.fork()
    if not shell:
        status = 99
        try:
            command = [sys.executable, "-c", server, sys.executable, "-c", kernel]
            status = subprocess.call(command, env=environ, preexec_fn=os.setpgrp, stderr=subprocess.DEVNULL)
        finally:
            os._exit(status)
    found = os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
    os.close(terminal)
    assert found == 10 + 1


def test_jobs_and_steps_have_their_own_ports_unless_one_is_given():
    steps = [STEP | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(n)} for job in range(900, 1000) for n in range(20)]
    ports = {launch_of(step).port for step in steps}
    assert len(ports) == len(steps) and ports <= set(PORTS)
    assert launch_of(STEP).port == launch_of(STEP | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}).port
    assert launch_of(OPEN_MPI).port != launch_of(OPEN_MPI | {"PMIX_NAMESPACE": "prterun-head-813@1"}).port
    assert launch_of(STEP | ADDRESS).port == launch_of(OPEN_MPI | ADDRESS).port == 1234


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "4"}, "no address.*set MASTER_ADDR.*-x NAME"),
        ({name: value for name, value in STEP.items() if "NODELIST" not in name}, "srun.*no address"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR.*MASTER_PORT"),
        (STEP | {"SLURM_STEP_NODELIST": "gpu[01-"}, "cannot read SLURM's node list"),
        (TORCHRUN | {"RANK": "8"}, "rank 8 of 8"),
        (TORCHRUN | {"MASTER_PORT": "http"}, "whole number in MASTER_PORT"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2 says"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "PMI_SIZE=2 says that this process is one of several"),
        (STEP | {"PMI_RANK": "0", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "2"}, "PMI_SIZE=8"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK=1"),
    ],
)
def test_a_job_that_cannot_be_joined_says_why(environ, message):
    with pytest.raises(ShardError, match=message):
        launch_of(environ)


def test_a_first_process_that_may_have_peers_warns():
    with pytest.warns(UserWarning, match="PALS_RANKID.*one rank"):
        assert launch_of({"PALS_RANKID": "0"}) == Launch()


def test_a_node_without_an_address_is_named():
    with (
        patch.dict(os.environ, STEP, clear=True),
        patch.object(socket, "getaddrinfo", side_effect=socket.gaierror("unknown")),
        patch.object(dist, "rendezvous", side_effect=AssertionError("this would connect")),
        pytest.raises(ShardError, match="no address for 'gpu03'.*MASTER_ADDR"),
    ):
        joining.join(launch_of(os.environ), "cpu", None)


def gpus(*names):
    return [RankDevice(name[0], "cuda", name[1:]) for name in names]


def test_nccl_is_chosen_unless_two_ranks_share_a_gpu():
    assert choose_backend([RankDevice("a", "cpu")] * 2) == ("gloo", "")
    for devices in (gpus("a0"), gpus("a0", "a1"), gpus("a0", "b0")):
        assert choose_backend(devices) == ("cpu:gloo,cuda:nccl", "")
    backend, warning = choose_backend(gpus("a0", "b0", "b1", "b0"))
    assert backend == "gloo" and "Ranks 1 and 3 share a GPU on b" in warning
    with pytest.raises(ShardError, match=r"rank 1 on cpu \(host b\)"):
        choose_backend([*gpus("a0"), RankDevice("b", "cpu")])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("visible", "local_rank", "index", "shared"), [("AB", 1, 1, False), ("B", 1, 0, False), ("ZB", 2, 0, True)]
)
def test_a_rank_takes_a_gpu_that_it_sees(visible, local_rank, index, shared):
    """Its peer has the GPU "Z"."""
    store = dist.HashStore()
    store.set("device/1", json.dumps([socket.gethostname(), "cuda", "Z"]))
    with (
        patch.object(torch.cuda, "device_count", return_value=len(visible)),
        patch.object(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=visible[i])),
        patch.object(torch.accelerator, "set_device_index") as chosen,
        patch.object(joining, "_store_of", return_value=store),
        patch.object(joining, "destroy_world_at_exit"),
        patch.object(dist, "init_process_group") as joined,
        pytest.warns(UserWarning, match="share a GPU") if shared else ExitStack(),
    ):
        joining.join(Launch(0, 2, local_rank), "cuda", None)
    assert chosen.call_args.args == (index,)
    assert joined.call_args.args == ("gloo" if shared else "cpu:gloo,cuda:nccl",)


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def clean_environment():
    launchers = ("SLURM_", "OMPI_", "PMI", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    return {name: value for name, value in os.environ.items() if not name.startswith(launchers)} | {
        "GLOO_SOCKET_IFNAME": "lo"
    }


@contextmanager
def tasks(script, folder, variables=None):
    """Two processes as srun starts them. Nothing stops one when the other fails."""
    (folder / "script.py").write_text(script)
    step = STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost,127.0.0.[2-3]"}
    step |= {"MASTER_PORT": str(free_port())} if variables is None else variables
    environs = [clean_environment() | step | {"SLURM_PROCID": str(i), "SLURM_LOCALID": "0"} for i in range(2)]
    command = [sys.executable, str(folder / "script.py"), str(folder)]
    processes = [subprocess.Popen(command, env=environ) for environ in environs]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


SUM = """
import os, pathlib, sys, torch, shardwise
mesh = shardwise.init()
x = shardwise.shard(torch.arange(5.0), 0)
found = [os.environ["RANK"], os.environ["LOCAL_RANK"], len(x.to_local()), x.sum().item()]
pathlib.Path(sys.argv[1], f"{mesh.get_rank()}.txt").write_text(" ".join(map(str, found)))
"""


def results_in(folder):
    return [path.read_text() for path in sorted(folder.glob("*.txt"))]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed (Debian: openmpi-bin)")
def test_mpirun_makes_one_job(tmp_path):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", str(PATIENCE), "-n", "2"]
    subprocess.run(["mpirun", *options, sys.executable, "-c", SUM, tmp_path], env=clean_environment(), check=True)
    assert results_in(tmp_path) == ["0 0 3 10.0", "1 1 2 10.0"]


@pytest.mark.slow
def test_slurms_variables_make_one_job(tmp_path):
    with tasks(SUM, tmp_path, {"SLURM_JOB_ID": str(os.getpid())}) as processes:
        assert [process.wait(PATIENCE) for process in processes] == [0, 0]
    assert results_in(tmp_path) == ["0 0 3 10.0", "1 0 2 10.0"]


@slow
def test_torchrun_under_srun_can_make_its_world_twice(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"{SUM}\ntorch.distributed.destroy_process_group()\n{SUM}")
    address = ["--master-addr", LOOPBACK, "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2", script, tmp_path]
    subprocess.run(command, env=clean_environment() | STEP, check=True, timeout=PATIENCE)
    assert results_in(tmp_path) == ["0 0 3 10.0", "1 1 2 10.0"]


LEAVES_EARLY = """
import pathlib, sys, time, torch, torch.distributed as dist, shardwise
from shardwise import collectives
from torch.distributed.device_mesh import init_device_mesh
folder = pathlib.Path(sys.argv[1])

def gathers():
    return [collectives.all_gather(torch.ones(n), 0, mesh, sizes="equal") for n in (2, 2, 1 << 18, 1 << 18)]

def main():
    [y.tolist() for y in gathers()]
    if dist.get_rank():
        while not (folder / "go").exists():
            time.sleep(0.05)
        assert all(y.eq(1).all() for y in gathers())
    else:
        kept = gathers()[::2]
        dist.destroy_process_group = lambda: (folder / "destroyed").touch()
        (folder / "leaving").touch()
        {ending}

{start}
main()
"""
INIT = "mesh = shardwise.init()"
BY_HAND = """import os
os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))"""


@pytest.mark.parametrize(
    ("start", "ending", "status"),
    [
        pytest.param(INIT, "sys.exit(3)", 3, id="sys.exit"),
        pytest.param(INIT, "raise SystemExit(3)", 3, marks=slow, id="SystemExit"),
        pytest.param(INIT, "1 / 0", 1, marks=slow, id="exception"),
        pytest.param(BY_HAND, "sys.exit(3)", 3, marks=slow, id="without_init"),
    ],
)
@pytest.mark.slow
def test_a_failed_rank_exits_without_its_peers_and_its_exchanges(start, ending, status, tmp_path):
    with tasks(LEAVES_EARLY.format(start=start, ending=ending), tmp_path) as (first, second):
        assert first.wait(PATIENCE) == status
        assert (tmp_path / "leaving").exists() and second.poll() is None
        assert not (tmp_path / "destroyed").exists(), "on NCCL, that would wait for the peer"


@pytest.mark.parametrize("ending", ["sys.exit(0)", *(pytest.param(e, marks=slow) for e in ("pass", "exit()"))])
@pytest.mark.slow
def test_a_rank_that_succeeds_finishes_its_exchanges(ending, tmp_path):
    with tasks(LEAVES_EARLY.format(start=INIT, ending=ending), tmp_path) as processes:
        while not (tmp_path / "leaving").exists():
            assert processes[0].poll() is None
            time.sleep(0.05)
        with pytest.raises(subprocess.TimeoutExpired):
            processes[0].wait(2)
        (tmp_path / "go").touch()
        assert [process.wait(PATIENCE) for process in processes] == [0, 0]


@slow
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit()", 0), ("1 / 0", 1)])
def test_only_a_rank_that_succeeds_destroys_the_group(ending, status):
    """On NCCL that waits for the peers, and for the CUDA graphs, of which this has a fake one."""
    script = f"""
import sys, shardwise, torch, torch.distributed as dist
shardwise.init()
torch.cuda.is_initialized = lambda: True
torch.cuda.CUDAGraph = type("CUDAGraph", (), {{"reset": lambda _: print("released")}})
graph = torch.cuda.CUDAGraph()
dist.destroy_process_group = lambda destroy=dist.destroy_process_group: (destroy(), print("destroyed"))
{ending}"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=clean_environment())
    assert (done.returncode, done.stdout) == (status, "" if status else "released\ndestroyed\n")


CHILDREN = """
import os, pathlib, sys, torch, shardwise
from shardwise import collectives

def load(_):
    try:
        shardwise.load(torch.ones(4).numpy(), 0)
    except shardwise.ShardError as error:
        print(error, file=open(f"{sys.argv[1]}/{os.environ['RANK']}.txt", "a"))
    shardwise.init()

if __name__ == "__main__":
    mesh = shardwise.init()
    under_way = collectives.all_gather(torch.ones(1 << 18), 0, mesh, sizes="equal")
    if (child := os.fork()) == 0:
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    try:
        next(iter(torch.utils.data.DataLoader([0], collate_fn=load, num_workers=1, multiprocessing_context="spawn")))
    except shardwise.ShardError as error:
        assert "init was called in a child" in str(error)
        assert under_way.sum() == 1 << 19 and shardwise.ones(3, dim=0).sum() == 3
    else:
        sys.exit(1)
"""


@slow
def test_a_child_neither_joins_the_job_nor_ends_it(tmp_path):
    with tasks(CHILDREN, tmp_path) as processes:
        assert [process.wait(2 * PATIENCE) for process in processes] == [0, 0]
    assert ["DataLoader worker, it is no rank" in text for text in results_in(tmp_path)] == [True, True]
