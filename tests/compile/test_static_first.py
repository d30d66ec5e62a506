"""A function's first graph is static, and later ones serve any split. Other tests get symbols from the first call."""

import random
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import shardwise
from shardwise._compile import dynamic_dims
from tests.compare import check, split
from tests.compile import test_random_programs, test_rank_order

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def softmax(x):
    return x.softmax(0)


def graphs_for(mesh, splits, function=softmax, mark=None, **options):
    """Whether each graph that these splits need has symbols. A split of None stands for a plain tensor."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, **{"fullgraph": True, **options})

    def run(x):
        if mark:
            mark(x)
        return compiled(x)

    with patch.object(dynamic_dims, "STATIC_FIRST", True):
        for sizes in splits:
            torch.manual_seed(0)
            whole = torch.randn(sum(sizes or [9]), 3, device=mesh.device_type, requires_grad=True)
            check(function, [whole], [shardwise.shard(whole, 0, mesh, sizes=sizes) if sizes else whole], run=run)
    inputs = [[n.meta["example_value"] for n in graph.graph.find_nodes(op="placeholder")] for graph in counter.graphs]
    return [any(isinstance(x, torch.SymInt) for x in values) for values in inputs]


@pytest.mark.mesh(3, timeout=300)
@pytest.mark.oldest_torch
def test_all_sizes_become_dynamic_at_the_first_change(mesh):
    """Only the cuts of two ranks change at first, so torch alone would need a graph for each of these splits."""
    assert graphs_for(mesh, [(4, 4, 4), (4, 4, 4), (4, 3, 5), (6, 3, 3), (7, 9, 2), (4, 4, 4)]) == [False, True]
    assert graphs_for(mesh, [(7, 9, 2)]) == [False], "a reset forgets the earlier splits"


@pytest.mark.mesh(2, timeout=300)
def test_a_graph_of_plain_tensors_does_not_count_as_the_first(mesh):
    assert graphs_for(mesh, [None] * mesh.get_local_rank() + [(4, 5)], dynamic=False)[-1] is False


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("way", ["dynamic=True", "mark_dynamic", "maybe_mark_dynamic"])
@pytest.mark.oldest_torch
def test_the_static_graph_can_be_skipped(mesh, way):
    options = {"dynamic": True} if "=" in way else {"mark": lambda x: getattr(torch._dynamo, way)(x, 0)}
    assert graphs_for(mesh, [(4, 5), (7, 4), (2, 8)], **options) == [True]


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.oldest_torch
def test_a_mark_passes_a_graph_break(mesh):
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.softmax(0)

    def mark(x):
        torch._dynamo.maybe_mark_dynamic(x, 0)

    assert graphs_for(mesh, [(4, 5), (7, 4)], function, mark, fullgraph=False) == [True, True]


@pytest.mark.mesh(2, timeout=300)
def test_a_rank_returns_to_its_static_graph_alone(mesh):
    """Rank 1's dynamic graph is for a piece of one row, while rank 0's also serves the first split."""
    assert graphs_for(mesh, [(4, 5), (8, 1), (4, 5)]) == [False, True]


def compare_mixed(mesh, function, wholes, parts, source):
    """Even ranks have a static graph and odd ones a dynamic one, as when the first split comes back."""
    torch.compiler.reset()
    with patch.object(dynamic_dims, "STATIC_FIRST", mesh.get_rank() % 2 == 0):
        try:
            check(function, wholes, parts, run=torch.compile(function, backend="aot_eager", fullgraph=True))
        except Exception as error:
            raise AssertionError(f"{parts[0]!r}:\n{source}") from error


def seeds(quick, count):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count))]


@pytest.mark.mesh(3, timeout=600)
@pytest.mark.parametrize("seed", seeds(1, 12))
def test_static_and_dynamic_graphs_of_layers_make_the_same_collectives(mesh, seed):
    rng = random.Random(seed)
    source, function = test_random_programs.program(rng, 5)

    def anywhere(total, pieces):
        return [b - a for a, b in pairwise([0, *sorted(rng.randint(0, total) for _ in range(pieces - 1)), total])]

    shapes = (2, 4, rng.choice([12, 17, 24]), rng.choice([12, 17, 24])), (4, 4, 3, 3), (4,), (4,)
    x, *weights = (torch.randn(s, dtype=torch.float64, device=mesh.device_type).requires_grad_() for s in shapes)
    part = split(x, mesh, rng.choice([2, 3]), ["chunk", "ragged", anywhere, "empty"][seed % 4])
    compare_mixed(mesh, function, [x, *weights], [part, *weights], source)


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("seed", seeds(0, 4))
def test_static_and_dynamic_graphs_of_two_inputs_make_the_same_collectives(mesh, seed):
    program = test_rank_order.Program(seed, mesh.shape)
    compare_mixed(mesh, program.function(), *program.inputs(mesh, seed), program.source)
