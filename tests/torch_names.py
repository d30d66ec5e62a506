"""The names that shardwise takes from torch, read from its source, and whether this torch has them."""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import shardwise
from shardwise._torch.patches import PATCHES
from shardwise._torch.versions import before

WELL_KNOWN = (
    "torch._check",
    "torch._ops.OpOverload._schema",
    "torch._ops.OpOverloadPacket._qualified_op_name",
    "torch.Tensor._base",
    "torch.Tensor._version",
    "torch.distributed.device_mesh.DeviceMesh._get_root_mesh",
    "torch.nn.Module._buffers",
    "torch.nn.Module._parameters",
)
"""Private names that torch's developers use every day. Any package may use them as they are."""

UNTYPED = (
    "torch.Tensor._post_accumulate_grad_hooks",
    "torch._C._FunctionBase._sequence_nr",
    "torch._C._FunctionBase._set_sequence_nr",
    "torch._C._FunctionBase._register_hook_dict",
    "torch._C._distributed_c10d.Backend.Options._timeout",
    "torch._C._distributed_c10d.Backend._get_sequence_number_for_group",
    "torch._dynamo.backends.distributed.DDPOptimizer.backend_compile_fn",
    "torch._dynamo.output_graph.OutputGraph.compiler_fn",
    "torch._dynamo.output_graph.OutputGraph.current_tracer",
    "torch._dynamo.output_graph.OutputGraph.frame_state",
    "torch._dynamo.output_graph.OutputGraph.should_exit",
    "torch._dynamo.output_graph.SubgraphTracer.source_target",
    "torch._dynamo.symbolic_convert.InstructionTranslatorBase.error_on_graph_break",
    "torch._dynamo.symbolic_convert.InstructionTranslatorBase.one_graph",
    "torch._inductor.graph.GraphLowering.effectful_ops",
    "torch._inductor.graph.GraphLowering.unaligned_buffers",
    "torch._library.custom_ops.CustomOpDef._abstract_fn",
    "torch._library.custom_ops.CustomOpDef._backward_fn",
    "torch._library.custom_ops.CustomOpDef._init_fn",
    "torch._library.custom_ops.CustomOpDef._opoverload",
    "torch._library.custom_ops.CustomOpDef._qualname",
    "torch._library.custom_ops.CustomOpDef._setup_context_fn",
    "torch._library.fake_impl.FakeImplCtx._shape_env",
    "torch.autograd.Function._backward_cls._forward_cls",
    "torch.distributed.device_mesh.DeviceMesh._pg_registry",
    "torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam._unsharded_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam.reduce_dtype",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup.mesh_info",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup.reduce_grads",
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._fsdp_param_group",
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._fsdp_param_groups",
    "torch.fx.experimental.proxy_tensor.PythonKeyTracer.symnode_tracker",
    "torch.fx.experimental.proxy_tensor.PythonKeyTracer.tensor_tracker",
    "torch.utils.checkpoint._CheckpointFrame.recompute_fn",
)
"""Attributes of objects whose class no annotation in our source gives away."""

NOT_NEEDED = {
    "torch._C._clear_storage_data_ptr_access_error_msg": before("2.14") or not torch.backends.cuda.is_built(),
    "torch._C._set_storage_data_ptr_access_error_msg": not torch.backends.cuda.is_built(),
    "torch.autograd.graph.node_creation_hook": before("2.14"),
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._fsdp_param_group": not before("2.12"),
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._fsdp_param_groups": before("2.12"),
    "torch.fx.experimental.symbolic_shapes.optimization_hint": before("2.12"),
    "torch.fx.experimental.symbolic_shapes.size_hint": not before("2.12"),
}
"""Names that only some builds of torch have, each with whether this one may lack it."""

SOURCE = Path(shardwise.__file__).parent
INTERNALS = {*(SOURCE / "_torch").glob("*.py"), SOURCE / "_graph" / "inductor.py"}
"""The files that may use any private name of torch's."""


