"""torch.compile(fullgraph=True) under Inductor, against one process."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor, collectives, parallel
from tests.compare import check, sizes_for, split


def compiled(function, backend="inductor", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **{"fullgraph": True, **options}), counter


def randn(mesh, *shape):
    return torch.randn(shape, device=mesh.device_type, requires_grad=True)


def ragged(mesh, sizes, dim=1):
    """A whole tensor and its split, with these sizes along `dim`."""
    whole = randn(mesh, *[sum(sizes) if d == dim else n for d, n in enumerate((3, 6, 8))])
    local = whole.detach().split(list(sizes), dim)[mesh.get_local_rank()].clone()
    return whole, ShardTensor.from_local(local, mesh, [Shard(dim)], sizes).requires_grad_()


def check_local_reshard(mesh, run, sizes):
    """`run` takes this rank's rows of dim 1 to its chunk of dim 2."""
    rank, whole = mesh.get_local_rank(), randn(mesh, 2, sum(sizes), 7)
    local = whole.detach().split(sizes, 1)[rank].clone().requires_grad_()
    weights, columns = torch.randn_like(whole), sizes_for(7, mesh.size(), "chunk")
    got = run(local, whole.shape)
    assert_close(got, whole.split(columns, 2)[rank])
    got.backward(weights.split(columns, 2)[rank])
    assert_close(local.grad, weights.split(sizes, 1)[rank])


@pytest.mark.mesh(2, 4, timeout=400)
@pytest.mark.slow
@pytest.mark.oldest_torch
def test_reshard_of_inferred_pieces_when_one_rank_changes(mesh):
    def outer(local, shape):
        def inner(t):
            from torch.distributed.tensor import Shard

            return ShardTensor.from_local(t, mesh, [Shard(1)]).redistribute(placements=[Shard(2)]).to_local()

        return inner(local)

    run, _ = compiled(outer)
    for last in (5, 9, 0, 1, 4):
        check_local_reshard(mesh, run, [3] * (mesh.size() - 1) + [last])


@pytest.mark.mesh(2, 4, timeout=400)
@pytest.mark.slow
@pytest.mark.oldest_torch
def test_reshard_of_chunks(mesh):
    def reshard(local, shape):
        x = ShardTensor.from_local(local, mesh, [Shard(1)], "chunk", shape)
        return x.redistribute(placements=[Shard(2)]).to_local()

    run, _ = compiled(reshard)
    for total in (8, 11, 9, 1):
        check_local_reshard(mesh, run, sizes_for(total, mesh.size(), "chunk"))


class SequenceBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.project = nn.Embedding(11, 8), nn.RMSNorm(8), nn.Linear(8, 16)
        self.gather = nn.Identity()

    def forward(self, tokens):
        heads = self.project(self.gather(self.norm(self.embed(tokens)))).view(tokens.shape[0], -1, 4, 4)
        heads = heads.transpose(1, 2)
        return heads.to_local() if hasattr(heads, "to_local") else heads


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.slow
@pytest.mark.oldest_torch
def test_sequence_parallel_block_keeps_the_input_symbol(mesh, copied):
    reference = SequenceBlock().to(mesh.device_type)
    plan = {
        "embed": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False),
        "norm": parallel.SequenceParallel(),
        "gather": parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "project": parallel.ColwiseParallel(use_local_output=False),
    }
    model = parallel.parallelize_module(copy.deepcopy(reference), mesh, plan)
    model = copy.deepcopy(model) if copied else model
    run, counter = compiled(model, dynamic=True)
    for length in (10, 7, 13, 20):
        tokens = torch.randint(11, (3, length), device=mesh.device_type)
        torch._dynamo.mark_dynamic(tokens, 1)
        got, want = run(tokens), reference(tokens)
        assert_close(got, want.chunk(2, 1)[mesh.get_local_rank()])
        grads = torch.autograd.grad(got.square().sum(), list(model.parameters()))
        wanted = torch.autograd.grad(want.square().sum(), list(reference.parameters()))
        assert_close([shardwise.full(g) for g in grads], list(wanted), atol=1e-4, rtol=1e-4)

    assert counter.frame_count == 1
    graph = counter.graphs[0].graph
    values = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    (tokens,) = (t for t in values if isinstance(t, torch.Tensor) and t.dtype is torch.int64)
    length = graph.output_node().args[0][0].meta["example_value"].shape[2]
    assert length.node.expr.is_Symbol
    assert length.node.expr == tokens.shape[1].node.expr


