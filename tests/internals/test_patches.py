"""Shardwise changes in torch what its table lists, as late as it can, and other programs do not notice."""

import ast
import json
import subprocess
import sys
from functools import cache

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import shardwise
from shardwise._torch.patches import PATCHES, check_use, place_of
from tests.compare import split
from tests.torch_names import SOURCE

# Each job runs in a child of its own, which has torch loaded and has not yet imported shardwise.
JOBS = '''
import json, os, sys, traceback, warnings
import torch, torch._dynamo, torch._inductor.compile_fx, torch._inductor.scheduler
import torch.distributed.checkpoint as dcp, torch.distributed.fsdp, torch.distributed.tensor
from torch._dynamo.output_graph import OutputGraph
from torch._functorch._aot_autograd import autograd_cache, runtime_wrappers

def step(x):
    y = torch.compile(lambda x: x.softmax(0).sin(), backend="aot_eager")(x.requires_grad_())
    y.sum().backward()
    return "trained"

def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def start():
    import shardwise
    shardwise.init(device_type="cpu")
    return shardwise.shard(torch.arange(4.0), 0)

def attributes():
    """The functions and classes in torch's modules and classes, and the lists of types there."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and type(module) is type(sys):
            own = [(f"{key}.", x) for key, x in vars(module).items() if type.__instancecheck__(type, x)]
            scopes = [("", module), *((key, x) for key, x in own if x.__module__ == name)]
            for prefix, scope in scopes:
                found[f"{name}:{prefix}"] = None
                for key, x in vars(scope).items():
                    if callable(x) or type(x) in (staticmethod, classmethod, property):
                        found[f"{name}:{prefix}{key}"] = x
                    elif type(x) is list and x and all(type.__instancecheck__(type, item) for item in x):
                        found[f"{name}:{prefix}{key}"] = tuple(x)
    op = torch.ops.aten.convolution_backward.default
    return found | {"torch._inductor.lowering:lowerings": torch._inductor.lowering.lowerings[op]}

def changes():
    step(torch.ones(3))  # torch patches itself when it first compiles
    found, x = [], []
    uses = lambda: x.append(start()), lambda: step(torch.ones(3, 2)), lambda: step(x[0])
    for action in (lambda: __import__("shardwise"), *uses):
        old = attributes()
        action()
        found.append(sorted(
            key for key, value in attributes().items()
            if (key in old and old[key] is not value and (type(value) is not tuple or old[key] != value))
            or (key not in old and "." in key.partition(":")[2][:-1] and key[: key.rfind(".") + 1] in old)
        ))
    return found

def moved_class():
    del runtime_wrappers.AOTDedupeWrapper
    x = start()
    return step(torch.ones(3)), outcome(step, x), step(torch.ones(3, 2)), x.sum().item()

def new_keyword():
    original = OutputGraph.call_user_compiler
    OutputGraph.call_user_compiler = lambda self, gm, inputs, *, new: original(self, gm, inputs)
    x = start()
    sys.modules["shardwise._torch.dynamo"].mark_compilation()
    patched = OutputGraph.call_user_compiler
    OutputGraph.call_user_compiler = lambda self, *args: patched(self, *args, new=1)
    return hasattr(patched, "__wrapped__"), step(torch.ones(3)), step(x)

def moved_cache_guards():
    del autograd_cache.AOTAutogradCache.generate_guards_expression
    x, seen = start(), []
    def backend(module, inputs):
        seen.append(torch._functorch.config.enable_autograd_cache)
        return module
    with warnings.catch_warnings(record=True) as caught:
        for tensor in (x, torch.ones(3)):
            torch.compile(lambda x: x.sin(), backend=backend)(tensor)
    return seen, [str(w.message) for w in caught if "shardwise" in str(w.message)]

def moved_backward():
    del torch.autograd.graph._engine_run_backward
    return outcome(start), step(torch.ones(3))

def moved_fsdp_forward():
    del torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup.pre_forward
    from shardwise._torch.fsdp import fsdp_weights
    x, without = start(), fsdp_weights()
    model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(2, 2), mesh=x.device_mesh)
    return without, outcome(fsdp_weights)

for name in sys.argv[1:]:
    if not os.fork():
        try:
            print(json.dumps({name: globals()[name]()}), flush=True)
        except BaseException:
            print(json.dumps({name: traceback.format_exc()}), flush=True)
        os._exit(0)
    os.wait()
'''
GROUPS = [["changes"], ["moved_class", "new_keyword", "moved_cache_guards", "moved_backward", "moved_fsdp_forward"]]


