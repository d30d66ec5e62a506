"""Each trainer under torchrun, as two replicas of two ranks, against the library's own classes in one process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]
INEXACT = ("accelerate_resumed",)
"""Accelerate itself does not resume this exactly, since a scheduler counts processes. So it is compared with one
process that resumes from the same checkpoint."""


def run(command):
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-20000:]


def results_of(script, folder, world, names):
    """Each job's results on each rank."""
    launcher, ranks = ([*TORCHRUN, str(world)], "2") if world > 1 else ([], "0")
    run([sys.executable, *launcher, "-m", f"tests.trainers.{script}", folder, ranks, *names])
    return {name: [torch.load(folder / f"{name}-{world}-{rank}.pt") for rank in range(world)] for name in names}


def compare(name, found, want):
    tolerance = 2e-2 if name.endswith("bf16") else 2e-4
    for own in found:
        assert own["split"] and not own["warnings"], name
        assert own["counts"] == want["counts"], name
        for curve, wanted in zip(own["curves"], want["curves"], strict=True):
            # A resumed job has only its own steps.
            assert len(curve) == len(wanted) or (name.endswith("resumed") and 3 * len(curve) > len(wanted)), name
            assert curve == pytest.approx(wanted[-len(curve) :], rel=tolerance), name
        assert own["metrics"] == pytest.approx(want["metrics"], abs=tolerance), name
        assert (own["weights"] - want["weights"]).norm() < tolerance * want["weights"].norm(), name
        assert_close(own["weights"], found[0]["weights"], atol=0, rtol=0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("script", "names", "resumed"),
    [
        ("with_accelerate", "trainer accelerate uneven_ends", ""),
        slow("with_accelerate", "trainer_lora_bf16 accelerate_bf16", "trainer trainer_fsdp accelerate accelerate_fsdp"),
        slow(
            "with_lightning",
            "lightning_bf16 fabric_bf16",
            "lightning lightning_loader lightning_fsdp fabric fabric_fsdp",
        ),
    ],
    ids=["accelerate", "accelerate-all", "lightning-all"],
)
def test_twenty_steps_match_one_process(tmp_path, script, names, resumed):
    names, resumed = [*names.split(), *resumed.split()], [f"{name}_resumed" for name in resumed.split()]
    want = results_of(script, tmp_path, 1, names)
    found = results_of(script, tmp_path, 4, names)
    if resumed:  # on another number of ranks
        found |= results_of(script, tmp_path, 2, resumed)
    if inexact := [name for name in resumed if name in INEXACT]:
        want |= results_of(script, tmp_path, 1, inexact)
    for name, own in found.items():
        without_fsdp = name.replace("_fsdp", "")
        compare(name, own, want[without_fsdp if without_fsdp in INEXACT else name.removesuffix("_resumed")][0])


@pytest.mark.parametrize(
    ("world", "jobs"),
    [
        (2, "lightning fabric,bf16 accelerate no_sync transformers"),
        slow(2, "lightning,bf16 lightning,manual fabric accelerate,bf16 transformers,bf16"),
        slow(4, "lightning lightning,manual fabric accelerate no_sync transformers lightning,bf16 accelerate,bf16"),
        slow(4, "lightning,fsdp fabric,fsdp accelerate,fsdp transformers,fsdp"),
    ],
    ids=["one replica", "one replica-others", "two replicas", "two replicas-fsdp"],
)
def test_gradients_are_held_and_sent_once(world, jobs):
    run([sys.executable, *TORCHRUN, str(world), "-m", "tests.trainers.gradients", *jobs.split()])


@pytest.mark.parametrize("kinds", ["shuffled stream", slow("two cycled torch workers")])
def test_lightning_resumes_with_the_next_sample(tmp_path, kinds):
    run([sys.executable, "-m", "tests.trainers.resuming_lightning", tmp_path, *kinds.split()])


@pytest.mark.slow
def test_lightnings_default_strategy_is_caught(tmp_path):
    for own in results_of("with_lightning", tmp_path, 2, ["unaided"])["unaided"]:
        assert "different data" in own["error"] and "shardwise.integrations" in own["error"]


def test_importing_shardwise_imports_none_of_the_libraries():
    libraries = (
        "accelerate diffusers h5py lightning monai netCDF4 torch_geometric torchmetrics transformers xarray zarr"
    )
    code = f"import sys, shardwise; print(sorted(set(sys.modules) & set({libraries.split()})))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