def schedule(function, *args, fullgraph=True):
    """For each generated graph: S for a start, W for a wait and m for a matrix product, in order."""

    def step():
        result = torch.compile(function, fullgraph=fullgraph, dynamic=False)(*args)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.sum().backward()

    letters = {"start": "S", "wait": "W", "mm": "m", "addmm": "m"}
    call = re.compile(r"^\s+(?:\w+ = )?(?:torch\.ops\.shardwise|extern_kernels)\.(start|wait|mm|addmm)", re.M)
    return ["".join(letters[name] for name in call.findall(code)) for code in run_and_get_code(step)[1]]


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("kind", ["all_reduce", "reshard"])
@pytest.mark.oldest_torch
def test_collectives_start_first_and_wait_last(mesh, kind):
    def communicate(x):
        if kind == "all_reduce":
            return collectives.all_reduce(x, "sum", mesh)
        x = ShardTensor.from_local(x, mesh, [Shard(0)], "chunk", (8, 4))
        return x.redistribute(placements=[Shard(1)]).to_local()

    def function(x, y, w):
        w = w @ w
        first = communicate(x * 2).sum()
        w = w @ w
        return first + communicate(y).sum() + (w @ w).sum()

    x, y, w = (torch.ones(shape, device=mesh.device_type) for shape in ((4, 4), (4, 4), (64, 64)))
    assert schedule(function, x, y, w) == ["SSmmmWW"]


