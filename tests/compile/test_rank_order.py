"""Ranks compile alone, and their graphs differ. Under Inductor they must still make the same collectives in order.

One process is each rank in turn, in a pretended world. It runs the code that Inductor generates, with the C++ kernels
left unbuilt: the values mean nothing, but every call is made, and calls that disagree are reported and do not hang.
"""

import math
import random
from collections import deque
from itertools import count, pairwise
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard

import shardwise
from shardwise import ShardTensor
from shardwise._comm.observers import OBSERVERS, Observer
from shardwise._compile import dynamic_dims
from shardwise._graph import bucket_op, collective_op, multi_step_op
from shardwise._graph.descriptors import work_of
from shardwise._torch.distributed import fake_world
from tests.compare import check, split
from tests.traffic import transport

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")

# Each line keeps the shape (2, 6, height, width). X and Y are earlier tensors, P placements, and D a dim of space.
FAMILIES = {
    "reshard": ["moved(X, P)", "moved(X.sin(), P) + Y", "moved(X, P).cos()"],
    "halo": ["F.conv2d(X, kernel, padding=1)", "F.avg_pool2d(X, 3, 1, 1)", "X.roll(2, D)"],
    "norm": ["F.group_norm(X, 2, scale, shift)", "F.batch_norm(X, None, None, scale, shift, True)", "X.softmax(D)"],
    "reduction": ["X - Y.mean((2, 3), True)", "X * Y.amax(D, True)", "X.cumsum(D)", "X * Y.sum()"],
    "attention": ["attend(X, Y, Y)", "attend(X, X, X, is_causal=True)"],
    "ring": ["X + attend(X[:1, :1], Y[:1, :1], Y[:1, :1])"],
    "repeat": [
        "moved(X, P) * moved(X, P)",
        "moved(X.sin(), P) * moved(X, P)",
        "X.sum() * Y + X.sum()",
        "X * scale.view(6, 1, 1) + X * shift.view(6, 1, 1)",  # two gradients that are both zeros on an empty piece
    ],
}
NAMES = {"F": F, "attend": F.scaled_dot_product_attention, "Shard": Shard, "Partial": Partial, "Replicate": Replicate}
NAMES["moved"] = lambda x, placements: shardwise.redistribute(x, placements=placements)


class Program:
    """A function with a line of each of `families`, and splits of its two inputs.

    Its first result is trained. The second gets no gradient, and lines that neither needs are dead.
    """

    def __init__(self, seed, mesh_shape, families=tuple(FAMILIES)):
        self.seed, self.mesh_shape, rng = seed, mesh_shape, random.Random(seed)
        names, lines = ["a", "b"], []
        options = ["Shard(1)", "Shard(2)", "Shard(3)"] * 3 + ["Shard(0)", "Partial()", "Replicate()"]
        for family in rng.sample(families, len(families)):
            line = rng.choice(FAMILIES[family]).replace("X", rng.choice(names)).replace("Y", rng.choice(names))
            placements = ", ".join(rng.choice(options) for _ in mesh_shape)
            line = line.replace("D)", f"{rng.choice([2, 3])})").replace("D,", f"{rng.choice([2, 3])},")
            names.append(f"t{len(lines)}")
            lines.append(f"{names[-1]} = {line.replace(' P)', f' [{placements}])')}")
        made = rng.sample(names[2:], len(lines))
        self.define([*lines, f"return {' + '.join(made[:-2] or made)}, {made[-1]}"])
        self.dims = [[2, *(rng.choice([2, 3]) for _ in mesh_shape[1:])] for _ in "ab"]

    def define(self, lines):
        self.source = "\n    ".join(["def function(a, b, kernel, scale, shift):", *lines])

    def function(self):
        names = dict(NAMES)
        exec(self.source, names)
        return names["function"]

    def inputs(self, mesh, call):
        """Whole tensors and their splits. `a` has an empty piece in even calls, and the other cuts fall anywhere."""
        rng, values = random.Random(f"{self.seed} {call}"), torch.Generator().manual_seed(call)
        shape = (2, 6, rng.randint(9, 16), rng.randint(7, 12))
        wholes = [
            torch.randn(size, generator=values, dtype=torch.float64, device="cpu").to(mesh.device_type).requires_grad_()
            for size in (shape, shape, (6, 6, 3, 3), (6,), (6,))
        ]

        def anywhere(total, pieces):
            cuts = sorted(rng.randint(0, total) for _ in range(pieces - 1))
            return [stop - start for start, stop in pairwise([0, *cuts, total])]

        def with_empty(total, pieces):
            sizes = anywhere(total, pieces - 1)
            sizes.insert(rng.randrange(pieces), 0)
            return sizes

        kinds = anywhere if call % 2 else with_empty, anywhere
        return wholes, [*(split(x, mesh, dims, kind) for x, dims, kind in zip(wholes, self.dims, kinds)), *wholes[2:]]


