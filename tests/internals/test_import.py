"""`import shardwise` says why it cannot run on a torch, and changes nothing for code that does not use it."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from shardwise._torch.versions import before

ROOT = Path(__file__).parents[2]
# These have side effects of their own, which any program that compiles or saves a DTensor has too.
TORCH_PARTS = """
import torch, torch._dynamo, torch._functorch._aot_autograd.autograd_cache
import torch.distributed.checkpoint, torch.distributed.tensor
"""


def result_of(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


REFUSED = """
import json, sys, torch
exec(sys.argv[1])
try:
    import shardwise
except ImportError as error:
    print(json.dumps([str(error), torch._C._dispatch_get_registrations_for_dispatch_key("DeferredInit")]))
"""


@pytest.mark.slow
def test_an_old_torch_is_refused():
    message, registered = result_of(REFUSED, "torch.__version__ = '2.10.0'")
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert message.endswith(f'torch 2.10.0. Install a newer one: pip install "{dependencies[0]}"')
    # So shardwise has registered nothing yet, and torch itself leaves our dispatch key unused.
    assert not registered and torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear", "DeferredInit")


@pytest.mark.slow
def test_a_library_that_owns_our_dispatch_key_is_named():
    """Torchdistx registers a fallback, as this does."""
    other = "keep = torch.library.Library('_', 'IMPL'); keep.fallback(lambda *args: None, 'DeferredInit')"
    message, registered = result_of(REFUSED, other)
    assert "DeferredInit" in message and "torchdistx" in message and not registered


@pytest.mark.parametrize(("version", "old"), [("2.9.1", True), ("2.11.0a0+git1f2e.nv26.02", False), ("3.0.0", False)])
def test_nightly_and_vendor_builds_count_as_their_release(version, old, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert before("2.11") == old


WITHOUT_SOME_NAMES = """
import json, warnings
vars(torch._C).pop("_set_storage_data_ptr_access_error_msg", None)
del torch._C._swap_tensor_impl, torch.utils._thunk.Thunk, torch.utils._sympy.interp._run_sympy_handler
del torch.distributed.checkpoint._state_dict_stager.StateDictStager._offload_tensor
with warnings.catch_warnings(record=True) as caught:
    import shardwise
    shardwise.init(device_type="cpu")
x = shardwise.shard(torch.arange(4.0), 0).requires_grad_()
x.square().sum().backward()
try:
    shardwise.plan(torch.sin, torch.ones(4), dim=0, ranks=2)
except shardwise.ShardError as error:
    print(json.dumps([x.grad.full_tensor().tolist(), str(error), [str(w.message) for w in caught]]))
"""


@pytest.mark.slow
def test_a_missing_name_costs_only_the_feature_that_uses_it():
    gradient, refusal, warned = result_of(TORCH_PARTS + WITHOUT_SOME_NAMES)
    assert gradient == [0, 2, 4, 6]
    assert "plan needs" in refusal
    assert [text for text in warned if "cannot support async_save" in text and "_offload_tensor" in text]


def test_neither_the_package_nor_the_gpu_check_imports_what_torch_does_not_bring():
    script = "import json, sys; sys.path += sys.argv[1:]; import gpu_check.__main__; print(json.dumps([*sys.modules]))"
    loaded = result_of(script, str(ROOT))
    assert not {"cloudpickle", "h5py", "netCDF4", "timm", "transformers", "xarray", "zarr"} & set(loaded)


STATE = """
import atexit, copyreg, faulthandler, gc, json, logging, multiprocessing, os, random, signal, sys, threading, warnings
import numpy as np

