"""Runs each test marked `mesh` on real ranks.

    @pytest.mark.mesh(2, 3, (2, 2), timeout=300)
    def test_something(mesh, other_parameter): ...

The body runs on every rank, with a DeviceMesh of each shape. Other arguments, fixtures included,
are made in the pytest process and pickled. With a GPU for each rank, the ranks use NCCL and their
default device is CUDA, unless the test is marked `cpu_only`. A compiled function gets symbolic split
dims from its first call, which is the harder case: by default it would take a second split.
"""

import functools
import inspect
import math
import os
import shutil
import tempfile

import cloudpickle
import pytest

# Torch writes its default into this variable while it is imported, so look first.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
if "TORCHINDUCTOR_CACHE_DIR" in os.environ:
    OWN_CACHE = None
else:
    OWN_CACHE = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="shardwise-inductor-")

import torch

from shardwise.testing._pool import RankError, RankPool
from tests import on_rank
from tests.helpers import state
from tests.helpers.ranks import preload

DEFAULT_TIMEOUT = 120
GPUS = torch.cuda.device_count()

preload("pytest", "torch.distributed.tensor", "torch._dynamo", "torch._inductor.compile_fx")


@functools.cache
def shared_pool(size, device_type=None):
    return RankPool(size, device_type=device_type)


def pytest_addoption(parser):
    parser.addoption("--libraries", action="store_true", help="run the tests marked `libraries` instead of the others")


def pytest_collection_modifyitems(config, items):
    """The two sets of tests have a venv each. So no test has to look for a library, and a missing one is a failure."""
    chosen, others = [], []
    for item in items:
        (chosen if bool(item.get_closest_marker("libraries")) == config.option.libraries else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: the test's ranks and scripts stay on the CPU, even beside GPUs")
    config.addinivalue_line("markers", "diverges: the test leaves its ranks out of step, so that they are replaced")
    config.addinivalue_line("markers", "new_ranks: the test needs ranks on which no other test has run")
    config.addinivalue_line("markers", "plans: the test calls shardwise.plan, which CPU-only builds of torch lack")


def pytest_runtest_setup(item):
    if item.get_closest_marker("plans") and not torch.backends.cuda.is_built():
        pytest.skip("shardwise.plan needs a CUDA build of torch")


@pytest.fixture(autouse=True)
def fresh_state():
    state.reset(static_first=True)


@pytest.fixture(autouse=True)
def gpus_hidden_from_scripts(request, monkeypatch):
    """Scripts expect a GPU for each rank, or none. Tests on a mesh get a pool that suits them instead."""
    marked = request.node.get_closest_marker
    if GPUS and not marked("mesh") and (GPUS == 1 or marked("cpu_only")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def pytest_unconfigure():
    if OWN_CACHE:
        shutil.rmtree(OWN_CACHE, ignore_errors=True)


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("mesh")
    if mark is None:
        return
    shapes = [(shape,) if isinstance(shape, int) else tuple(shape) for shape in mark.args]
    if not shapes or set(mark.kwargs) - {"timeout"}:
        raise pytest.UsageError(f"{metafunc.definition.nodeid}: write mesh(2, (2, 2), timeout=120)")
    if "mesh" not in metafunc.fixturenames:
        metafunc.fixturenames.append("mesh")
    metafunc.parametrize("mesh", shapes, ids=["mesh" + "x".join(map(str, shape)) for shape in shapes])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("mesh")
    if mark is None:
        return None
    shape = pyfuncitem.callspec.params["mesh"]
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: value for name, value in pyfuncitem.funcargs.items() if name in names}
    # Pickled apart, so that a rank can set up assertion rewriting before it imports the test.
    test = cloudpickle.dumps((pyfuncitem.obj, arguments))
    timeout = mark.kwargs.get("timeout", DEFAULT_TIMEOUT)
    size = math.prod(shape)
    pool = shared_pool(size, "cpu") if GPUS and pyfuncitem.get_closest_marker("cpu_only") else shared_pool(size)
    if pyfuncitem.get_closest_marker("new_ranks"):
        pool.close()
    try:
        verdicts, failed, logs = zip(*pool.run(on_rank.run_test, test, shape, timeout=timeout))
    except RankError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if any(failed) or any(
        ours[name] != theirs[name] for ours in logs for theirs in logs for name in ours.keys() & theirs
    ):
        pool.close()
        if not pyfuncitem.get_closest_marker("diverges"):
            pytest.fail("The ranks are out of step. Mark the test `diverges` if it means them to be.", pytrace=False)
    for verdict, reason in filter(None, verdicts):
        getattr(pytest, verdict)(reason)
    return True