def chained(w):
    for _ in range(8):
        w = (w @ w).tanh()
    return w.sum()


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize(
    "products",
    [chained, lambda w: sum((w[i:] @ w).sum() for i in range(8)), lambda w: [w[i:] @ w for i in range(8)]],
    ids=["chained", "summed", "returned"],
)
@pytest.mark.oldest_torch
def test_a_wait_comes_after_all_products_however_large(mesh, products):
    """Each result is over `AHEAD_BYTES`, but running them first does not raise the peak."""

    def function(x, w):
        total = collectives.all_reduce(x, "sum", mesh)
        return total.relu().sum(), products(w)

    x = torch.ones(1100, 1100, device=mesh.device_type)
    assert schedule(function, x, x.clone()) == ["SmmmmmmmmW"]


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize(("fullgraph", "order"), [(True, "mmmSmmSWW"), (False, "mSmmSmmSWWW")])
@pytest.mark.oldest_torch
def test_weight_gradients_are_summed_while_backward_goes_on(mesh, fullgraph, order):
    """Two of these weights fill a bucket."""

    def function(x, *weights):
        for weight in weights:
            x = F.linear(x, weight).sin()
        return x.to_local()

    x = split(torch.ones(4, 1024, device=mesh.device_type), mesh, 0)
    assert schedule(function, x, *(randn(mesh, 1024, 1024) for _ in range(3)), fullgraph=fullgraph) == ["mmm", order]


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.slow
def test_a_wait_is_not_filled_with_all_that_backward_recomputes(mesh):
    """The weight's gradient needs each layer's input, so a product that is recomputed early frees nothing."""

    def function(x, weight):
        for _ in range(8):
            x = checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)
        return (x * x.sum(0)).to_local()

    x, weight = shardwise.shard(randn(mesh, 1 << 15, 64), 0, mesh), randn(mesh, 64, 64)
    backward = schedule(function, x, weight)[1]
    assert backward.count("m") == 24 and 0 < backward[: backward.index("W")].count("m") <= 6, backward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(1, 64, 8))
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        b, n, c = x.shape
        x = x + self.position[:, :n]
        qkv = shardwise.redistribute(self.qkv(self.norm(x)).view(b, n, 3, 2, c // 2), placements=[Shard(0)])
        q, k, v = (t.transpose(1, 2) for t in qkv.unbind(2))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(b, n, c)
        return x + self.out(mixed)


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.slow
@pytest.mark.oldest_torch
def test_one_graph_serves_many_splits(mesh):
    block = Block().to(mesh.device_type)
    run, counter = compiled(lambda block, x: block(x))
    for sizes in ((5, 5), (7, 4), (3, 8), (20, 31), (2, 9)):
        whole, part = ragged(mesh, sizes)
        got = check(lambda block, x: block(x), [whole], [part], block, run, atol=1e-4, rtol=1e-4)
        assert got.piece_sizes(0) == sizes
    assert counter.frame_count == 1
    for sizes in ((9, 0), (1, 6)):
        whole, part = ragged(mesh, sizes)
        check(lambda block, x: block(x), [whole], [part], block, run, atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.slow
def test_a_rank_with_an_empty_piece_makes_every_call(mesh):
    """There the two weight gradients are the same zeros, which a compiler would like to merge."""
    layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(mesh.device_type)

    def function(layers, x):
        return layers(x).sum()

    whole, part = ragged(mesh, (5, 0, 2))
    check(function, [whole], [part], layers, compiled(function)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(2, timeout=400)
def test_gradients_in_any_layout_and_unused_outputs(mesh):
    def function(x):
        return F.gelu(x).transpose(1, 2), x * 3, x.tanh().sum()

    run, counter = compiled(function)
    for sizes in ((7, 4), (3, 9)):
        for dim, kind in ((2, "ragged"), (1, "empty"), (None, "chunk"), ("plain", None), ("terms", None)):
            whole, part = ragged(mesh, sizes)
            grad = torch.randn(3, 8, sum(sizes), device=mesh.device_type)
            if dim == "terms":
                sent = ShardTensor.from_local(grad / 2, mesh, [Partial()])
            else:
                sent = grad if dim == "plain" else split(grad, mesh, dim, kind)
            run(part)[0].backward(sent)
            function(whole)[0].backward(grad)
            assert_close(part.grad.full_tensor(), whole.grad)
    assert counter.frame_count == 1


@pytest.mark.mesh(2, timeout=400)
def test_inferred_tensors_cross_graph_breaks(mesh):
    def function(local, shape):
        x = ShardTensor.from_local(local, mesh, [Shard(1)]).transpose(0, 1)
        torch._dynamo.graph_break()
        x = x.transpose(0, 1) * 2
        for _ in range(2):  # Dynamo gives up on this frame, and then meets ours from eager code
            torch._dynamo.graph_break()
            x = x.redistribute(placements=[Shard(2)])
        return (x / 2).to_local()

    run, _ = compiled(function, fullgraph=False)
    for sizes in ([3, 5], [3, 9], [3, 0]):
        check_local_reshard(mesh, run, sizes)


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.slow
def test_pending_results_enter_a_graph_with_their_gradient(mesh, local):
    run, _ = compiled(lambda x: x.sin())
    whole, part = ragged(mesh, (2, 5))
    moving = part.redistribute(placements=[Shard(2)], async_op=True)
    got = run(moving.to_local() if local else moving)
    got = got if local else got.to_local()
    got.sum().backward()
    assert_close(got, whole.sin().chunk(2, 2)[mesh.get_local_rank()])
    assert_close(part.grad.full_tensor(), whole.cos())


@pytest.mark.mesh(2, timeout=400)
def test_a_collectives_result_can_be_cloned_viewed_and_written_in_a_graph(mesh):
    def function(total):
        return total.clone(), total.t(), total.detach() * 2

    x = randn(mesh, 3, 4)
    check(
        lambda x: function(x * 2),
        [x],
        [x],
        run=lambda x: compiled(function)[0](collectives.all_reduce(x, "avg", mesh).mul_(2)),
    )
    total = collectives.all_reduce(x.detach(), "sum", mesh)
    compiled(lambda t: t.add_(1).sum())[0](total)
    assert_close(total, x.detach() * 2 + 1)


@pytest.mark.mesh((2, 2), timeout=400)
@pytest.mark.slow
def test_two_split_dims(mesh):
    layer = nn.Linear(8, 8).to(mesh.device_type)

    def function(layer, x):
        y = layer(x.permute(0, 2, 3, 1)).relu_()
        return y, (y.flatten(1, 2) * x.mean((2, 3)).unsqueeze(1)).square().mean()

    run, counter = compiled(function)
    for height, width in ((9, 13), (12, 17)):
        whole = randn(mesh, 3, 8, height, width)
        check(function, [whole], [split(whole, mesh, (2, 3))], layer, run, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.transpose(1, 2)[:, 2:5],
        lambda x: x.view(len(x), -1, 2, 4)[1:, :, 1],
        lambda x: x[:, 1:-1],
        lambda x: x[:, 0].mul_(2).sum(),
    ],
    ids=["transpose", "reshape", "slice_across", "write"],
)
@pytest.mark.oldest_torch
def test_views_of_inputs_stay_aliases(mesh, function):
    run, _ = compiled(function, "aot_eager")
    for sizes in ((4, 5), (7, 3)):
        whole, part = (x.detach() for x in ragged(mesh, sizes))
        for x, f in ((whole, function), (part, run)):
            f(x[:, :, :]).add_(1)
            f(x[1:]).mul_(3)  # an input with an offset
        assert_close(part.full_tensor(), whole)


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.oldest_torch
def test_an_output_has_the_strides_of_one_process(mesh):
    def function(x):
        return x.softmax(1).transpose(0, 1)

    run, _ = compiled(function, "aot_eager")
    for sizes in ((4, 5), (7, 3)):
        whole, part = ragged(mesh, sizes)
        assert check(function, [whole], [part], run=run).stride() == function(whole).stride()


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.oldest_torch
def test_layout_can_be_read_while_tracing(mesh):
    def function(x):
        y = x.redistribute(x.device_mesh, [Shard(2)]) * 2
        assert y.placements == (Shard(2),)
        assert isinstance(y, ShardTensor)
        back = y.redistribute(y.device_mesh, x.placements, sizes=x.piece_sizes(0))
        return ShardTensor.from_local(back.to_local(), x.device_mesh, x.placements, {0: x.piece_sizes(0)})

    run, counter = compiled(function, "aot_eager")
    for sizes in ((4, 5), (7, 3)):
        whole, part = ragged(mesh, sizes)
        assert check(lambda x: x * 2, [whole], [part], run=run).piece_sizes(0) == sizes
    assert counter.frame_count == 1


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda t: t.double(), "torch.float64"),
        (lambda t: t.requires_grad_(), "requires_grad=True"),
        (lambda t: t[0], "number of dims"),
        (lambda t: t[0, 0], "number of dims"),
        (lambda t: t[:, :, :3], "Only dim 1 may differ"),
    ],
    ids=["dtype", "requires_grad", "ndim", "too_few_dims", "size"],
)
def test_pieces_that_disagree_raise_on_every_rank(mesh, spoil, words):
    run, _ = compiled(lambda t: ShardTensor.from_local(t, mesh, [Shard(1)]).redistribute(placements=[Shard(2)]))
    local = torch.ones(2, 3, 4, device=mesh.device_type)
    with pytest.raises(ShardError, match=words) as raised:
        run(spoil(local) if mesh.get_local_rank() else local)
    assert "rank 0: (2, 3, 4)" in str(raised.value)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("placements", [[Shard(5)], [Shard(0), Shard(1)]], ids=["dim", "count"])
def test_bad_placements_raise_shard_error(mesh, placements, fullgraph):
    run, _ = compiled(lambda x: x.redistribute(placements=placements), fullgraph=fullgraph)
    with pytest.raises(ShardError, match="redistribute cannot take"):
        run(ragged(mesh, (2, 3))[1])