def state():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    configs = [x for x in list(sys.modules.values()) if isinstance(x, torch.utils._config_module.ConfigModule)]
    found = {
        "configs": {x.__name__: x.get_config_copy() for x in configs},
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.get_float32_matmul_precision()),
        "switches": (torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "dispatch keys": (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()),
        "started": (torch.distributed.is_initialized(), torch.cuda.is_initialized()),
        "threads": (torch.get_num_threads(), threading.enumerate()),
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "warnings": (warnings.filters, warnings.showwarning),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "atexit": atexit._ncallbacks(),
        "loggers": {name: (x.level, x.handlers) for name, x in loggers.items() if getattr(x, "handlers", None)},
        "hooks": (sys.excepthook, threading.excepthook, sys.gettrace(), sys.getprofile(), faulthandler.is_enabled()),
        "imports": (sys.path, sys.meta_path),
        "interpreter": (sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold(), gc.callbacks, os.getcwd()),
        "pickling": copyreg.dispatch_table,
        "inductor": sorted(name for name in sys.modules if name.startswith("torch._inductor")),
    }
    return {name: repr(value) for name, value in found.items()}

def changed_by(code):
    before = state()
    exec(code)
    return [name for name, value in state().items() if value != before[name]]

print(json.dumps([changed_by(code) for code in sys.argv[1:]]))
"""


@pytest.mark.slow
def test_an_untested_version_imports_and_global_state_is_left_alone():
    load = "torch.__version__ = type(torch.__version__)('9.0.0'); import shardwise"
    meddle = "torch._inductor.config.reorder_for_locality ^= True; torch.rand(1); warnings.simplefilter('error')"
    assert result_of(TORCH_PARTS + STATE, load, meddle) == [[], ["configs", "random", "warnings"]]


COMPILED = """
import json, sys
import torch, torch.distributed as dist
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

def code_of(split):
    torch._dynamo.reset()
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), torch.ones(4, 8, requires_grad=True)
    if not split:
        # The lowering of a convolution's backward is patched for dynamic sizes.
        model.insert(0, nn.Conv1d(4, 4, 3, padding=1))
        x = torch.ones(3, 4, 8, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0)
    else:
        styles = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Shard(0), use_local_output=False)}
        model, x = parallelize_module(model, mesh, styles), DTensor.from_local(x, mesh, [Shard(0)])

    def step(x):
        y = model(x)
        # Dynamo's `hasattr` is patched, and so is the gradient of an output that is not used.
        return y * (2 if hasattr(y, "full_tensor") else 3), (x.to_local() if split else x) + 1

    return run_and_get_code(lambda: torch.compile(step, fullgraph=True)(x)[0].sum().backward())[1]

torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
torch._inductor.config.compile_threads = 1
dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
mesh = init_device_mesh("cpu", (2,))
found = []
for code in sys.argv[1:]:
    exec(code, globals())
    found.append([*code_of(split=False), *code_of(split=True)])
print(json.dumps(found))
"""
PATCH_INDUCTOR = """
summed = torch.compile(lambda x: shardwise.collectives.all_reduce(x, "sum", mesh), backend="aot_eager")
summed(torch.ones(2))
"""
# What that patch would be without its test for our own ops: one that reorders any graph.
CARELESS_PATCH = """
from torch._inductor.scheduler import Scheduler

def reorder(self, original=Scheduler.process_grouped_nodes):
    self.nodes = self.topological_sort_schedule(self.nodes[::-1])
    original(self)

Scheduler.process_grouped_nodes = reorder
"""


def compiled_after(*steps):
    """After each step, the forward and backward code of a plain model and of a DTensor model."""
    found = result_of(COMPILED, *steps)
    return [[re.sub(r"# AOT ID: .*", "", code) for code in codes] for codes in found]


@pytest.mark.slow
def test_plain_and_dtensor_models_compile_to_the_same_code():
    (want,) = compiled_after("assert 'shardwise' not in sys.modules")
    assert len(want) == 4
    for code in want[2:]:
        assert "_c10d_functional.all_gather" in code and "_c10d_functional.reduce_scatter" in code

    imported, patched, careless = compiled_after("import shardwise", PATCH_INDUCTOR, CARELESS_PATCH)
    assert imported == want
    assert patched == want
    assert careless[:2] != want[:2] and careless[2:] != want[2:]
