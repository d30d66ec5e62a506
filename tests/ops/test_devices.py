"""What CUDA and NCCL require, as far as a CPU can check it: against stand-ins, and on tensors without data."""

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from unittest.mock import MagicMock, patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwise
from shardwise import ShardError, ShardTensor, collectives
from shardwise._comm import groups, reshard
from shardwise._comm.own_groups import own_group
from shardwise._comm.transfer import Transfer, on_this_stream
from shardwise._layout.route import Block
from shardwise._tensor import backward
from shardwise._tools.dry_run import META_KERNELS
from shardwise._torch.distributed import fake_work, fake_world
from tests.compare import check, split
from tests.traffic import TRANSPORTS, on_all_ranks, transport

pytestmark = pytest.mark.cpu_only

# Those that both of torch's NCCL backends and gloo reduce as themselves.
NCCL_DTYPES = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def raw(x):
    return x.detach().reshape(-1).view(torch.uint8)


class StreamWork:
    """Like work on NCCL's stream, it may read its inputs and write its outputs at any time until `wait`."""

    def __init__(self, inputs, outputs):
        for x in (*inputs, *outputs):
            assert x.dtype in NCCL_DTYPES and x.is_contiguous() and not x.is_conj() and not x.is_neg()
        self.inputs, self.outputs, self.works = [(x, raw(x).clone()) for x in inputs], outputs, []
        self.shadows = [x.detach().clone() for x in outputs]
        for x in outputs:
            raw(x.data).fill_(255)

    def get_future(self):
        return torch.futures.Future()

    def wait(self, timeout=None):
        while self.works:
            self.works.pop().wait()
        assert all(torch.equal(raw(x), before) for x, before in self.inputs), "written while it was being sent"
        for x, shadow in zip(self.outputs, self.shadows, strict=True):
            assert (raw(x) == 255).all(), "written while it was being received"
            x.data.copy_(shadow)