@cache
def results(group):
    command = [sys.executable, "-c", JOBS, *GROUPS[group]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return {name: value for line in done.stdout.splitlines() for name, value in json.loads(line).items()}


def result_of(job):
    found = results(next(i for i, group in enumerate(GROUPS) if job in group))[job]
    assert not isinstance(found, str), found
    return found


def targets(stage):
    """Under the names of the modules that define them."""
    places = [place_of(patch) for patch in PATCHES.values() if patch.applies and patch.stage == stage]
    return {
        f"{owner.__module__}:{owner.__name__}.{name}" if isinstance(owner, type) else f"{owner.__name__}:{name}"
        for owner, name in places
    }


@pytest.mark.cpu_only
@pytest.mark.oldest_torch
def test_torchs_attributes_change_as_the_table_says():
    at_import, at_mesh, at_plain_graph, at_our_graph = result_of("changes")
    assert at_import == [] and at_plain_graph == []
    # DTensor has names of its own for the two lists of foreach types.
    assert {name for name in at_mesh if not name.startswith("torch.distributed.tensor:")} == targets("mesh") - {
        "sys:meta_path"
    }
    assert set(at_our_graph) == targets("compiler")


def attributes_changed_by(source):
    """The attributes of names from torch that this code assigns to, or replaces with `setattr` or `patch.object`."""
    tree, of_torch = ast.parse(source), {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = {x.asname or x.name: getattr(node, "module", x.name) for x in node.names}
            of_torch |= {name for name, path in paths.items() if path.partition(".")[0] == "torch"}
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=owner, attr=name, ctx=ast.Store())
                | ast.Call(
                    func=ast.Name(id="setattr") | ast.Attribute(attr="object"),
                    args=[owner, ast.Constant(value=name), *_],
                )
            ) if ast.unparse(owner).partition(".")[0] in of_torch:
                yield name


def test_code_that_changes_torch_by_itself_has_a_row_in_the_table():
    rows = [patch for patch in PATCHES.values() if patch.stage is None]
    listed = {(patch.made_in, patch.target.replace(":", ".").rpartition(".")[2]) for patch in rows}
    modules = {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    found = {(module, name) for module, path in modules.items() for name in attributes_changed_by(path.read_text())}
    found -= {("shardwise._torch.backports", "_pg_names")}  # inside the patch "names of groups"
    assert {(module, name) for module, name in found - listed if name != "allow_tf32"} == set()  # a public setting
    assert {patch.made_in for patch in rows} <= set(modules)


def test_changes_to_torch_are_noticed():
    source = "import torch.nn as nn; nn.Module.a = 1; patch.object(torch.fx, 'b', 2); setattr(nn, 'c', 3); own.d = 4"
    assert sorted(attributes_changed_by(source)) == ["a", "b", "c"]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_moved_name_is_an_error_only_for_graphs_with_shardwise():
    plain, ours, plain_again, eager = result_of("moved_class")
    assert (plain, plain_again, eager) == ("trained", "trained", 6)
    assert ours.startswith("ShardError: shardwise cannot support torch.compile") and "AOTDedupeWrapper" in ours


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_new_keyword_is_passed_on():
    assert result_of("new_keyword") == [True, "trained", "trained"]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_cache_that_has_changed_is_bypassed_for_our_graphs_only():
    enabled, (warning,) = result_of("moved_cache_guards")
    assert enabled == [False, True] and "cannot support the cache of compiled graphs" in warning


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_patch_that_gradients_need_is_never_left_out():
    refusal, plain = result_of("moved_backward")
    assert refusal.startswith("ShardError: shardwise cannot support split tensors") and plain == "trained"
    without_fsdp, refusal = result_of("moved_fsdp_forward")
    assert without_fsdp == {} and refusal.startswith("ShardError: shardwise cannot support synced weights under FSDP2")


def test_a_function_that_torch_defines_but_no_longer_calls_is_noticed():
    module = "torch.distributed.fsdp._fully_shard._fsdp"
    check_use(f"{module}_state", "pre_forward(")
    with pytest.raises(AttributeError, match="no longer uses pre_forward"):
        check_use(f"{module}_param_group", "pre_forward(")


@pytest.mark.mesh(1)
def test_another_librarys_subclass_gets_torchs_own_message(mesh):
    x = split(torch.ones(3), mesh, 0).requires_grad_()
    torch.compile(torch.sin, backend="aot_eager")(x).sum().backward()

    y = torch.compile(lambda x: x * 2, backend="aot_eager")(TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_())
    grad = TwoTensor(torch.ones(3), torch.ones(3))
    grad.__tensor_flatten__ = lambda: (["a", "b"], "other metadata")
    with pytest.raises(RuntimeError, match="guessed its\nmetadata incorrectly"):
        y.backward(grad)


@pytest.mark.mesh(2)
def test_a_plain_graph_takes_a_split_gradient(mesh):
    x = torch.randn(5, requires_grad=True)
    (torch.compile(torch.sin, backend="aot_eager")(x) * split(torch.arange(5.0), mesh, 0)).sum().backward()
    assert_close(x.grad, x.cos() * torch.arange(5.0))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_compiled_autograd_stays_on_for_a_model_without_shardwise(mesh, compiled):
    def ours(x):
        return shardwise.shard(x, 0, mesh).square().sum()

    def captures(loss):
        counters.clear()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return counters["compiled_autograd"]["captures"]

    x = torch.randn(5, requires_grad=True)
    with pytest.warns(UserWarning, match="without compiled autograd"):
        assert captures((torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(x)) == 0
    assert captures(x.square().sum()) == 1
    assert_close(x.grad, 4 * x.detach())
