"""The benchmarks run, and a peer's failure costs one row and no more."""

import functools
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate

import shardwise
from benchmarks import steps
from benchmarks.checks import WrongNumbers, expect, expect_gradients
from benchmarks.comparison import Figure, Variant, compare
from benchmarks.harness import Ratio
from benchmarks.kernels import Kernel, kernels_of
from benchmarks.libraries import DTENSOR, LIBRARIES, PLAIN, SHARDWISE, Failure, pools
from benchmarks.network import count_collectives, with_late_messages
from benchmarks.stock_models import Model, image, mean_square
from shardwise import collectives
from shardwise.testing._pool import RankError
from tests.helpers.counting import among_fake_ranks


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


def test_a_ratio_is_printed_as_its_median_and_range():
    ratio = Ratio.of([4, 1, 2])
    assert str(ratio) == "2.00 (1.00-4.00)"
    assert str(Ratio.mean([ratio, ratio.times(4)])) == "4.00 (2.00-8.00)"


class WithoutHalo(nn.Conv2d):
    def forward(self, x):
        return torch.cat([nn.Conv2d.forward(self, half) for half in x.chunk(2, 2)], 2)


@pytest.mark.parametrize("precision", steps.PRECISIONS, ids=lambda precision: precision.name)
def test_the_check_of_gradients_notices_a_missing_halo(precision):
    def gradients(convolution, precision):
        def build(_):
            return nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.ReLU(), convolution(8, 8, 3, padding=1))

        return steps.Job.of(Model("torch", build, image, 2, mean_square, 0, 0), 64, precision).gradients()

    exact = gradients(nn.Conv2d, steps.FLOAT32)
    rounded = gradients(nn.Conv2d, steps.BFLOAT16)
    expect_gradients(gradients(nn.Conv2d, precision), exact, rounded, precision.autocast)
    with pytest.raises(WrongNumbers, match="gives a wrong gradient"):
        expect_gradients(gradients(WithoutHalo, precision), exact, rounded, precision.autocast)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("dims", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_baseline_does_half_of_the_work_of_attention(heads, dims):
    half, pairs = torch.randn(2, heads, 8, 16).permute(dims).contiguous().permute(dims), []

    def attend(q, k, v):
        pairs.append(q.shape[:3].numel() * k.shape[2])
        return F.scaled_dot_product_attention(q, k, v)

    assert steps.share_of_attention(attend, half, half, half).shape == half.shape
    assert pairs == [2 * heads * 16 * 16 // 2]


def test_the_trace_counts_kernels_on_pieces_and_no_views():
    with among_fake_ranks(1, 2) as mesh:
        x = shardwise.shard(torch.ones(16, 8), 0, mesh).clone()
        for operand in (x, x.to_local().clone()):
            found = kernels_of(lambda operand=operand: operand.t().exp().mul_(operand.t()))
            assert found == [Kernel("exp", 2 * 256), Kernel("mul_", 3 * 256)]


@pytest.mark.parametrize(("training", "again"), [(True, 3), (False, 0)])
def test_a_norm_that_reduces_reads_its_operands_twice(training, again):
    x, norm = torch.ones(2, 4, 8, requires_grad=True), nn.BatchNorm1d(4).train(training)
    found = kernels_of(lambda: torch.autograd.grad(norm(x), x, x.detach()))
    assert sum(kernel.read_again for kernel in found) == again * x.nbytes


@pytest.mark.mesh(2)
def test_a_collective_blocks_if_no_kernel_runs_before_its_wait(mesh):
    whole = torch.ones(4, device=mesh.device_type)
    x = shardwise.shard(whole, 0, mesh)

    def step():
        collectives.all_reduce(whole, "sum", mesh).exp()
        later = x.redistribute(placements=[Replicate()], async_op=True).to_local()
        return whole.exp() + later

    step()
    assert count_collectives(step) == (1, 2)


@pytest.mark.mesh(2)
@pytest.mark.parametrize(("work", "exposed"), [(0, 10), (4, 6), (12, 0)])
def test_work_hides_a_late_message(mesh, work, exposed):
    now, slept = [100.0], []

    def step():
        got, peer = torch.zeros(4), 1 - dist.get_rank()
        handles = dist.isend(torch.ones(4), peer), dist.irecv(got, peer)
        now[0] += work
        for handle in handles:
            handle.wait()
        assert got.tolist() == [1] * 4

    late = with_late_messages(step, delay=10)
    with patch("benchmarks.network.time", SimpleNamespace(monotonic=lambda: now[0], sleep=slept.append)):
        late()
    assert sum(slept) == exposed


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


@pytest.mark.libraries
@pytest.mark.slow
def test_a_quick_run_prints_its_tables_and_draws_the_same_ratios(tmp_path):
    chart = tmp_path / "chart.svg"
    command = [sys.executable, "-m", "benchmarks", "--quick", "--chart", chart]
    command += ["--models", "diffusers autoencoder", "ViT", "beside", "Convolution, 3 x 3", "Group norm"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("PhysicsNeMo is left out" in done.stdout) == ("PhysicsNeMo" not in LIBRARIES)

    summary = done.stdout.partition("Job and baseline")[2]
    assert summary.splitlines()[2].startswith("| Large inputs in float32"), summary
    ratios = re.findall(r"\| (\d+\.\d\d \(.*?\)) ", summary)
    assert len(ratios) >= 5 * len(LIBRARIES), summary
    texts = {node.text for node in ElementTree.parse(chart).findall(".//{*}text")}
    assert {*ratios, *LIBRARIES} <= texts