@contextmanager
def nccl_rules():
    """Gives the calls made, each as its group's ranks and a kind. On leaving, compares them with the peers'."""
    calls, messages, me = [], [], dist.get_rank()
    all_to_all, all_reduce, batch = dist.ProcessGroup.alltoall_base, dist.ProcessGroup.allreduce, dist.batch_isend_irecv

    def noted(group, kind):
        calls.append((tuple(dist.get_process_group_ranks(group)), kind))
        return calls[-1][0]

    def exchanging(group, got, sent, counts_got, counts_sent):
        assert got.dtype == sent.dtype and (sum(counts_got), sum(counts_sent)) == (len(got), len(sent))
        for peer, n_got, n_sent in zip(noted(group, "all_to_all"), counts_got, counts_sent, strict=True):
            messages.append(("send", me, peer, sent.dtype, sent[:n_sent].numel()))
            messages.append(("recv", peer, me, got.dtype, got[:n_got].numel()))
        work = StreamWork([sent], [got])
        work.works = [all_to_all(group, work.shadows[0], sent, counts_got, counts_sent)]
        return work

    def reducing(group, tensors, *options):
        noted(group, f"all_reduce {tensors[0].dtype} {tensors[0].numel()}")
        work = StreamWork([], tensors)
        work.works = [all_reduce(group, work.shadows, *options)]
        return work

    def posting(ops):
        ranks = tuple(dist.get_process_group_ranks(ops[0].group))
        assert any(seen == ranks and kind != "batch" for seen, kind in calls), "a group's first call needs all ranks"
        noted(ops[0].group, "batch")
        work = StreamWork(*([op.tensor for op in ops if op.op is way] for way in (dist.isend, dist.irecv)))
        shadows, untagged = iter(work.shadows), []
        for op in ops:
            sends = op.op is dist.isend
            ends = ("send", me, op.peer) if sends else ("recv", op.peer, me)
            messages.append((*ends, op.tensor.dtype, op.tensor.numel()))
            untagged.append(dist.P2POp(op.op, op.tensor if sends else next(shadows), op.peer, op.group))
        work.works = batch(untagged)
        return [work]

    with ExitStack() as patches:
        patches.enter_context(patch.dict(groups._COMMUNICATORS, clear=True))
        untagged = property(lambda _: False, lambda *_: None)
        patches.enter_context(patch.object(groups.Communicator, "has_tags", untagged, create=True))
        patches.enter_context(patch.object(dist.ProcessGroup, "alltoall_base", exchanging))
        patches.enter_context(patch.object(dist.ProcessGroup, "allreduce", reducing))
        patches.enter_context(patch.object(dist, "batch_isend_irecv", posting))
        yield calls
    found = on_all_ranks((calls, messages))
    for peer, (_, theirs) in enumerate(found):
        sent = [m[3:] for m in theirs if m[:3] == ("send", peer, me)]
        assert sent == [m[3:] for m in messages if m[:3] == ("recv", peer, me)], "messages pair up by order alone"
    for pair in combinations(range(len(found)), 2):
        a, b = ([c for c in found[rank][0] if set(pair) <= set(c[0]) and c[1] != "batch"] for rank in pair)
        assert a == b, "the calls of all groups need one order"


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("way", TRANSPORTS)
def test_a_step_with_second_derivatives_keeps_nccls_rules(mesh, way):
    layers = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh()).double()
    rows = torch.tensor([6, 0, 3, 3])

    def step(layers, x):
        y = layers(x.roll(2, 2)).cumsum(3)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        attended = F.scaled_dot_product_attention(*[y[:, :1].flatten(2).unsqueeze(-1)] * 3, is_causal=True)
        return slope, attended, y[:, :, rows], torch.fft.fft2(y).abs()

    whole = torch.randn(1, 2, 7, 6, dtype=torch.float64, requires_grad=True)
    shardwise.sync(layers)
    with transport(way), nccl_rules() as calls:
        check(step, [whole], [split(whole, mesh, (2, 3)[: mesh.ndim], "empty")], layers)
    kinds = {kind.split()[0] for _, kind in calls}
    assert kinds == ({"all_to_all"} if way == "packed" else {"all_to_all", "all_reduce", "batch"})


@pytest.mark.mesh(3)
@pytest.mark.parametrize("way", ["packed", "runs"])
def test_every_dtype_travels_in_one_that_nccl_has(mesh, way):
    dtypes = "bool int8 int16 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float16 bfloat16 complex64 complex128"
    terms = torch.tensor([[0, 1, 2, 0], [0, 1, 0, 4], [0, 2, 1, 2]])
    with transport(way), nccl_rules():
        for dtype in (getattr(torch, name) for name in dtypes.split()):
            own = terms[mesh.get_local_rank()].to(dtype)
            assert torch.equal(raw(collectives.all_gather(own, 0, mesh)), raw(terms.to(dtype)))
            for op, reduce in {"sum": torch.sum, "min": torch.amin, "max": torch.amax}.items():
                if op == "sum" or not dtype.is_complex:
                    got = collectives.all_reduce(own, op, mesh)
                    assert torch.equal(raw(got), raw(reduce(terms, 0).to(dtype))), (dtype, op)
        large = [2**63 + 5, 7, 2**64 - 2]
        own = torch.tensor(large[mesh.get_local_rank()], dtype=torch.uint64)
        found = [collectives.all_reduce(own, op, mesh).tolist() for op in ("sum", "min", "max")]
        assert found == [sum(large) % 2**64, min(large), max(large)]


@pytest.mark.mesh(2)
def test_sizes_travel_on_the_host(mesh):
    """A meta tensor stands for one that the host cannot read without waiting."""
    rank = mesh.get_local_rank()
    x = ShardTensor.from_local(torch.empty(2 + rank, 3, device="meta"), mesh, [Shard(0)])
    assert x.shape == (5, 3)
    with pytest.raises(ShardError, match=r"(?s)on cpu.*on meta.*one kind of device"):
        ShardTensor.from_local(torch.empty(rank, 3, device="meta" if rank else "cpu"), mesh, [Shard(0)])


