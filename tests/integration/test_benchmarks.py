"""The benchmarks run, and a peer's failure costs one row and no more."""

import functools
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

from benchmarks.checks import WrongNumbers, expect
from benchmarks.comparison import Figure, Variant, compare
from benchmarks.libraries import DTENSOR, LIBRARIES, PLAIN, SHARDWISE, Failure, pools
from shardwise._testing import RankError


def right():
    return dist.barrier


def wrong():
    expect("gradients", [torch.ones(2)], [torch.ones(2) + dist.get_rank()], 1e-3)
    return dist.barrier


def raising():
    raise NotImplementedError("no such op\nand a long story")


def crashing():
    if dist.get_rank() == 1:
        os._exit(1)
    return dist.barrier


@pytest.mark.parametrize("found", [[1.0, 2.1], [1.0, float("nan")], [[1.0, 2.0]]])
@pytest.mark.parametrize("tolerance", [0.0, 1e-3])
def test_the_check_refuses_other_numbers(found, tolerance):
    wanted = [torch.tensor([1.0, 2.0])]
    expect("values", wanted, wanted, tolerance)
    with pytest.raises(WrongNumbers):
        expect("values", [torch.tensor(found)], wanted, tolerance)


@pytest.mark.slow
def test_a_failing_peer_gets_a_reason_and_the_run_goes_on():
    variants = [Variant("baseline", PLAIN, right), Variant("ours", SHARDWISE, right)]
    variants += [Variant(build.__name__, DTENSOR, build) for build in (wrong, raising, crashing, right)]
    with pools() as run:
        found = compare(run, variants, rounds=2)
    results = {variant.name: result for variant, result in found.results.items()}
    assert results["wrong"] == Failure("gives wrong gradients")
    assert results["raising"] == Failure("raises NotImplementedError: no such op")
    assert results["crashing"] == Failure("crashes")
    assert isinstance(results["right"], Figure)
    assert found.headline("ours")[DTENSOR] == results["right"].ratio


@pytest.mark.slow
def test_a_hanging_peer_is_stopped():
    with pools(peer_timeout=1) as run:
        assert run(DTENSOR, functools.partial(time.sleep, 600)) == Failure("not done after 1 s")


@pytest.mark.slow
def test_wrong_numbers_from_shardwise_end_the_run():
    with pools() as run, pytest.raises(RankError, match="gives wrong gradients"):
        compare(run, [Variant("baseline", PLAIN, right), Variant("ours", SHARDWISE, wrong)], rounds=2)


@pytest.mark.slow
def test_a_quick_run_prints_its_tables_and_draws_the_same_ratios(tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    command = [sys.executable, "-m", "benchmarks", "--quick", "--chart", chart]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("PhysicsNeMo is left out" in done.stdout) == ("PhysicsNeMo" not in LIBRARIES)

    summary = done.stdout.partition("Job and baseline")[2]
    ratios = re.findall(r"\| (\d+\.\d\d) ", summary)
    assert len(ratios) >= 5 * len(LIBRARIES), summary
    texts = {node.text for node in ElementTree.parse(chart).findall(".//{*}text")}
    assert {*ratios, *LIBRARIES} <= texts
