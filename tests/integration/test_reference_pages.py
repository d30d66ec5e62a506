"""The code on the reference pages runs as it stands, prints what they show, and does what its comments say.

Each page gets new ranks, since its call of `init` sets their default mesh.
"""

import re
import warnings
from contextlib import chdir, redirect_stdout
from functools import partial
from io import StringIO
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor, full
from shardwise.testing._pool import RankPool
from tests.integration.test_docs import ROOT, blocks

pytestmark = pytest.mark.cpu_only


def follow(page, gathers=0):
    """Run a page's blocks as one script, and return its variables and what it has `printed`."""
    names, printed = {}, StringIO()
    with redirect_stdout(printed), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile("\n".join(blocks(f"docs/{page}.md")), "train.py", "exec"), names)
    assert sum(warning.category is shardwise.GatherWarning for warning in caught) == gathers
    return SimpleNamespace(printed=printed.getvalue(), **names)


def assert_shown(output, printed):
    """A line of three dots stands for any lines. Planned GiB include workspaces, which depend on the kernel."""
    output, printed = (re.sub(r" +[\d.]+ GiB", " GiB", text) for text in (output, printed))
    pattern = ".*".join(map(re.escape, output.split("...\n")))
    assert dist.get_rank() or re.search(pattern, printed, re.S), printed


def on_ranks(count, function):
    with RankPool(count, device_type="cpu") as pool:
        return pool.run(function)


def behaviour():
    page = follow("behaviour", gathers=1)
    x, w = full(page.x), page.w.detach().requires_grad_()
    (x @ w).square().mean().backward()
    assert [type(value) for value in (page.y, page.loss, page.w.grad)] == [ShardTensor, torch.Tensor, torch.Tensor]
    assert_close(page.w.grad, w.grad)
    assert page.commonest == x.flatten().mode().values
    assert full(page.grid).sum(1).tolist() == [0, 0, 4, 4, 4, 0]
    torch.manual_seed(0)
    assert torch.equal(full(page.noise), torch.rand(10, 4))


def test_behaviour():
    on_ranks(3, behaviour)


def compiling():
    counter = CompileCounterWithBackend("aot_eager")
    with mock.patch("torch.compile", partial(torch.compile, backend=counter)):
        page = follow("compiling")
    assert_close(page.loss, shardwise.unsplit(page.model)(page.signal).square().mean())
    x = full(page.x)
    assert_close((full(page.sums), full(page.product)), (x.sin().cumsum(0), x @ page.w))
    assert counter.frame_count == 3  # one graph of the model, and two of `step`

    calls = re.findall(r"^\| (\d+) and (\d+) \| (.*) \| (.*) \|$", (ROOT / "docs/compiling.md").read_text(), re.M)
    assert calls
    for first, second, *outcomes in calls:
        sizes, before = [int(first), int(second)], counter.frame_count
        page.step(shardwise.randn(sum(sizes), 8, dim=0, sizes=sizes), page.w)
        assert counter.frame_count - before == {"Compiles": 1, "Reuses its graph": 0}[outcomes[dist.get_rank()]], sizes


def test_compiling():
    on_ranks(2, compiling)


def generated_code():
    """Variables and symbols have other names in other versions of torch, so only calls and sizes are compared."""
    names = {"torch": torch, "shardwise": shardwise, "device": shardwise.init().device_type}
    _, (static, dynamic) = run_and_get_code(exec, blocks("docs/compiling.md")[1], names)
    graph, code = blocks("docs/compiling.md", "text")
    assert re.search(r"'move \.\.\.'(.*)", graph)[1] in static
    assert "torch.ops.shardwise.transfer.default" in graph and torch.ops.shardwise.transfer.default
    calls = re.findall(r"([\w.]+)\(", code)
    assert [call for call in re.findall(r"([\w.]+)\(", dynamic) if call in calls] == calls


@pytest.mark.slow
def test_generated_code():
    on_ranks(2, generated_code)


def layers():
    page = follow("layers")
    assert [record.kind for record in page.t.records] == ["halo", "all-reduce"]
    assert page.y.placements == (Shard(2),)
    assert_close(full(page.model(page.x)), shardwise.unsplit(page.model)(page.x))


def test_layers():
    on_ranks(3, layers)


def attention():
    page = follow("attention")
    assert_shown(*blocks("docs/attention.md", "text"), page.printed)
    assert_close(
        full(page.out), F.scaled_dot_product_attention(page.q, page.k, page.v, is_causal=True, enable_gqa=True)
    )
    assert_close(full(page.head), F.scaled_dot_product_attention(*[full(page.one_head)] * 3, is_causal=True))


def test_attention():
    on_ranks(4, attention)


def inspecting():
    page = follow("inspecting", gathers=1)
    *outputs, _errors_of_debug = blocks("docs/inspecting.md", "text")
    for output in outputs:
        assert_shown(output, page.printed)
    assert page.found.advice
    assert page.found.peak <= 80 * 2**30


@pytest.mark.plans
def test_inspecting():
    on_ranks(3, inspecting)


def pytorch(folder):
    with chdir(folder):
        page = follow("pytorch")
    assert all(isinstance(weight.grad, DTensor) for weight in page.model.parameters())
    assert page.logits.placements == (Shard(1), Shard(2))
    assert all(weight.grad is not None for weight in page.mlp.parameters())
    stored = {"field": torch.zeros(page.field.shape)}
    page.dcp.load(stored, checkpoint_id=folder / "step-100")
    assert torch.equal(stored["field"], full(page.field))


def test_pytorch(tmp_path):
    on_ranks(4, partial(pytorch, tmp_path))


def launching():
    torch.manual_seed(dist.get_rank())  # a launcher's processes have different seeds, but these were forked
    page = follow("launching")
    assert page.x.device_mesh == page.mesh["space"]
    return torch.rand(()).item()


def test_launching():
    draws = on_ranks(4, launching)
    assert draws[0] == draws[1] != draws[2] == draws[3]


@pytest.mark.parametrize("page", ["architecture", "devices"])
def test_other_pages_have_no_code_to_run(page):
    assert not blocks(f"docs/{page}.md")