def is_well_known(name: str) -> bool:
    """Whether any package may spell this name out, as it may the function of an op, such as `torch._foreach_add_`."""
    owner, _, last = name.rpartition(".")
    if owner == "torch":
        return name in WELL_KNOWN or hasattr(torch.ops.aten, last)
    return not owner.startswith("torch.") and any(known.endswith(f".{last}") for known in WELL_KNOWN)


def missing_names() -> list[str]:
    missing = {part for name in sorted(required_names()) if (part := _missing_part(name))}
    return sorted(name for name in missing if not NOT_NEEDED.get(name))


def required_names() -> set[str]:
    names = {
        *WELL_KNOWN,
        *UNTYPED,
        *(p.target.replace(":", ".") for p in PATCHES.values() if p.stage and p.applies and not p.is_new),
    }
    for path in SOURCE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        # Other files name little but ops. Parsing them all would be slow, so a search picks the suspects.
        ops = [f"torch.ops.{op}" for op in re.findall(r"aten\.\w+(?:\.\w+)?", source)]
        ops += re.findall(r"\btorch\._\w+", source)
        if path in INTERNALS or any(map(_missing_part, ops)):
            names.update(_names_in(ast.parse(source), {}))
    return {name for name in names if name.startswith("torch.") and not name.startswith("torch.ops.shardwise")}


def _names_in(node: ast.AST, known: dict[str, str]) -> Iterator[str]:
    """The full names that this code reads. `known` has what each variable is, or its class followed by "()"."""
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
            known.update({alias.asname: alias.name for alias in aliases if alias.asname}, torch="torch")
        case ast.ImportFrom(module=module, names=aliases):
            imported = {alias.asname or alias.name: f"{module}.{alias.name}" for alias in aliases}
            known.update(imported)
            yield from imported.values()
        case ast.FunctionDef() | ast.Lambda():
            known = dict(known)
        case ast.arg(arg=variable, annotation=annotation):
            known[variable] = f"{_spelled(annotation, known)}()"
        case ast.Assign(targets=[ast.Name(id=variable)], value=value) if _spelled(value, known) == "torch.ops.aten":
            known[variable] = "torch.ops.aten"
        case ast.Attribute(ctx=ast.Load()):
            name, on_instance, attributes = _spelled(node, known).partition("()")
            if not on_instance:
                yield name
            elif re.fullmatch(r"\._[a-z]\w*", attributes):
                yield name + attributes
    for child in ast.iter_child_nodes(node):
        yield from _names_in(child, known)


def _spelled(node: ast.AST | None, known: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_spelled(node.value, known)}.{node.attr}"
    return known.get(node.id, "") if isinstance(node, ast.Name) else ""


def _missing_part(name: str) -> str | None:
    """`name` up to its first part that is not there."""
    parts = name.split(".")
    owner: Any = torch
    for index, part in enumerate(parts[1:], start=2):
        path = ".".join(parts[:index])
        if isinstance(getattr(type(owner), part, None), property):
            return None  # its value depends on what is running
        if sys.modules.get(path) is not None:
            owner = sys.modules[path]
        elif hasattr(owner, part):
            owner = getattr(owner, part)
        elif isinstance(owner, ModuleType) and "__path__" in vars(owner) and find_spec(path):
            owner = import_module(path)
        else:
            return None if isinstance(owner, type) and _instances_have(owner, part) else path
    return None


def _instances_have(cls: type, name: str) -> bool:
    """Whether the class declares the attribute, or one of its methods sets it."""
    methods = [inspect.unwrap(x) for base in cls.__mro__ for x in vars(base).values() if inspect.isfunction(x)]
    codes = [x.__code__ for x in methods if inspect.isfunction(x) and name in x.__code__.co_names]
    return any(name in inspect.get_annotations(base) for base in cls.__mro__) or any(
        step.opname == "STORE_ATTR" and step.argval == name for code in codes for step in dis.get_instructions(code)
    )
