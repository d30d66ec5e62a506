"""The docs' code and the examples run as they say, under python and under torchrun, and the links lead somewhere."""

import re
import runpy
import socket
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import torch

import shardwise
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._dispatch.registry import DECOMPOSITIONS, RULES, OpTable
from tests.compare import KINDS, check, split

ROOT = Path(__file__).parents[2]
PRETRAINED = ROOT / "examples/pretrained.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def losses_of(folder, code, *commands):
    """Run `code` under all of `commands` at once."""
    (folder / "script.py").write_text(code)
    options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, "script.py"], **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    assert not any(re.search("(Gather|Scaling)Warning", output) for output in outputs), outputs
    return [float(loss) for output in outputs for loss in re.findall(r"loss (\d\.\d{4})", output)]


def without_split(code):
    """The script for one process that `code` was made from."""
    plain, count = re.subn(r"^model = shardwise\.split\(.*\n", "", code, flags=re.M)
    assert count == 1
    return plain


@pytest.mark.cpu_only
def test_the_readmes_model_gives_the_loss_of_one_process(tmp_path):
    (code,) = blocks("README.md")
    (alone,) = losses_of(tmp_path, without_split(code), [sys.executable])
    losses = losses_of(tmp_path, code, [*TORCHRUN, "--standalone", "--nproc-per-node", "2"])
    assert losses == pytest.approx([alone] * 2, abs=1.1e-4)


@pytest.mark.slow
def test_tensors_that_a_model_makes_are_split_under_python_and_torchrun(tmp_path):
    (code,) = blocks("docs/scaling.md")
    losses = losses_of(tmp_path, code, [sys.executable], [*TORCHRUN, "--standalone", "--nproc-per-node", "2"])
    assert losses == pytest.approx([losses[0]] * 3, abs=1.1e-4)


def guide(page, together=True, slow=False):
    scripts = ["\n".join(blocks(f"docs/{page}.md"))] if together else blocks(f"docs/{page}.md")
    return [pytest.param(code, id=f"{page}-{i}", marks=[pytest.mark.slow] * slow) for i, code in enumerate(scripts)]


def run_in(folder, code):
    torch.manual_seed(0)
    printed_by(code, folder)


@pytest.mark.cpu_only
@pytest.mark.parametrize("code", [*guide("arrays"), *guide("graphs")])
def test_a_guides_code_runs_and_its_assertions_hold(tmp_path, code):
    shardwise.testing.run(run_in, tmp_path, code)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "code", [*guide("loading", slow=True), *guide("trainers", False, slow=True), *guide("inference", False, slow=True)]
)
def test_a_guides_script_runs_under_torchrun(tmp_path, code):
    (tmp_path / "script.py").write_text(code)
    command = [*TORCHRUN, "--standalone", "--nproc-per-node", "2", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Gather" not in done.stderr, done.stderr


def test_readme_commands_are_make_targets():
    """Running them here would recurse: one is this suite, and `test_demo.py` runs the other's code."""
    targets = re.findall(r"^make (\S+)", "".join(blocks("README.md", "sh")), re.M)
    assert targets == ["demo", "test"]
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_tutorial_on_one_device_and_on_two_machines(tmp_path):
    training, *later, checking = blocks("docs/tutorial.md")
    plain = re.sub(r".*# new: .*\n", "", training) + "torch.save(model(image).detach(), 'want.pt')"
    assert "shardwise." not in plain
    alone = float(printed_by(plain, tmp_path).split()[1])
    want = torch.load(tmp_path / "want.pt")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        master = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    machines = [[*TORCHRUN, *master, "--node-rank", str(node), "--nproc-per-node", "1"] for node in range(2)]
    assert losses_of(tmp_path, "".join([training, *later]), *machines) == pytest.approx([alone] * 2, abs=1.1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "prediction.npy"), want, atol=1e-3)
    losses_of(tmp_path, checking, [sys.executable])  # a plain script, with no main guard


def printed_by(code, folder):
    with chdir(folder), redirect_stdout(StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


def follow_adding_an_op(*contribution):
    mesh, page = shardwise.init(), {}
    torch.manual_seed(0)
    torch.set_default_device(mesh.device_type)
    x = torch.randn(7, 3, dtype=torch.float64, requires_grad=True)
    factor = (torch.rand(7, 7, dtype=torch.float64).tril() + torch.eye(7)).requires_grad_()

    def compare(function, dim, *others):
        for kind in KINDS:
            with shardwise.no_gather():
                check(function, [x, *others], [split(x, mesh, dim, kind), *others])

    del RULES.entries["aten::cholesky_solve"], DECOMPOSITIONS["across"].entries["aten::histc"]  # the page writes these
    cases = [(torch.cholesky_solve, 1, factor), (lambda x: x.detach().histc(5, -1, 1), 0)]
    for code, case in zip(contribution, cases, strict=True):
        with pytest.raises(shardwise.ShardError, match="no_gather"):
            compare(*case)
        exec(code, page)
        intercept_ops()  # as importing `_ops` does
        compare(*case)


def test_a_second_entry_for_an_op_is_refused():
    table = OpTable()
    table.add(iter(["add", "sub.Tensor"]), 1)
    table.add("add.Tensor", 2)  # an overload may have an entry of its own
    with pytest.raises(ValueError, match="aten::add already has the entry 1"):
        table.add("mul add", 3)
    assert [table.find(f"aten::{name}") for name in ("add.Scalar", "add.Tensor", "mul.Tensor")] == [1, 2, None]


def test_adding_an_op():
    """On ranks of its own, since it changes their tables."""
    shardwise.testing.run(follow_adding_an_op, *blocks("docs/adding-an-op.md"), ranks=3)


def test_adding_a_kernel(tmp_path):
    (tmp_path / "script.py").write_text("".join(code for code in blocks("docs/kernels.md") if "running_mean" in code))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout == "[(0, 0), (0, 1), (0, 2), (1, 0)]\n", done.stderr


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem)
def test_links(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ["architecture.md", "adding-an-op.md"])
def test_the_source_files_that_a_page_names_exist(page):
    files = [f"/{path.relative_to(ROOT)}" for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / page).read_text())
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def loss_of_example(path):
    with shardwise.no_gather(), redirect_stdout(StringIO()) as printed:
        runpy.run_path(path)
    return float(printed.getvalue().split()[1])


@pytest.mark.parametrize("path", sorted(set(ROOT.glob("examples/*.py")) - {PRETRAINED}), ids=lambda path: path.stem)
def test_examples_give_one_ranks_loss(path):
    (alone,) = shardwise.testing.run(loss_of_example, str(path), ranks=1)
    assert shardwise.testing.run(loss_of_example, str(path), ranks=3) == pytest.approx([alone] * 3, abs=1e-3)


def test_the_api_pages_stencil():
    def follow(code):
        shardwise.init()
        u, page = torch.arange(9.0) ** 3, {"shardwise": shardwise}
        exec(code, page)
        got = page["laplacian"](shardwise.shard(u, dim=0), 0.5)
        torch.testing.assert_close(shardwise.full(got).cpu(), 0.5 * (u.roll(-1) - 2 * u + u.roll(1)))

    shardwise.testing.run(follow, *blocks("docs/api.md"))