class Log(Observer):
    """One rank's calls of the backend, and the order in which the calls in its graphs ran."""

    def __init__(self):
        self.calls, self.ran, self.serials = [], [], count()

    def on_collective(self, call):
        self.calls.append(call)

    def number(self, module):
        """Sizes cannot show that two like calls have changed places, so each is made to report its place."""
        for node in our_calls(module.graph):
            node.update_arg(3, f"{next(self.serials)} {node.args[3]}")
        module.recompile()

    def work_of(self, name):
        serial, work = name.split()[0], work_of(name)
        if not serial.isdigit():
            return work
        if type(work) is tuple:  # a bucket's mesh and axes, which only its start asks for
            self.ran[-1].append(int(serial))
            return work

        def reporting(*args):
            self.ran[-1].append(int(serial))
            return work[0](*args)

        return type(work)(reporting, *work[1:])


def our_calls(fx_graph):
    return fx_graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)


def with_fixed_sizes(function, parts):
    """The ShardTensors are made inside the graph, from constants."""
    forms = [
        (
            x.device_mesh,
            x.placements,
            {x.placements.index(p): x.piece_sizes(x.placements.index(p)) for p in x.placements},
        )
        for x in parts[:2]
    ]
    shape = parts[0].shape

    def fixed(a, b, *weights):
        return function(*(ShardTensor.from_local(x, *form, shape) for x, form in zip((a, b), forms)), *weights)

    return fixed, [*(x.to_local().detach().requires_grad_() for x in parts[:2]), *parts[2:]]


def log_of(rank, program, dynamic, calls, tamper=None):
    log = Log()

    def inner_compile(module, *args, **options):
        log.number(module)
        if tamper and not options.get("is_backward"):
            tamper(module.graph)
            module.recompile()
        return compile_fx_inner(module, *args, **options)

    def backend(module, inputs):
        return compile_fx(module, inputs, inner_compile)

    torch._dynamo.reset()
    with (
        fake_world(rank, math.prod(program.mesh_shape)),
        patch.object(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),
        # The pretended backend fills the result from the input, and refuses an empty one.
        patch.object(dist.ProcessGroup, "alltoall_base", lambda *_: Mock()),
        patch.object(dynamic_dims, "STATIC_FIRST", False),
        patch.object(bucket_op, "work_of", log.work_of),
        patch.object(collective_op, "work_of", log.work_of),
        patch.object(multi_step_op, "work_of", log.work_of),
        config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": True, "compile_threads": 1}),
        transport("runs" if program.seed % 3 == 2 else "packed"),
    ):
        mesh, function = init_device_mesh("cpu", program.mesh_shape), program.function()
        for call in range(calls):
            parts = program.inputs(mesh, call)[1]
            run, parts = (function, parts) if dynamic else with_fixed_sizes(function, parts)
            OBSERVERS.append(log)
            try:
                log.ran.append([])
                trained, _ = torch.compile(run, backend=backend, fullgraph=True, dynamic=dynamic and None)(*parts)
                log.ran.append([])
                trained.sum().backward()
            finally:
                OBSERVERS.remove(log)
    torch._dynamo.reset()
    ran = {serial for serials in log.ran for serial in serials}
    assert ran == set(range(next(log.serials))), f"Inductor dropped a call on rank {rank}"
    assert all(serials == sorted(set(serials)) for serials in log.ran), f"Inductor moved a call on rank {rank}"
    return log