@pytest.mark.mesh(3)
def test_a_group_made_by_its_members_does_not_split_the_worlds_communicator(mesh):
    world, bound = dist.group.WORLD, torch.device("cpu", 0)
    if dist.get_rank() < 2:
        world.bound_device_id = bound
        try:
            with patch.object(c10d, "_get_split_source", side_effect=AssertionError("this waits for rank 2")):
                pair = own_group([0, 1], world, "pair", "gloo", torch.device("cpu"))
            assert world.bound_device_id == bound
        finally:
            world.bound_device_id = None
        total = torch.ones(1)
        dist.all_reduce(total, group=pair)
        assert total == 2
        dist.destroy_process_group(pair)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_backward_stays_on_the_calling_thread_beside_a_gpu_mesh(device):
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda grad: seen.append(torch.autograd.is_multithreading_enabled()))
    with patch.object(groups, "DEVICE_TYPES", set()) as used, patch.object(backward, "DEVICE_TYPES", used):
        with fake_world(0, 2):
            groups.mesh_info_of(init_device_mesh(device, (2,)))
        x.backward()
    assert seen == [device == "cpu"] and torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("used_on", ["origin", "other"])
def test_a_pending_result_ends_on_the_stream_where_it_began(used_on):
    log, result = MagicMock(), torch.ones(1)
    streams = [log.origin, getattr(log, used_on)]
    with patch.object(torch.accelerator, "current_stream", side_effect=streams):
        transfer = on_this_stream(Transfer([log.work], lambda: result), torch.device("cuda", 0))
        assert transfer.wait() is result and transfer.wait() is result
    steps = [name for name, _, _ in log.mock_calls if not name.endswith("__eq__")]
    switched = ["origin.__enter__", "work.wait", "origin.__exit__", "other.wait_stream"]
    assert steps == (["work.wait"] if used_on == "origin" else switched)


def test_short_runs_are_staged_off_the_cpu():
    def messages(floats, device):
        block = Block(source=(0, 0), target=(0, 0), size=(4, floats), run=1)
        return len(reshard._runs(torch.empty(1, device=device).expand(block.size), block))

    assert [messages(1 << 15, "cpu"), messages(1 << 15, "meta"), messages(1 << 22, "meta")] == [4, 1, 4]


@pytest.mark.mesh(3)
@pytest.mark.parametrize("biased", [False, True])
def test_the_fused_recurrent_cells_stay_split(mesh, biased):
    def lstm(x, h, c, w_in, w_hidden, *biases):
        return torch.ops.aten._thnn_fused_lstm_cell(x @ w_in.T, h @ w_hidden.T, c, *biases)[:2]

    def gru(x, h, w_in, w_hidden, *biases):
        return torch.ops.aten._thnn_fused_gru_cell(x @ w_in.T, h @ w_hidden.T, h, *biases)[0]

    cells = [
        (lambda x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights), lstm, 3, 12),
        (torch.gru_cell, gru, 2, 9),
    ]
    for unfused, fused, count, gates in cells:
        shapes = [(5, 3)] * count + [(gates, 3)] * 2 + [(gates,)] * 2 * biased
        wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        parts = [*(split(x, mesh, 0, "empty") for x in wholes[:count]), *wholes[count:]]
        with shardwise.no_gather():
            check(unfused, wholes, parts, run=fused)


@pytest.mark.mesh(2)
def test_record_stream_reaches_the_piece(mesh):
    x, seen = split(torch.ones(5, 2), mesh, 0), []
    with torch.library._scoped_library("aten", "IMPL") as library, shardwise.no_gather():
        library.impl("record_stream", lambda tensor, stream: seen.append(tensor.data_ptr()), "CPU")
        x.record_stream(torch.Stream(device="cpu"))
    assert seen == [x.to_local().data_ptr()]


