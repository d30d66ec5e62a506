"""Each recipe prints the same loss under plain python as under torchrun, and its files open without shardwise."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import xarray

from tests.integration.test_docs import ROOT, TORCHRUN

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

RECIPES = ROOT / "examples/recipes"
ON_TWO = [*TORCHRUN, "--standalone", "--nproc-per-node", "2"]


def printed(folder, *command, **variables):
    folder.mkdir()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 1200}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, **options)
    assert done.returncode == 0 and not re.search("(Gather|Scaling)Warning", done.stdout), done.stdout
    return done.stdout


def loss_in(text):
    return float(re.findall(r"loss (\d+\.\d{4})", text)[-1])


def alone_and_split(folder, name, *args, tolerance=2e-4):
    alone = printed(folder / "alone", sys.executable, RECIPES / name, *args)
    split = printed(folder / "split", *ON_TWO, RECIPES / name, *args)
    assert loss_in(split) == pytest.approx(loss_in(alone), abs=tolerance)
    return alone, split


@pytest.mark.libraries
def test_weather(tmp_path):
    alone_and_split(tmp_path, "weather.py")
    alone, split = (xarray.open_zarr(tmp_path / name / "forecast.zarr") for name in ("alone", "split"))
    assert split.t2m.shape == (4, 91, 180) and str(split.time.values[0]).startswith("2024-01-05T06")
    assert split.z.dims == ("time", "level", "lat", "lon") and split.level.values.tolist() == [850, 500, 250]
    assert (split.t2m.units, split.z.units, split.level.units) == ("K", "m2 s-2", "hPa")
    assert 250 < split.t2m.mean() < 300 and (split.z.mean(["time", "lat", "lon"]).diff("level") > 0).all()
    xarray.testing.assert_allclose(alone.drop_vars("z"), split.drop_vars("z"), atol=0.05)
    xarray.testing.assert_allclose(alone.z, split.z, rtol=2e-4)


def test_finetune(tmp_path):
    from transformers import AutoModelForCausalLM

    alone, split = alone_and_split(tmp_path, "finetune.py", "--tokens", "256", "--tile", "100", "--steps", "2")
    assert re.search("The text goes on.*", alone)[0] in split
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "split/finetuned").config.model_type == "llama"


@pytest.mark.libraries
def test_segmentation(tmp_path):
    alone_and_split(tmp_path, "segmentation.py", "--epochs", "1", tolerance=5e-3)


@pytest.mark.libraries
def test_healda(tmp_path):
    _, split = alone_and_split(tmp_path, "healda.py")
    assert int(re.search(r"(\d+) collectives", split)[1]) <= 60


SRUN = """#!/bin/sh
shift
export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
export SLURM_STEP_NODELIST=127.0.0.1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


@pytest.mark.libraries
def test_the_slurm_script_with_two_tasks_on_this_machine(tmp_path):
    """SLURM is not at hand, so a script sets its variables."""
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = os.pathsep.join(map(str, (tmp_path, Path(sys.executable).parent, os.environ["PATH"])))
    printed(tmp_path / "job", RECIPES / "slurm.sh", RECIPES / "weather.py", PATH=path)
    assert xarray.open_zarr(tmp_path / "job/forecast.zarr").t2m.encoding["chunks"] == (1, 46, 180)