def play(logs):
    """Make the ranks' calls as if each blocked until all of its group had come. Returns how many there were."""
    queues = [deque(log.calls) for log in logs]
    for played in count():
        if not any(queues):
            return played
        heads = [queue[0] if queue else None for queue in queues]
        groups = (h.ranks for h in heads if h and all(heads[rank] and heads[rank].ranks == h.ranks for rank in h.ranks))
        ranks = next(groups, None)
        assert ranks, f"the ranks wait for each other after {played} calls: {heads}"
        calls = [queues[rank].popleft() for rank in ranks]
        assert len({(c.kind, c.what, None if c.sent else c.bytes) for c in calls}) == 1, f"the calls differ: {calls}"
        sent, got = [tuple(c.sent) for c in calls if c.sent], [c.got for c in calls if c.got]
        assert sent == list(zip(*got)), f"the calls differ in size: {calls}"


def assert_ranks_agree(program, dynamic, calls=1, tamper=None):
    """`tamper` changes the forward graph of rank 1 as Inductor receives them."""
    ranks = range(math.prod(program.mesh_shape))
    try:
        logs = [log_of(rank, program, dynamic, calls, tamper if rank == 1 else None) for rank in ranks]
        assert play(logs) and all(any(log.ran) for log in logs), "nothing was compared"
    except Exception as error:
        error.add_note(f"seed {program.seed}, dims {program.dims}:\n{program.source}")
        raise


@pytest.mark.parametrize(
    ("seed", "families", "dynamic"),
    [(0, ["reshard", "norm", "attention", "repeat"], False), (1, ["halo", "reduction", "ring"], True)],
    ids=["static", "dynamic"],
)
@pytest.mark.slow
def test_ranks_agree_on_short_programs(seed, families, dynamic):
    assert_ranks_agree(Program(seed, (2,), families), dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 18))
def test_ranks_agree_with_fixed_sizes(seed):
    assert_ranks_agree(Program(seed, (2, 2) if seed % 2 else (3,)), dynamic=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 27))
def test_ranks_agree_with_dynamic_sizes(seed):
    """In the second call, some ranks may keep their graph while others compile anew."""
    families = (2 * list(FAMILIES))[seed % 7 :][:3]
    assert_ranks_agree(Program(seed, (2, 2) if seed % 3 == 0 else (3,), families), dynamic=True, calls=2)


@pytest.mark.slow
@pytest.mark.mesh(3, timeout=900)
def test_a_program_gives_the_values_of_one_process_on_real_ranks(mesh):
    program = Program(30, mesh.shape)
    wholes, parts = program.inputs(mesh, 0)
    function = program.function()
    check(function, wholes, parts, run=torch.compile(function, fullgraph=True))


def swap(fx_graph):
    first, second = our_calls(fx_graph)
    first.args, second.args = (first.args[0], *second.args[1:]), (second.args[0], *first.args[1:])


@pytest.mark.slow
def test_the_check_sees_like_calls_change_places():
    program = Program(0, (2,))
    program.define(["return moved(a, [Shard(3)]), moved(a, [Shard(3)])"])
    with pytest.raises(AssertionError, match="moved a call on rank 1"):
        log_of(1, program, False, 1, swap)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("moved(a, [Shard(1)]), moved(b, [Shard(3)])", "calls differ"),
        ("moved(b, [Shard(3)]), moved(a, [Shard(3)])", "calls differ in size"),
        pytest.param("moved(a, [Shard(3)]), b", "calls differ|wait for each other", marks=pytest.mark.slow),
    ],
    ids=["layout", "order", "missing"],
)
def test_the_check_sees_ranks_that_disagree(other, words):
    program, logs = Program(0, (2,)), []
    for rank, line in enumerate(["moved(a, [Shard(3)]), moved(b, [Shard(3)])", other]):
        program.define([f"return {line}"])
        logs.append(log_of(rank, program, False, 1))
    with pytest.raises(AssertionError, match=words):
        play(logs)
