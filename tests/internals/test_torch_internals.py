"""What shardwise takes from torch's internals: all in one package, and still as we know it."""

import ast
import inspect
import pkgutil
import re
from functools import cache

import pytest
import torch

from shardwise._tensor.core import _STATE
from tests.torch_names import INTERNALS, SOURCE, UNTYPED, WELL_KNOWN, is_well_known, missing_names, required_names

OTHER_LIBRARIES = {
    *("_attributes", "_data", "_dset", "_h5ds", "_in_memory"),  # of the file libraries
    *("_buffers", "_sync_dist", "_synced", "_synced_tensors"),  # of metrics
    *("_accelerator_connector", "_combined_loader", "_data_fetcher", "_is_accelerate_prepared", "_restarting"),
    *("_flatten_struct", "_get_scan_interval", "_pack_struct"),  # of MONAI
    *("_mixed_norm", "_null_callback", "_rms_norm"),  # of torchdiffeq
    *("_build_kernel_split_csr", "_build_psi_segments", "_get_psi", "_maybe_kpack_psi", "_split_csr_python_offsets"),
    "_cubed_conv_wrapper",  # of PhysicsNeMo; the row above is of torch-harmonics
    "_run_finalizers",  # of multiprocessing
}
"""Private names that are not torch's. The tests of files, metrics, trainers and kernels run the code that uses them."""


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
        if path not in INTERNALS and (names := {n for n in private_names(path) if not is_well_known(n)})
    }
    assert outside == {}


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def attributes_in(path):
    """Each private attribute that the file uses, also by `getattr` and its kin, with the code of its owner."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[owner, ast.Constant(value=name), *_]
                )
            ) if is_private(name):
                yield ast.unparse(owner), name


@cache
def our_attributes():
    """The names that our classes define, or set on themselves."""
    names = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", *_STATE}  # the first are of named tuples
    for path in SOURCE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for scope in (tree, *(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))):
            for node in scope.body:
                match node:
                    case (
                        ast.FunctionDef(name=name)
                        | ast.AnnAssign(target=ast.Name(id=name))
                        | ast.Assign(targets=[ast.Name(id=name)])
                    ):
                        names.add(name)
        stores = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store]
        names |= {node.attr for node in stores if dotted(node.value) == "self"}
    return names


def foreign_attributes(path):
    """A name that a plain tensor has is torch's on any object but `self`, even if a class of ours has it too."""
    return {
        (owner, name)
        for owner, name in attributes_in(path)
        if owner not in ("self", "sys", "os")
        and not name.startswith("_shardwise")
        and name not in OTHER_LIBRARIES
        and (name not in our_attributes() or hasattr(torch.Tensor, name))
    }


def test_private_attributes_of_torchs_objects_are_in_one_package():
    outside = {
        f"{path.relative_to(SOURCE)}: {owner}.{name}"
        for path in SOURCE.rglob("*.py")
        for owner, name in foreign_attributes(path)
        if path not in INTERNALS and not owner.endswith("aten") and not is_well_known(f"{owner}.{name}")
    }
    assert outside == set()


def test_private_attributes_are_noticed(tmp_path):
    path = tmp_path / "stray.py"
    path.write_text("x._cdata, mesh._layout_of_torch, getattr(x, '_grad', 0), x._spec, self._base, x.shape")
    assert foreign_attributes(path) == {("x", "_cdata"), ("mesh", "_layout_of_torch"), ("x", "_grad")}


@pytest.mark.oldest_torch
def test_this_torch_has_every_name():
    assert missing_names() == []


def test_names_that_torch_drops_are_noticed(monkeypatch):
    """One read inside a function, one through an alias, and one on an annotated parameter."""
    monkeypatch.delattr(torch._C, "_will_engine_execute_node")
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_tags_to_pg")
    monkeypatch.delattr(torch.distributed.DeviceMesh, "_get_root_mesh")
    assert [name.rpartition(".")[2] for name in missing_names()] == [
        "_will_engine_execute_node",
        "_get_root_mesh",
        "_tags_to_pg",
    ]


def test_the_check_covers_every_private_name():
    """For one that it lacks, annotate the parameter that it is read from, or add it to `UNTYPED`."""
    required = required_names()
    checked = {part for name in required for part in name.split(".")}
    for path in INTERNALS:
        assert private_names(path) <= required, path
        assert {name for _, name in foreign_attributes(path)} <= checked, path


def test_the_check_asks_for_nothing_unused():
    source = "".join(path.read_text() for path in INTERNALS)
    assert [name for name in UNTYPED if name.rpartition(".")[2] not in source] == []
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    assert [name for name in WELL_KNOWN if f".{name.rpartition('.')[2]}" not in source] == []


def test_a_module_reads_its_weights_from_the_table_that_we_write():
    layer, stand_in = torch.nn.Linear(1, 1), torch.ones(1, 1)
    layer._parameters["weight"] = stand_in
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
