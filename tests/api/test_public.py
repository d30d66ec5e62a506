"""The public API is released. A name or a signature here may be added to, but not removed or changed."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import shardwise
from shardwise import ShardTensor, collectives, parallel, testing
from shardwise._api.factories import Options
from shardwise._tools.trace import Choice
from shardwise.testing._pool import RankReport

ROOT = Path(__file__).parents[2]
API = (ROOT / "docs/api.md").read_text()
LAYER = "(*, input_layouts=None, output_layouts=None, use_local_output=True)"

# As the API page writes them. A name without arguments is a module, an error type or a property.
PUBLIC = {
    shardwise: [
        "DataLoader(dataset, dim, device_mesh=None, *, batch_size=1, shuffle=False, sampler=None, batch_sampler=None, "
        "seed=0, drop_last=False, collate_fn=None, data_mesh=None, **options)",
        "GatherWarning",
        "Lazy(source, *, dtype=None, region=None, variable=None)",
        "ScalingWarning",
        "ShardError",
        "ShardTensor",
        "collectives",
        "parallel",
        "testing",
        "arange(start, end=None, step=1, *, dim=0, **options)",
        "debug(timeout=None)",
        "empty(*size, dim, **options)",
        "exact_random()",
        "full(x, *, grad_placements=None)",
        "gather(batch, *, dst=0)",
        "init(shape=None, names=None, *, split=None, timeout=None, device_type=None)",
        "linspace(start, end, steps, *, dim=0, **options)",
        "load(source, dim, device_mesh=None, *, sizes=None, dtype=None, region=None, variable=None)",
        'local_map(function, *, halo=0, edge="constant", placements=None)',
        "no_gather(*, strict=False)",
        "no_sync(model)",
        "ones(*size, dim, **options)",
        "order_graph(edge_index, positions=None, *, num_nodes=None, ranks=None, method=None)",
        "plan(step, *args, dim=None, ranks=None, sizes=None, device=None, memory=None, fsdp=None, fsdp_offload=False)",
        "tile(module, dim, size=8192)",
        "rand(*size, dim, **options)",
        "randint(low, high, size, *, dim, **options)",
        "randn(*size, dim, **options)",
        "redistribute(x, device_mesh=None, placements=None, *, sizes=None, async_op=False)",
        'rule(op, dims=None, *, summed="", whole="", added="", grouped="", written="", unread="", halo=None, mean="", '
        'count=None, when=None, attention="", pads=False)',
        "save(target, x, *, region=None, variable=None, dims=None, coords=None, attrs=None, global_attrs=None, "
        "compression=None)",
        "scatter(batch, dim, device_mesh=None, *, sizes=None, src=0)",
        "set_attention(*, ulysses_degree=None, fused_dropout=None)",
        "shard(batch, dim, device_mesh=None, *, sizes=None)",
        "show(x)",
        "split(model, dim, device_mesh=None, *, methods=None, whole=())",
        "sync(model, device_mesh=None)",
        "unsplit(model)",
        "trace()",
        "zeros(*size, dim, **options)",
    ],
    ShardTensor: [
        "device_mesh",
        "placements",
        "from_dtensor(dtensor)",
        'from_local(local, device_mesh, placements, sharding_shapes="infer", global_shape=None)',
        "full_tensor(*, grad_placements=None)",
        "piece_offsets(mesh_dim=0)",
        "piece_sizes(mesh_dim=0)",
        "rebalance()",
        "redistribute(device_mesh=None, placements=None, *, sizes=None, async_op=False)",
        "to_dtensor()",
        "to_local(*, grad_placements=None)",
    ],
    collectives: [
        'all_gather(x, dim, group, *, sizes="infer")',
        "all_reduce(x, op, group)",
        "all_to_all(x, group, *, send_sizes=None, recv_sizes=None)",
        "broadcast(x, src, group)",
        'permute(x, destinations, group, *, sizes="infer")',
        "reduce_scatter(x, op, dim, group, *, sizes=None)",
    ],
    parallel: [
        f"ColwiseParallel{LAYER}",
        f"RowwiseParallel{LAYER}",
        "SequenceParallel(*, sequence_dim=1, use_local_output=False)",
        "PrepareModuleInput(*, input_layouts=None, desired_input_layouts=None, input_kwarg_layouts=None, "
        "desired_input_kwarg_layouts=None, use_local_output=False)",
        "PrepareModuleOutput(*, output_layouts, desired_output_layouts, use_local_output=True)",
        "parallelize_module(module, device_mesh=None, parallelize_plan=None, *, src_data_rank=0)",
    ],
    testing: [
        "RankError",
        "check(model, inputs, dim, *, ranks=3, tolerance=None, timeout=300)",
        "check_rule(kernel, inputs, *, ranks=3, tolerance=None, timeout=300)",
        "run(function, *args, ranks=2, timeout=120)",
    ],
}


def name_of(entry):
    return entry.partition("(")[0]


def names_in(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def documented(text):
    return re.search(rf"`(x\.|ShardTensor\.)?{re.escape(text)}`|^## {re.escape(text)}$", API, re.M)


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.parametrize("module", [shardwise, collectives, parallel, testing], ids=lambda module: module.__name__)
def test_a_module_has_these_names_and_no_others_of_ours(module):
    assert sorted(module.__all__) == sorted(map(name_of, PUBLIC[module]))
    for name in names_in(module) - {*module.__all__, "integrations"}:
        assert (inspect.getmodule(getattr(module, name)) or module).__name__.split(".")[0] != "shardwise", name


def test_the_tensor_adds_these_names_to_torchs():
    assert names_in(ShardTensor) - names_in(torch.Tensor) == set(map(name_of, PUBLIC[ShardTensor]))


@pytest.mark.parametrize("owner", PUBLIC, ids=lambda owner: owner.__name__)
def test_signatures_are_as_pinned_and_documented(owner):
    for entry in PUBLIC[owner]:
        name = name_of(entry)
        found = getattr(owner, name)
        assert entry == name or entry == name + arguments_of(found)
        assert documented(entry), entry


INTEGRATIONS = {
    "accelerate": ["SplitAccelerator(*args, dim, ranks=None, **kwargs)"],
    "fabric": [
        "SplitModelParallelStrategy(parallelize_fn, dim, ranks=None, **kwargs)",
        "SplitStrategy(dim, ranks=None, **kwargs)",
    ],
    "lightning": ["SplitModelParallelStrategy(dim, ranks=None, **kwargs)", "SplitStrategy(dim, ranks=None, **kwargs)"],
    "torchmetrics": ["count_once(module)"],
    "transformers": ["SplitTrainer(*args, dim=1, ranks=None, **kwargs)"],
    "trl": [f"Split{name}Trainer(*args, **kwargs)" for name in ("DPO", "GRPO", "KTO", "RLOO", "Reward", "SFT")],
}


@pytest.mark.parametrize("library", INTEGRATIONS)
def test_the_trainers_names(library):
    module = import_module(f"shardwise.integrations.{library}")
    assert [name + arguments_of(getattr(module, name)) for name in module.__all__] == INTEGRATIONS[library]
    assert all(map(documented, INTEGRATIONS[library]))


def test_error_types():
    assert issubclass(shardwise.ShardError, RuntimeError) and issubclass(shardwise.GatherWarning, UserWarning)
    assert issubclass(shardwise.ScalingWarning, UserWarning)
    assert issubclass(testing.RankError, RuntimeError)


@pytest.mark.plans
def test_attributes_of_results_and_options_of_factories():
    plan = shardwise.plan(torch.sum, torch.empty(8, device="meta"), dim=0, ranks=2)
    rank = plan.ranks[0]
    error = testing.RankError([RankReport("hung")])
    for found, pinned in [
        (names_in(shardwise.trace()), "records bytes choices"),
        (names_in(plan), "peak host bytes ranks notes shape device_type dim advice"),
        (names_in(rank), "peak host bytes records memory peak_at choices"),
        (set(vars(error)), "reports"),
        (set(Options.__annotations__), "device_mesh sizes dtype requires_grad"),
        # These unpack, so their order counts.
        (rank.records[0]._fields, "kind bytes file line module backward ranks gathered_for"),
        (rank.memory[0]._fields, "bytes file line module backward"),
        (Choice._fields, "method file line module"),
        (rank.peak_at._fields, "file line module backward"),
        (tuple(dataclasses.asdict(error.reports[0])), "outcome details"),
    ]:
        assert found == type(found)(pinned.split())
        assert all(map(documented, found)), found


def test_environment_variables():
    source = "".join(path.read_text() for path in Path(shardwise.__file__).parent.rglob("*.py"))
    found = set(re.findall(r'"(SHARDWISE_\w+)"', source))
    assert found == {"SHARDWISE_DEBUG", "SHARDWISE_DEBUG_TIMEOUT", "SHARDWISE_SHARE_GPU"}
    assert all(map(documented, found))
