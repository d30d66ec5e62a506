"""`shardwise.rule` for autograd Functions, Python functions and modules, and what it can say about a kernel."""

import functools
import importlib
import inspect
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import GatherWarning, ShardError, ShardTensor
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import TABLE_ROWS
from tests.compare import KINDS, check, split
from tests.traffic import traffic

MESHES = pytest.mark.mesh(2, 3, (2, 2))


def plain(*tensors):
    """As a fused kernel does, each of those below refuses what has no memory."""
    assert not any(isinstance(x, ShardTensor) for x in tensors)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps, weight, bias=None):
        plain(x, weight)
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        return x.cumsum(-1) * weight + (eps if bias is None else bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows = tuple(range(x.ndim - 1))
        dx, dw = (grad * weight).flip(-1).cumsum(-1).flip(-1), (grad * x.cumsum(-1)).sum(rows)
        return (dx, None, dw, grad.sum(rows)) if ctx.has_bias else (dx, None, dw)


scale = Scale.apply


def scan(q, k, decay, state=None):
    """Each head of `k` serves a run of heads of `q`."""
    plain(q, k, decay)
    y = (q * k.repeat_interleave(q.shape[2] // k.shape[2], 2)).cumsum(1) * decay[:, None]
    y = y if state is None else y + state[:, None]
    return y, y[:, -1]


def smooth(x, weight, mode):
    plain(x, weight)
    return F.conv1d(F.pad(x, (weight.shape[-1] - 2, 1), mode), weight)


def loss(x, weight, target, ignore_index=-100, reduction="mean"):
    plain(x, weight, target)
    each = F.cross_entropy(x @ weight, target, ignore_index=ignore_index, reduction="none")
    return each if reduction == "none" else each.sum() / ((target != ignore_index).sum() if reduction == "mean" else 1)


def centre(x):
    plain(x)
    return x.mean(0)


def update(x, state):
    plain(x, state)
    state.mul_(0.5).add_(x.sum(1))
    return x * state[:, None].clone(), state


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay, self.mix = nn.Parameter(torch.randn(4)), nn.Linear(3, 3)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        plain(x)
        return self.mix(x).cumsum(1) * self.decay[:, None] + self.shift[:, None]


@functools.cache
def describe():
    shardwise.rule(Scale, "... _, _, _ -> ... _")
    shardwise.rule(scan, "q: b _ h _, k: b _ h _, decay: h, state: b h _ -> b _ h _, b h _", grouped="h")
    shardwise.rule(smooth, "b _ t, _ _ _ -> b _ t", halo=lambda weight: {"t": (weight.shape[-1] - 2, 1)})
    rows, count = "n _, _ _, n ->", lambda target, ignore_index: (target != ignore_index).sum()
    shardwise.rule(loss, rows, mean="n", count=count, when={"reduction": "mean"})
    shardwise.rule(loss, rows, summed="n", when={"reduction": "sum"})
    shardwise.rule(loss, f"{rows} n", when={"reduction": "none"})
    shardwise.rule(centre, "n c -> c", mean="n")
    shardwise.rule(update, "b _ c, b c -> b _ c, b c", written="state")
    shardwise.rule(Gate, "b _ h _, self.decay: h, self.shift: h -> b _ h _")


def tensors(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def cases():
    """Each is a function, its arguments, and the dim along which each is split."""
    x, w, bias, q, k, decay, state = tensors((5, 4), (4,), (4,), (1, 7, 4, 3), (1, 7, 2, 3), (4,), (1, 4, 3))
    signal, taps, table = tensors((1, 2, 9), (2, 2, 4), (4, 6))
    target = torch.tensor([-100, -100, -100, 1, 5])
    return {
        "function": (lambda x, w: Scale.apply(x, 0.5, w), (x, w), (0, None)),
        "alias": (lambda x, w, bias: scale(x, 0.5, w, bias), (x, w, bias), (0, None, None)),
        "heads": (lambda q, k, decay, state: scan(q, k, decay, state=state), (q, k, decay, state), (1, 1, None, None)),
        "split heads": (scan, (q, k, decay), (2, None, None)),
        "halo": (lambda x, w: smooth(x, w, "replicate"), (signal, taps), (2, None)),
        "mean": (loss, (x, table, target), (0, None, 0)),
        "sum": (lambda *args: loss(*args, reduction="sum"), (x, table, target), (0, None, None)),
        "each": (lambda *args: loss(*args, reduction="none"), (x, table, target), (0, None, 0)),
        "rows": (centre, (x,), (0,)),
        "write": (update, (*tensors((1, 5, 4)), *tensors((1, 4))), (2, 1)),
    }


def parts_of(wholes, dims, mesh, kind):
    return [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(wholes, dims)]


@MESHES
@pytest.mark.oldest_torch
def test_kernels_run_on_pieces(mesh):
    describe()
    for function, wholes, dims in cases().values():
        for kind in KINDS:
            with shardwise.no_gather():
                check(function, wholes, parts_of(wholes, dims, mesh, kind))


@pytest.mark.mesh(2)
@pytest.mark.oldest_torch
@pytest.mark.parametrize("kind", ["empty", pytest.param("ragged", marks=pytest.mark.slow)])
def test_kernels_compile_whole(mesh, kind):
    describe()
    for function, wholes, dims in cases().values():
        torch.compiler.reset()
        run = torch.compile(function, backend="aot_eager", fullgraph=True)
        with shardwise.no_gather():
            check(function, wholes, parts_of(wholes, dims, mesh, kind), run=run)


@pytest.mark.mesh(3)
def test_kernels_are_checkpointed(mesh):
    describe()
    for name, (function, wholes, dims) in cases().items():
        if name != "write":
            run = functools.partial(checkpoint, function, use_reentrant=False)
            check(function, wholes, parts_of(wholes, dims, mesh, "empty"), run=run)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("compiled", [False, True])
def test_module_class_with_weights_that_follow_the_heads(mesh, compiled):
    describe()
    gate, (x,) = Gate().double(), tensors((1, 6, 4, 3))
    call = lambda gate, x: gate(x)  # noqa: E731
    run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else None
    with shardwise.no_gather():
        y = check(call, (x,), (split(x, mesh, 1, "ragged"),), module=gate, run=run)
    assert y.placements[0].dim == 2
    assert isinstance(gate.decay, nn.Parameter)


@pytest.mark.mesh(2)
def test_write_without_gradients_goes_to_the_piece_itself(mesh):
    describe()
    x, state = torch.randn(1, 5, 4), torch.randn(1, 4)
    with torch.no_grad():
        parts = split(x, mesh, 2, "chunk"), split(state, mesh, 1, "chunk")
        with traffic() as seen:
            _, same = update(*parts)
        kept = state.clone()
        update(parts[0], kept)
        update(x, state)
    assert same is parts[1] and seen.count == 0
    assert_close((shardwise.full(same), kept), (state, state))


@functools.cache
def ops():
    @torch.library.custom_op("test_rules::add_to", mutates_args=("total",))
    def add_to(x: Tensor, total: Tensor) -> None:
        total += x.cumsum(-1)

    shardwise.rule(add_to, "n _, n _ -> n _")
    return add_to


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("compiled", [False, True])
def test_op_that_writes_to_an_argument(mesh, compiled):
    add_to, wholes = ops(), (torch.randn(5, 3), torch.randn(5, 3))

    def step(x, total):
        add_to(x, total)
        return total * 2

    for kind in KINDS:
        run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else None
        with shardwise.no_gather():
            check(step, wholes, (split(wholes[0], mesh, 0, "chunk"), split(wholes[1], mesh, 0, kind)), run=run)


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    ("dims", "why"),
    [
        ("b _ h _, b _ h _, h -> b _ h _, b h _", "size 4 in 'q' and 2 in 'k'.*grouped='h'"),
        ("q: b _ _ _, k: b _ _ _ -> b _ _ _, b _ _", "no entry for the tensor 'decay'"),
        ("b _ h, b _ h, h -> b _ h", "numbers of dims"),
        ("b _ _ _, b _ _ _, _ -> b _ _ _, b _ _", "needs the split dim whole"),
    ],
)
def test_rule_that_cannot_be_used_says_why_and_gathers(mesh, dims, why):
    def kernel(q, k, decay):
        return scan(q, k, decay)

    shardwise.rule(kernel, dims)
    wholes = tensors((1, 7, 4, 3), (1, 7, 2, 3), (4,))
    parts = parts_of(wholes, (1, 1, None), mesh, "ragged")
    with shardwise.no_gather(), pytest.raises(ShardError, match=f"kernel at .*test_rules.py.*{why}"):
        kernel(*parts)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)
        check(kernel, wholes, parts)


@pytest.mark.mesh(2)
def test_result_of_another_size_is_refused(mesh):
    def double(x):
        return x.repeat(2, 1)

    shardwise.rule(double, "n _ -> n _")
    with pytest.raises(ShardError, match="is not true of"):
        double(split(torch.randn(4, 2), mesh, 0, "chunk"))


@pytest.mark.mesh(2)
def test_graph_break_in_a_kernel(mesh):
    @torch.compiler.disable
    def hidden(x):
        plain(x)
        return x.cumsum(1)

    def breaking(x):
        torch._dynamo.graph_break()
        plain(x)
        return x.cumsum(1)

    (x,) = tensors((5, 3))
    for kernel in (hidden, breaking):
        shardwise.rule(kernel, "n _ -> n _")
        step = lambda x: kernel(x.sin()).cos()  # noqa: B023, E731
        check(step, (x,), (split(x, mesh, 0, "empty"),), run=torch.compile(step, backend="aot_eager"))


@pytest.mark.mesh(2)
def test_name_applies_when_its_module_is_imported(mesh):
    shardwise.rule("late_*:running", "n _ -> n _")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "late_kernels.py").write_text(
            "def running(x, dim=1):\n    x.data_ptr()\n    return x.cumsum(dim)\n"
        )
        sys.path.append(folder)
        try:
            running = importlib.import_module("late_kernels").running
        finally:
            sys.path.remove(folder)
            del sys.modules["late_kernels"]
    (x,) = tensors((5, 3))
    with shardwise.no_gather():
        check(running, (x,), (split(x, mesh, 0, "ragged"),))
    assert str(inspect.signature(running)) == "(x, dim=1)"


@pytest.mark.parametrize(
    ("dims", "options", "complaint"),
    [
        ("y: n -> n", {}, "argument names"),
        ("x: n, n -> n", {}, "named entries last"),
        ("n -> n", {"halo": {"t": 1}}, "no label"),
        ("n -> n", {"halo": 1}, "rows by label"),
        ("n -> n", {"halo": {"n": -1}}, "from 0 up"),
        ("n ->", {"halo": {"n": 1}, "summed": "n"}, "count twice"),
        ("n ->", {"count": lambda x: 1}, "without `mean`"),
        ("n ->", {"mean": "n", "count": lambda y: 1}, "argument names"),
        ("n -> n", {"when": {"mode": 1}}, "argument names"),
    ],
)
def test_bad_rule_is_refused(dims, options, complaint):
    with pytest.raises(ShardError, match=complaint):
        shardwise.rule(lambda x: x, dims, **options)


@pytest.mark.mesh(2)
def test_what_would_be_silently_wrong_is_refused(mesh):
    x, weight = tensors((4, 3), (3,))
    refused = {"no argument": lambda x: x * weight, "random numbers": lambda x: F.dropout(x)}
    for complaint, kernel in refused.items():
        shardwise.rule(kernel, "n _ -> n _")
        with pytest.raises(ShardError, match=complaint):
            kernel(split(x, mesh, 0, "empty"))

    def shifted(x, bias=None, weight=None):
        return x * weight

    shardwise.rule(shifted, "n _, n, _ -> n _")
    with shardwise.no_gather(), pytest.raises(ShardError, match="Name their arguments"):
        shifted(split(x, mesh, 0, "chunk"), weight=weight)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_draw_is_refused_in_compiled_code_too(mesh, fullgraph):
    def attend(x, p):
        return F.dropout(F.scaled_dot_product_attention(x, x, x), p)

    def model(x, p):
        return attend(x + 0 * torch.rand(()), p)

    shardwise.rule(attend, "n _ _ _ -> n _ _ _")
    (x,) = tensors((4, 2, 3, 8))
    part, compiled = split(x, mesh, 0), torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    assert_close(compiled(part, 0).full_tensor(), model(x, 0))
    with pytest.raises(ShardError, match="random numbers"):
        compiled(part, 0.5)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("is_tagged", [False, True])
def test_a_draw_inside_a_custom_op_is_refused(mesh, is_tagged):
    tags = (torch.Tag.nondeterministic_seeded,) * is_tagged

    @torch.library.custom_op(f"test_rules::noisy_{is_tagged}", mutates_args=(), tags=tags)
    def noisy(x: Tensor, p: float) -> Tensor:
        return x + p * torch.rand_like(x) if p else x + 1

    noisy.register_fake(lambda x, p: torch.empty_like(x))
    shardwise.rule(noisy, "n _ -> n _")
    x, compiled = torch.randn(6, 4), torch.compile(lambda x, p: noisy(x, p), backend="aot_eager", dynamic=False)
    for kind in KINDS:
        for run in [noisy, compiled] if is_tagged and kind == "ragged" else [noisy]:
            part = split(x, mesh, 0, kind)
            with shardwise.no_gather():
                assert_close(run(part, 0.0).full_tensor(), x + 1)
            for _ in range(2):  # the second call has a cached program
                with pytest.raises(ShardError, match="random numbers"):
                    run(part, 0.5)


@pytest.mark.mesh(2)
def test_a_random_custom_op_compiles_where_its_rule_is_limited(mesh):
    @torch.library.custom_op("test_rules::dropping", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
    def dropping(x: Tensor, drop_rate: float) -> Tensor:
        return F.dropout(x, drop_rate) + 1

    dropping.register_fake(lambda x, drop_rate: torch.empty_like(x))
    shardwise.rule(dropping, "n _ -> n _", when={"drop_rate": 0.0})
    x, compiled = torch.randn(6, 4), torch.compile(lambda x: dropping(x, 0.0), backend="aot_eager", fullgraph=True)
    with shardwise.no_gather():
        assert_close(compiled(split(x, mesh, 0, "ragged")).full_tensor(), x + 1)


@pytest.mark.mesh(2, 3)
def test_kernel_that_adds_a_sum_to_an_argument(mesh):
    def accumulate(x, total):
        plain(x, total)
        total += x.sum(0)

    shardwise.rule(accumulate, "n c, c -> c", summed="n", written="total")
    wholes = torch.randn(5, 3), torch.randn(3)
    for kind in KINDS:
        step = lambda x, total: (accumulate(x, total), total * 2)[1]  # noqa: E731
        check(step, wholes, (split(wholes[0], mesh, 0, kind), wholes[1]))


@pytest.mark.mesh(2)
def test_module_keeps_a_buffer_that_it_replaces(mesh):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.calls

    shardwise.rule(Counting, "n -> n")
    module = Counting()
    module(split(torch.ones(4), mesh, 0, "chunk"))
    assert module.calls == 1


def test_every_rule_of_a_library_is_well_formed():
    rules = [(name, entry) for name, entry in TABLE_ROWS if isinstance(entry.runner, KernelRule)]
    assert len(rules) > 50
    errors = {name: entry.runner.find_error(None, None) for name, entry in rules}
    assert {name: error for name, error in errors.items() if error} == {}
