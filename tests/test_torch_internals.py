"""What shardwise takes from torch's internals: all in one package, and still as we know it."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwise
import shardwise._torch
from shardwise._torch.modules import weights_of

SOURCE = Path(shardwise.__file__).parent
INTERNALS = SOURCE / "_torch"


def dotted(node):
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def private_names(path):
    """The names from torch, with a private part, that this file imports or spells out."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(dotted(node))
    ours = {name for name in names if name.startswith("torch.") and not name.startswith("torch.ops.")}
    return {name for name in ours if any(p.startswith("_") and not p.endswith("__") for p in name.split("."))}


def test_private_names_are_in_one_package():
    outside = {
        str(path.relative_to(SOURCE)): names
        for path in SOURCE.rglob("*.py")
        if path.parent != INTERNALS and (names := private_names(path))
    }
    assert outside == {}


@pytest.mark.parametrize("path", sorted(INTERNALS.glob("[a-z]*.py")), ids=lambda path: path.stem)
def test_private_names_exist(path):
    importlib.import_module(f"shardwise._torch.{path.stem}")
    names = private_names(path)
    assert names or path.stem == "modules"  # its one name is an instance's, and is checked below
    for name in names - {"torch.Tensor.__coerce_same_metadata_as_tangent__"}:
        assert pkgutil.resolve_name(name) is not None


def test_a_module_reads_its_weights_from_the_table_that_we_write():
    layer, stand_in = torch.nn.Linear(1, 1), torch.ones(1, 1)
    weights_of(layer)["weight"] = stand_in
    assert layer.weight is stand_in


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("torch._dynamo.variables.TensorVariable.call_obj_hasattr", "self tx name"),
        ("torch._dynamo.exc.Unsupported.__init__", "self msg"),
        ("torch._inductor.scheduler.Scheduler.process_grouped_nodes", "self"),
        ("torch._inductor.ir._CollectiveKernel.create_out_of_place", "kernel inputs"),
        ("torch._inductor.ir.FallbackKernel.create", "kernel"),
        ("torch._inductor.ir.ExternKernel.codegen_size_asserts", "self wrapper"),
        ("torch._inductor.ir.ExternKernel.codegen_alignment_asserts", "self wrapper"),
        ("torch.library.Library._register_effectful_op", "self op_name effect"),
        ("torch.utils._sympy.interp._run_sympy_handler", "analysis args expr"),
    ],
)
def test_patched_and_called_signatures(name, parameters):
    wanted = parameters.split()
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(wanted)] == wanted


def test_torch_itself_leaves_our_dispatch_key_unused():
    script = "import torch; print(len(torch._C._dispatch_get_registrations_for_dispatch_key('DeferredInit')))"
    script += "; import shardwise; print(torch.distributed.is_initialized(), torch.cuda.is_initialized())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "False", "False"]
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear", "DeferredInit")


def test_layers_import_one_way():
    layers = [
        "_errors",
        "_layout",
        "_torch",
        "_comm",
        "collectives",
        "_tensor",
        "_ops",
        "_rule",
        "_job",
        "_local_map",
        "_inspect",
        "parallel",
    ]
    for path in SOURCE.rglob("*.py"):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if layer in layers:
            imports = [n.module for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
            used = {name.split(".")[1] for name in imports if name and name.startswith("shardwise.")}
            assert used <= set(layers[: layers.index(layer) + 1]), path
