"""All ranks agree on the order in which a tensor lies in memory, and so on the order of each message."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from tests.compare import KINDS, check, split
from tests.traffic import TRANSPORTS, on_all_ranks, transport

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def padded_attention(x, w):
    q = x @ w
    return F.pad(F.scaled_dot_product_attention(q, q, q), (0, 0, 0, 7)).transpose(1, 2).flatten(2).sin()


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("how", TRANSPORTS)
def test_gradient_of_attention_that_one_rank_pads(mesh, how):
    x, w = torch.randn(1, 6, 16, 8).double(), torch.randn(8, 8).double().requires_grad_()
    with transport(how):
        check(padded_attention, [x, w], [split(x, mesh, 2, "chunk"), w])


@pytest.mark.slow
@pytest.mark.mesh(2)
@pytest.mark.parametrize("tokens", [64, 2100])
def test_gradient_of_padded_attention_at_real_sizes_eager_and_compiled(mesh, tokens):
    x, w = torch.randn(1, 4, tokens, 32).double(), (torch.randn(32, 32).double() / 8).requires_grad_()
    for run in (padded_attention, torch.compile(padded_attention, backend="aot_eager", fullgraph=True)):
        check(padded_attention, [x, w], [split(x, mesh, 2, "chunk"), w], run=run)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weights_gradient_has_the_same_strides_on_all_ranks(mesh, create_graph):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3, 4))

        def forward(self, piece):
            weight = self.weight.t().contiguous().t() if mesh.get_local_rank() else self.weight
            weight.register_hook(lambda grad: grad.t().contiguous().t() if mesh.get_local_rank() else None)
            return piece * weight

    model = shardwise.sync(Scale())
    whole = torch.randn(5, 3, 4)
    y = shardwise.local_map(model)(split(whole, mesh, 0))
    (grad,) = torch.autograd.grad(y.sum(), model.weight, create_graph=create_graph)
    assert_close(grad, whole.sum(0))
    assert on_all_ranks(grad.stride()) == [(4, 1)] * 2


def view(rng, shape):
    d, e = rng.randrange(len(shape)), rng.randrange(len(shape))
    rest, order = ":, " * d, rng.sample(range(len(shape)), len(shape))
    return rng.choice(
        [
            f"x.permute({order})",
            *[f"x.permute({order}).contiguous()"] * 2,
            *["x.transpose(1, 2).flatten(2).unsqueeze(1)"] * 2,
            f"x.transpose({d}, {e})",
            f"x.transpose({d}, {e}).contiguous().transpose({d}, {e})",
            f"x.transpose({d}, {e}).flatten({min(d, e)}, {min(d, e) + 1})",
            f"x.flatten({min(d, e)}, {max(d, e)})",
            f"x.unflatten({d}, ({rng.choice([1, 2, 3])}, -1))",
            f"x.unsqueeze({d})",
            f"x.squeeze({d})",
            f"x[{rest}1:]",
            f"x[{rest}:-1]",
            "x.contiguous(memory_format=torch.channels_last)",
        ]
    )


def op(rng, shape):
    """Mostly along the longest dim, which is split at first."""
    d, e = rng.choice([shape.index(max(shape))] * 8 + [*range(len(shape))]), rng.randrange(len(shape))
    margins = [0, 0] * (len(shape) - 1 - d) + rng.choice([[0, 3], [2, 0], [1, 1]])
    return rng.choice(
        [
            *[f"F.pad(x, {margins})"] * 8,
            *[f"moved(x, {d})"] * 3,
            *["F.scaled_dot_product_attention(x, x, x)"] * 2,
            f"F.pad(x, {margins[-2:]} * 2, mode={rng.choice(['circular', 'replicate'])!r})",
            f"torch.cat([x, plain(*x.narrow({d}, 0, 1).shape)], {d})",
            f"x.roll(1, {d})",
            f"x.flip({d})",
            f"x.cumsum({d})",
            f"x.softmax({d})",
            f"x - x.mean({d}, True)",
            f"x + moved(x, {e}).sin()",
            f"x.index_select({d}, torch.arange(x.shape[{d}]).flip(0))",
            f"torch.fft.fft(x, dim={d}).real",
            "x @ plain(x.shape[-1], 4)",
            "x @ x.mT",
            "F.conv2d(x, plain(2, x.shape[-3], 3, 3), padding=1)",
            "F.avg_pool2d(x, 3, 1, 1)",
            "F.interpolate(x, scale_factor=2, mode='bilinear')",
            "F.group_norm(x, 1)",
            "F.layer_norm(x, x.shape[-2:])",
        ]
    )


def run(lines, x, mesh=None):
    """The value of each line, and the leaves: `x` and the plain operands."""
    values, leaves = torch.Generator().manual_seed(0), [x.detach().requires_grad_()]

    def plain(*shape):
        leaves.append(torch.randn(shape, generator=values, dtype=x.dtype, device="cpu").to(x.device).requires_grad_())
        return leaves[-1]

    def moved(x, dim):
        placements = [Shard((dim + axis) % x.ndim) for axis in range(mesh.ndim if mesh else 0)]
        return shardwise.redistribute(x, mesh, placements).contiguous()

    steps = [leaves[0]]
    for line in lines:
        steps.append(eval(line, {"torch": torch, "F": F, "plain": plain, "moved": moved, "x": steps[-1]}))
    return steps, leaves


def chain(rng, x, length):
    """Lines that one process accepts, with ops and views in turn."""
    lines = []
    while len(lines) < length:
        line = (view if len(lines) % 2 else op)(rng, x.shape)
        try:
            y = run([line], x)[0][-1]
        except (RuntimeError, IndexError, ValueError):
            continue
        if 2 <= y.ndim <= 5 and 0 < y.numel() < 5000:
            lines.append(line)
            x = y
    return lines


def results(lines, x, mesh=None):
    """The last value and the leaves' gradients, and the strides of all values and gradients."""
    steps, leaves = run(lines, x, mesh)
    grads = torch.autograd.grad(steps[-1].sin().sum(), [*leaves, *steps])
    return [shardwise.full(t) for t in (steps[-1], *grads[: len(leaves)])], [t.stride() for t in (*steps, *grads)]