ON_CUDA = {
    "convolution": lambda x, new: F.conv2d(x, new(4, 4, 3, 3), padding=1),
    "batch_norm": lambda x, new: F.batch_norm(x, new(4), new(4), new(4), new(4), training=True),
    "group_norm": lambda x, new: F.group_norm(x, 2),
    "rms_norm": lambda x, new: F.rms_norm(x, (12, 8), new(12, 8)),
    "dropout": lambda x, new: F.dropout(x),
    "attention": lambda x, new: F.scaled_dot_product_attention(*[x.narrow(1, 0, 1)] * 3, is_causal=True),
    "interpolate": lambda x, new: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "pooling": lambda x, new: F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2, 1), 5),
    "scans": lambda x, new: x.softmax(2).cumsum(2).roll(1, 2).tril().topk(2, 2).values,
    "fft": lambda x, new: torch.fft.rfft2(x),
    "cdist": lambda x, new: torch.cdist(x, x),
    "scatter": lambda x, new: x.index_add(2, new(3, dtype=torch.long), new(2, 4, 3, 8)),
    "lstm_cell": lambda x, new: torch.lstm_cell(rows := x.sum((0, 1)), (rows, rows), new(32, 8), new(32, 8))[0],
}


@pytest.mark.parametrize("name", ON_CUDA)
def test_cuda_tensors_neither_gather_nor_meet_host_tensors(name):
    """Fake tensors take CUDA's branches in composite ops, and refuse operands on two devices."""

    def new(*shape, **options):
        return torch.empty(shape, device="cuda", **options)

    with fake_world(1, 2):
        mesh = init_device_mesh("cuda", (2,))
        groups.mesh_info_of(mesh)
        with FakeTensorMode(), torch.no_grad(), shardwise.no_gather():
            x = ShardTensor.from_local(new(2, 4, 8, 8), mesh, [Shard(2)], [4, 8], (2, 4, 12, 8))
            got = ON_CUDA[name](x, new)
    want = ON_CUDA[name](torch.ones(2, 4, 12, 8), lambda *shape, **options: torch.ones(shape, **options))
    assert (got.shape, got.dtype, got.device.type) == (want.shape, want.dtype, "cuda")


class OffHost(TorchDispatchMode):
    """Has the meta device stand in for a GPU, and refuses to mix its tensors with the host's, as CUDA would."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        if op.namespace == "c10d":
            results = [args[0] if "Tensor" in str(r.type) else fake_work() for r in op._schema.returns]
            return tuple(results) if len(results) > 1 else results[0]
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2 or op is torch.ops.aten.copy_.default, f"{op} got tensors on {devices}"
        return META_KERNELS.get(op, op)(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in ON_CUDA if name not in ("scatter", "fft", "cdist")])
def test_eager_code_off_the_host_keeps_to_its_device(name, dtype):
    """Fake tensors take the path of tracing. These take that of eager code, with its branches for a GPU."""

    def new(*shape, device="meta"):
        return torch.ones(shape, dtype=dtype, device=device)

    with fake_world(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        on_meta = {"backends_of": lambda _: {"meta": "fake"}, "own_group": lambda _, like, *rest: like}
        with patch.multiple(groups, options_of=lambda *_: None, **on_meta), shardwise.no_gather(), OffHost():
            x = ShardTensor.from_local(new(2, 4, 8, 8), mesh, [Shard(2)], [4, 8], (2, 4, 12, 8)).requires_grad_()
            got = ON_CUDA[name](x, new)
            got.backward(got.detach())
    want = ON_CUDA[name](new(2, 4, 12, 8, device="cpu"), partial(new, device="cpu"))
    assert (got.shape, got.dtype, x.grad.shape, x.grad.device.type) == (want.shape, want.dtype, x.shape, "meta")
