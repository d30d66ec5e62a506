"""Attention over a split sequence, against one process."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise._ops.attention import kernels
from shardwise._ops.attention import tiles as attention_tiles
from tests.compare import check, split
from tests.ops.attending import CLOSE, compare, compiled, qkv, randn, sdpa, seeded
from tests.traffic import on_all_ranks, traffic

EXCHANGE, RING = (1, 12), (1, 1)
"""Batch dims that lead to each method."""
METHODS = pytest.mark.parametrize("batch", [EXCHANGE, RING], ids=["exchange", "ring"])


SHAPES = {
    "heads": {"batch": (2, 12)},
    "uneven heads": {"batch": (1, 7)},
    "fewer heads than ranks": {"batch": (1, 2)},
    "one head": {"batch": (1, 1)},
    "one head, many samples": {"batch": (4, 1)},
    "no batch": {"batch": ()},
    "three dims": {"batch": (2,)},
    "five dims": {"batch": (2, 1, 1)},
    "more keys": {"batch": (1, 2), "queries": 4, "keys": 11},
    "more queries": {"batch": (1, 4), "queries": 23, "keys": 3},
    "one query": {"batch": (1, 4), "queries": 1},
    "one key": {"batch": (1, 4), "keys": 1},
    "no keys": {"batch": (1, 4), "keys": 0},
    "wide values": {"batch": (1, 2), "width": 6},
    "shared keys": {"batch": (2, 3), "key_batch": (1,)},
    "shared queries": {"batch": (1,), "key_batch": (2, 3)},
}


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("shapes", SHAPES)
def test_split_sequence(mesh, shapes):
    for options in ({"scale": 0.3}, {"is_causal": True}):
        compare(mesh, partial(sdpa, **options), qkv(mesh, **SHAPES[shapes]), [-2] * 3)


@pytest.mark.mesh(3)
@METHODS
def test_the_result_lies_like_the_query_and_has_the_strides_of_one_process(mesh, batch):
    def attend(x):
        return sdpa(*[x.transpose(1, 2)] * 3)

    whole = randn(mesh, 2 if batch is RING else 1, 7, max(batch[1], 2), 4)
    out, (x,) = compare(mesh, attend, [whole], [1])
    assert (out.placements, out.piece_sizes(), out.stride()) == ((Shard(2),), x.piece_sizes(), attend(whole).stride())


@pytest.mark.mesh(3)
@pytest.mark.parametrize("causal", [False, True])
def test_operands_that_lie_differently(mesh, causal):
    for dims in (
        [2, None, None],
        [None, 2, 2],
        [None, None, 2],
        [2, 1, 0],
        [1, 2, 2],
        [0, 0, 0],
        [3, 3, 3],
        [None, 1, 1],
    ):
        for batch in ((2, 3), (2, 1)):
            compare(mesh, partial(sdpa, is_causal=causal), qkv(mesh, batch, 6, 9), dims)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("batch", [(2, 4), (3, 1), (1, 2)], ids=str)
def test_two_mesh_dims(mesh, batch):
    for q, kv in [((0, 2),) * 2, ((2, 1),) * 2, ((2, None), (None, 2)), ((2, None), (2, 2)), ((2, 2), (None, 2))]:
        out, parts = compare(mesh, partial(sdpa, is_causal=True), qkv(mesh, batch, 6, 9), [q, kv, kv])
        assert out.placements == parts[0].placements


@pytest.mark.mesh((2, 2))
@METHODS
def test_tokens_flattened_from_two_split_dims(mesh, batch):
    def attend(image, bias):
        x = image.flatten(2, 3)
        return sdpa(x, x.sin(), x.cos(), is_causal=True), sdpa(x, x, x, bias), (x @ x.mT).softmax(-1) @ x

    for dims in [(2, 3), (3, 3)]:
        compare(mesh, attend, [randn(mesh, *batch, 3, 5, 4), randn(mesh, 1, 15)], [dims, None], atol=1e-4)


@pytest.mark.mesh(3)
@pytest.mark.parametrize(("heads", "key_heads", "value_heads"), [(6, 3, 3), (4, 2, 2), (3, 1, 1), (6, 2, 3)])
def test_grouped_queries(mesh, heads, key_heads, value_heads):
    wholes = [randn(mesh, 2, n, 7, 4) for n in (heads, key_heads, value_heads)]
    for dims in ([2, 2, 2], [1, 1, 1], [1, None, None], [1, 2, 2], [None, 1, 1]):
        compare(mesh, partial(sdpa, enable_gqa=True, is_causal=True), wholes, dims)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("kind", ["boolean", "additive", "learned", "huge"])
@pytest.mark.parametrize("shape", [(6, 9), (2, 1, 1, 9), (2, 3, 6, 9), (6, 1)], ids=str)
def test_masks(mesh, shape, kind):
    seen = torch.rand(shape, device=mesh.device_type) < 0.6
    seen[(0,) * (len(shape) - 1)] = False  # a row without keys
    hidden = torch.finfo(torch.float32).min if kind == "huge" else -torch.inf
    mask = seen if kind == "boolean" else randn(mesh, *shape).detach().where(seen, hidden)
    wholes = [*qkv(mesh, (2, 3), 6, 9), mask.requires_grad_(kind == "learned")]
    for dims in (
        [2, 2, 2, None],
        [2, 2, 2, -2],
        [2, 2, 2, -1],
        [None, 2, 2, -1],
        [2, None, None, -1],
        [None] * 3 + [-1],
    ):
        compare(mesh, sdpa, wholes, dims, ["empty"])


@pytest.mark.mesh(2)
def test_blocks_in_several_tiles(mesh):
    def attend(q, k, v, mask):
        return sdpa(q, k, v, mask), sdpa(q, k, v, mask > 0), sdpa(q, k, v[..., :3], is_causal=True)

    with patch.object(attention_tiles, "CPU_TILE", 1), patch.object(attention_tiles, "DEVICE_TILE", 1):
        compare(mesh, attend, [*qkv(mesh, RING, 50, 45), randn(mesh, 50, 45)], [2, 2, 2, None])


@pytest.mark.mesh(3)
@METHODS
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_one_process(mesh, batch, autocast):
    def errors(inputs):
        with torch.autocast(mesh.device_type, torch.bfloat16, enabled=autocast):
            out = shardwise.full(sdpa(*inputs, is_causal=True))
        assert out.dtype is torch.bfloat16
        found = [out, *torch.autograd.grad(out.float().square().sum(), inputs)]
        assert found[1].dtype is inputs[0].dtype
        return torch.stack([(shardwise.full(x) - y).abs().mean() for x, y in zip(found, exact, strict=True)])

    wholes = qkv(mesh, batch, 90, 90, dtype=torch.float32 if autocast else torch.bfloat16)
    doubles = [x.double() for x in wholes]
    out = sdpa(*doubles, is_causal=True)
    exact = [out, *torch.autograd.grad(out.square().sum(), doubles)]
    assert (errors([split(x, mesh, 2) for x in wholes]) < 1.5 * errors(wholes)).all()


@pytest.mark.mesh(3, (2, 2))
@METHODS
def test_dropout_is_that_of_the_whole_weights_for_every_split(mesh, batch):
    def written_out(q, k, v):
        weights = shardwise.redistribute((q @ k.mT / 2).softmax(-1), mesh, [Shard(3)] * mesh.ndim)
        return F.dropout(weights, 0.4).full_tensor() @ v

    attend, wholes = partial(sdpa, dropout_p=0.4), qkv(mesh, batch)
    for dims in ([2, 2, 2], [None, 2, 2], [2, None, None], [1, 1, 1]):
        compare(mesh, seeded(written_out), wholes, dims, run=seeded(attend))
    compare(mesh, seeded(written_out), wholes, [2] * 3, run=seeded(partial(checkpoint, attend, use_reentrant=False)))


@pytest.mark.mesh(3)
@METHODS
@pytest.mark.parametrize("p", [0.4, 1.0])
def test_dropout_inside_exact_random(mesh, batch, p):
    with shardwise.exact_random(), sdpa_kernel(SDPBackend.MATH):
        for dims in ([2, 2, 2], [None, 2, 2]):
            compare(mesh, seeded(partial(sdpa, dropout_p=p, is_causal=True)), qkv(mesh, batch), dims)


def with_gradients(function):
    return lambda *inputs: torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.slow
def test_second_derivatives(mesh):
    with sdpa_kernel(SDPBackend.MATH):
        compare(mesh, with_gradients(sdpa), qkv(mesh, EXCHANGE, dtype=torch.float64), [2] * 3)
        wholes = [*qkv(mesh, (1, 4), 6, 9, (1, 2), dtype=torch.float64), randn(mesh, 6, 9, dtype=torch.float64)]
        causal = with_gradients(partial(sdpa, is_causal=True, enable_gqa=True, dropout_p=0.3))
        for dims in ([2, 2, 2], [2, None, None], [None, 2, 2], [1, 1, 1], [(2, None)[: mesh.ndim], 2, 2]):
            compare(mesh, with_gradients(partial(sdpa, enable_gqa=True)), wholes, [*dims, None])
            with shardwise.exact_random():
                compare(mesh, seeded(causal), wholes[:3], dims)
        with pytest.raises(ShardError, match="no second derivative"):
            compare(mesh, with_gradients(sdpa), qkv(mesh, (1, 4), key_batch=(1, 1)), [1, 2, 2])
    written_out = with_gradients(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)
    compare(mesh, written_out, qkv(mesh, RING, 6, 9, width=3, dtype=torch.float64), [2] * 3)


@pytest.mark.mesh(3, (2, 2))
def test_attention_written_with_einsum(mesh):
    def attend(q, k, v):
        weights = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    wholes = [x.transpose(1, 2) for x in qkv(mesh, (2, 3), 6, 9)]
    out, (q, _, _) = compare(mesh, attend, wholes, [(0, 1)[-mesh.ndim :]] * 3)
    assert out.placements == q.placements


@pytest.mark.mesh(3)
def test_a_scaled_product_with_a_bias(mesh):
    def scores(bias, q, k):
        return torch.baddbmm(bias, q, k.mT, beta=0.5, alpha=2), torch.baddbmm(bias / 0, q, k.mT, beta=0)

    for shape, dim in [((6, 9), None), ((2, 1, 9), 2), ((2, 6, 9), 2)]:
        bias = randn(mesh, *shape)
        compare(mesh, lambda *a: scores(*a)[0], [bias, *qkv(mesh, (2,), 6, 9)[:2]], [dim, 1, 1])
        compare(mesh, lambda *a: scores(*a)[1], [bias.detach(), *qkv(mesh, (2,), 6, 9)[:2]], [dim, 1, 1])


@pytest.mark.mesh(2)
def test_bad_arguments_raise_on_every_rank(mesh):
    q, k, v = (split(x, mesh, 2, "empty") for x in qkv(mesh, RING))
    mask = torch.ones(7, 7, dtype=torch.bool, device=mesh.device_type)
    for args in [
        (q, k[..., :3], v),
        (q, k, v[:, :, :5]),
        (q, k.double(), v),
        (q, k, v, mask[:5]),
        (q, k, v, None, 1.5),
    ]:
        with pytest.raises(RuntimeError) as raised:
            sdpa(*args)
        assert not isinstance(raised.value, ShardError)


@pytest.mark.mesh(4)
def test_traffic(mesh):
    def sent(heads, key_heads, queries=8, plain_keys=False):
        q, k, v = qkv(mesh, (1, heads), queries, 8, (1, key_heads))
        keys = [x if plain_keys else split(x, mesh, 2, "chunk") for x in (k, v)]
        with traffic() as seen:
            sdpa(split(q, mesh, 2, "chunk"), *keys, enable_gqa=True)
        return seen.sent

    head = 2 * 4 * 4  # the bytes of one head of a piece
    assert sent(4, 4) == 4 * 3 * head  # three quarters of q, k, v and the result
    assert sent(8, 1) == 3 * 2 * head  # k and v, three times
    assert (
        sent(4, 2) == (4 + 2 + 2 + 4) * head // 2 + 2 * 2 * head
    )  # half of each, then a head of two pieces of k and v
    assert sent(4, 4, queries=800) == 3 * 2 * 4 * head
    assert sent(4, 4, plain_keys=True) == 0


class Block(nn.Module):
    def __init__(self, heads, width=24):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x, mask=None):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(sdpa(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def saved_bytes(module, *inputs):
    weights, saved = {p.untyped_storage().data_ptr() for p in module.parameters()}, {}

    def note(x):
        storage = (x.to_local() if isinstance(x, ShardTensor) else x).untyped_storage()
        saved[storage.data_ptr()] = storage
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        module(*inputs)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


@pytest.mark.mesh(4)
@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("masked", [False, True])
def test_the_ranks_together_save_little_more_than_one_process(mesh, heads, masked):
    block, x = Block(heads).to(mesh.device_type), randn(mesh, 1, 300, 24)
    mask = randn(mesh, 300, 300).detach() if masked else None  # every rank may keep one of up to 256 keys
    lent = mask.nbytes // 3 if masked else 0  # two ranks keep the mask's rows for a query that is lent
    assert sum(on_all_ranks(saved_bytes(block, split(x, mesh, 1), mask))) <= 1.1 * saved_bytes(block, x, mask) + lent


def padding_of(mesh, *lengths, total=7):
    return torch.arange(total, device=mesh.device_type) >= torch.tensor(lengths, device=mesh.device_type)[:, None]


def future(mesh, length=7):
    return torch.ones(length, length, dtype=torch.bool, device=mesh.device_type).triu(1)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_multihead_attention(mesh, batch_first, need_weights, training):
    def attend(module, x, memory, padding):
        with torch.set_grad_enabled(training):
            run = partial(module, need_weights=need_weights)
            return [
                run(x, x, x),
                run(x, x, x, key_padding_mask=padding, average_attn_weights=False),
                run(x, x, x, key_padding_mask=padding, attn_mask=future(mesh)),
                run(x, x, x, attn_mask=future(mesh), is_causal=True),
                run(x, memory, memory),
            ]

    dim = int(batch_first)
    x, memory = (randn(mesh, *((2, n) if batch_first else (n, 2)), 12) for n in (7, 5))
    for heads, padding_dim in [(2, None), (6, 1)]:
        module = nn.MultiheadAttention(12, heads, batch_first=batch_first).to(mesh.device_type).train(training)
        wholes = [x, memory, padding_of(mesh, 7, 3 if training else 0)]
        compare(mesh, attend, wholes, [dim, dim, padding_dim], ["empty"], module=module)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.slow
def test_transformer(mesh, norm_first, training):
    def run(model, x, target, padding):
        with torch.set_grad_enabled(training):
            memory = model.encoder(x, src_key_padding_mask=padding)
            return [
                memory,
                model.encoder(x, src_key_padding_mask=padding.flip(1)),
                model.encoder(x, future(mesh)),
                model.decoder(target, memory, future(mesh, 5), memory_key_padding_mask=padding),
            ]

    activation = "gelu" if norm_first else "relu"
    model = nn.Transformer(8, 2, 2, 1, 16, 0, activation, batch_first=True, norm_first=norm_first)
    wholes, dims = [randn(mesh, 2, 7, 8), randn(mesh, 2, 5, 8), padding_of(mesh, 6, 3)], (0, 1)[-mesh.ndim :]
    for padding_dims in (None, dims):
        module = model.to(mesh.device_type).train(training)
        compare(mesh, run, wholes, [dims, dims, padding_dims], ["empty" if padding_dims else "ragged"], module=module)


@pytest.mark.mesh(2)
def test_an_encoder_that_loses_track_of_its_padding_says_so(mesh):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).to(mesh.device_type)
    encoder.eval().layers[0].register_forward_hook(lambda *_: None)
    with torch.no_grad(), pytest.raises(ShardError, match="enable_nested_tensor=False"):
        encoder(split(randn(mesh, 2, 7, 8), mesh, 1), src_key_padding_mask=padding_of(mesh, 6, 3))


@pytest.mark.parametrize("name", ["_FLASH", "_EFFICIENT", "_CUDNN"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_cuda_kernels_accept_our_arguments(name, dropout):
    q, k = (torch.empty(2, heads, n, 8, dtype=torch.float16, device="meta") for heads, n in ((4, 5), (2, 7)))
    kernel = getattr(kernels, name)
    options = kernels.KernelOptions(None if name == "_FLASH" else q.new_empty(1, 1, 5, 7), False, 1.0, dropout)
    out, lse, *state = kernel.forward(q, k, k, options)
    grads = kernel.backward([out, q, k, k, out], lse, options, state if dropout else [])
    assert [x.shape for x in (out, lse, grads[0])] == [q.shape, q.shape[:3], q.shape]
    assert all(x.shape in (k.shape, (2, 4, 7, 8)) for x in grads[1:]) and len(state) == 2


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize(
    ("heads", "backend"),
    [(1, "aot_eager"), *(pytest.param(heads, "inductor", marks=pytest.mark.slow) for heads in (1, 2))],
)
def test_one_graph_serves_many_splits(mesh, heads, backend):
    block, (run, counter) = Block(heads).to(mesh.device_type), compiled(Block.__call__, backend)
    for length, kind in [(11, "ragged"), (14, "chunk"), (21, "ragged")]:
        compare(mesh, Block.__call__, [randn(mesh, 1, length, 24)], [1], [kind], module=block, run=run, atol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.mesh(3, timeout=600)
@pytest.mark.parametrize(
    ("batch", "dims"),
    [(EXCHANGE, [2, 2, 2, None]), (RING, [2, 2, 2, 1]), (RING, [None, 2, 2, 1]), (RING, [2, None, None, None])],
    ids=["exchange", "ring", "plain queries", "plain keys"],
)
def test_compiled_with_dynamic_sizes_and_an_empty_piece(mesh, batch, dims):
    def attend(q, k, v, mask):
        return sdpa(q, k, v, mask) + sdpa(q, k, v, is_causal=True)

    wholes = [*qkv(mesh, batch, 9, 13), randn(mesh, 1, 13)]
    compare(mesh, attend, wholes, dims, ["empty"], run=compiled(attend, dynamic=True)[0])


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=600)
@METHODS
def test_compiled_on_a_length_that_is_inferred_in_the_graph(mesh, batch):
    def attend(x):
        return sdpa(x, x, x, is_causal=True)

    run, _ = compiled(lambda local: attend(ShardTensor.from_local(local, mesh, [Shard(2)])))
    for sizes in ([3, 4], [3, 0]):  # rank 0 keeps its graph
        compare(
            mesh,
            attend,
            [randn(mesh, *batch, sum(sizes), 4)],
            [None],
            ["once"],
            run=lambda x, sizes=sizes: run(shardwise.redistribute(x, mesh, [Shard(2)], sizes=sizes).to_local()),
        )


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=600)
@METHODS
def test_compiled_on_tokens_from_two_split_dims(mesh, batch):
    def attend(image):
        return sdpa(*[image.flatten(2, 3)] * 3, is_causal=True)

    compare(mesh, attend, [randn(mesh, *batch, 9, 11, 4)], [(2, 3)], ["ragged"], run=compiled(attend)[0])


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=600)
def test_compiled_dropout_equals_eager_dropout_under_a_checkpoint(mesh):
    attend = partial(sdpa, dropout_p=0.4, enable_gqa=True)
    run, _ = compiled(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False))
    parts = [split(x, mesh, 2) for x in qkv(mesh, (1, 4), 9, 9, (1, 2))]
    check(seeded(attend), parts, parts, run=seeded(run), **CLOSE)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("training", [False, True])
def test_compiled_modules(mesh, training):
    def run(layer, x, padding):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding)

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True).to(mesh.device_type).train(training)
    with torch.set_grad_enabled(training):
        wholes = [randn(mesh, 3, 11, 8), padding_of(mesh, 11, 3, 5, total=11)]
        compare(mesh, run, wholes, [1, None], ["ragged"], module=layer, run=compiled(run)[0])


def overflowing_kernel(q, k, v, options):
    """As CUDA's efficient kernel: it works in powers of 2, and answers 0 for a row whose scores are all infinite."""
    scores = (q @ k.mT * options.scale + options.bias.to(q.dtype)).float() * math.log2(math.e)
    lse = scores.double().mul(math.log(2)).logsumexp(-1).nan_to_num(neginf=0)
    return (scores.double().mul(math.log(2)) - lse[..., None]).exp().to(q.dtype) @ v, lse.float()


@pytest.mark.mesh(3)
@pytest.mark.cpu_only
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.float32, torch.finfo(torch.float32).min), (torch.float16, -1e9)])
def test_a_block_of_masked_keys_adds_nothing_even_if_the_kernel_overflows_on_it(mesh, dtype, hidden):
    wholes = [*qkv(mesh, RING, 9, 9, dtype=dtype), torch.full((9, 9), hidden).triu(1)]
    tolerance = {"atol": 5e-3, "rtol": 5e-3} if dtype is torch.float16 else {}
    with patch.object(kernels, "_CPU", kernels._CPU._replace(forward=overflowing_kernel)):
        compare(mesh, sdpa, wholes, [2, 2, 2, None], **tolerance)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("key_heads", [8, 4])
def test_queries_keys_and_values_travel_together(mesh, key_heads):
    wholes = [torch.randn(1, heads, 9, 4, requires_grad=True) for heads in (8, key_heads, key_heads)]
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    parts = [split(x, mesh, 2, "ragged") for x in wholes]
    check(attend, wholes, parts)
    with shardwise.trace() as traced:
        y = attend(*parts)
        y.backward(y.detach())
    assert [record.kind for record in traced.records] == ["reshard"] * 4