def compare(mesh, seeds, length):
    for seed in seeds:
        rng = random.Random(seed)
        shape = [rng.choice([1, 1, 1, 2]), rng.choice([1, 2, 4, 6]), rng.choice([9, 12, 14]), rng.choice([1, 4, 6])]
        x = torch.randn(shape, dtype=torch.float64)
        lines, kind = chain(rng, x, length), rng.choice(["chunk", "filled", *KINDS])
        dims, how = [2, rng.randrange(4)][: mesh.ndim], TRANSPORTS[seed % len(TRANSPORTS)]
        try:
            with transport(how):
                found, strides = results(lines, split(x, mesh, dims, kind), mesh)
            assert on_all_ranks(strides) == [strides] * mesh.size()
            assert_close(found, results(lines, x)[0], rtol=1e-6, atol=1e-6)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {shape}, {kind} along {dims}, {how}\n" + "\n".join(lines)) from error


@pytest.mark.mesh(2, 3)
def test_random_chains_match_one_process(mesh):
    compare(mesh, range(100 * mesh.size(), 100 * mesh.size() + 30), 6)


@pytest.mark.slow
@pytest.mark.mesh(2, 3, (2, 2), timeout=900)
def test_many_random_chains_match_one_process(mesh):
    compare(mesh, range(1000 * mesh.size(), 1000 * mesh.size() + 300), 8)


@pytest.mark.mesh(2)
def test_mochi_with_a_padded_prompt(mesh):
    import diffusers

    model = diffusers.MochiTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=8,
        num_layers=2,
        pooled_projection_dim=16,
        in_channels=4,
        text_embed_dim=16,
        time_embed_dim=4,
        max_sequence_length=8,
    )
    nn.init.normal_(model.pos_frequencies)

    def function(model, video, prompt):
        return model(video, prompt, torch.tensor([500]), torch.arange(8)[None] < 5).sample

    video, prompt = torch.randn(1, 4, 4, 8, 8), torch.randn(1, 8, 16)
    check(function, [video, prompt], [split(video, mesh, 2, "chunk"), prompt], model, rtol=1e-3, atol=1e-3)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("rows", [7, 2])
@pytest.mark.parametrize("samples", [1, 2])
def test_a_channels_last_input_stays_so_when_it_is_split(mesh, samples, rows):
    x = torch.randn(samples, 3, rows, 5).double().contiguous(memory_format=torch.channels_last).requires_grad_()
    conv = nn.Conv2d(3, 4, 3, padding=1).double()

    def model(x):
        return conv(x).permute(0, 2, 3, 1).view(samples, -1, 4)

    assert shardwise.shard(x, 2, mesh).stride() == x.stride()
    wanted, wrapped = model(x), shardwise.split(model, 2, mesh)
    for run in (wrapped, torch.compile(wrapped, backend="aot_eager", fullgraph=True))[: 1 + (rows == 7)]:
        found = run(x).full_tensor()
        assert_close(found, wanted)
        assert_close(*(torch.autograd.grad(y.square().sum(), x, retain_graph=y is wanted) for y in (found, wanted)))
