"""Code that touches only plain tensors behaves inside a split model as it does in one process, and sends nothing."""

import copy
import gc
import io
import pickle
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise._dispatch.deferred import aliases, nodes, recording
from shardwise._tensor.deferred import Deferred
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from

N = 24


def ones():
    return torch.ones(N, N, dtype=torch.float64)


def through_numpy(w):
    x = torch.zeros(N, N, device="cpu")
    earlier, view = x + 1, x[3:]
    array = x.numpy()
    array[2:9] = 1
    between = x * 2
    array[5] = 7
    return x, earlier, view, between


def through_numpy_with_a_gradient(w):
    x = (ones() * w).cpu()
    x.detach().numpy()[2] = 5
    return x * 2, x


def sources_are_written(w):
    small, large = w.clone(), torch.from_numpy(np.ones((N, N)))
    results = [ones() * small, large * 2]
    small.mul_(3)
    large.numpy()[0] = 9
    with torch.no_grad():
        results.append(ones() * w)
        w.add_(1)
    return results


def large_sources_are_written(w):
    with patch.object(nodes, "COPIED_BYTES", 0):
        return sources_are_written(w)


def exported_sources_are_written(w):
    source = torch.rand(N, N, device="cpu")
    array = np.from_dlpack(source)
    with patch.object(nodes, "COPIED_BYTES", 0):
        doubled = source * 2
    array[3] = 7
    return doubled, source


def kernels_that_read_memory(w):
    return w.tensor_split(torch.arange(N * N, device="cpu")[3:20:7])


def parts_of_padded_gradients(w):
    x, aten = ones() * w, torch.ops.aten
    return aten.unfold_backward(x, [2 * N - 1], 0, N, 1)[5:9] * 1, aten.slice_backward(x, [2 * N, N], 0, 3, N + 3, 1)[
        5:9
    ]


def random_fill(w):
    x = torch.zeros(N, N)
    row = x[2]
    return x.normal_(), row, F.dropout(ones() * w, 0.5), torch.randn_like(ones())


def aliases_after_memory(w):
    x = ones()
    view, detached = x[1:].t(), x.detach()
    x.data_ptr()
    view.mul_(w[1:])
    return x, view, detached


def write_to_memory_with_a_gradient(w):
    x = ones() * w
    view = x[2:]
    with torch.no_grad():
        x.uniform_()
    view.mul_(w)
    x.as_strided((3, 3), (2, 5)).add_(w[:3])
    return x, view


def changed_shapes(w):
    x, y, out = ones().tril()[:, 1:], ones() * w, torch.empty(N, N, dtype=torch.float64)
    torch.mul(ones(), 3, out=out)
    return x.t_(), y.unsqueeze_(0), ones().resize_(5), out


def leaves(w):
    x, y, z, p = ones().requires_grad_(), ones(), torch.zeros(N, N, requires_grad=True), nn.Parameter(ones() * w)
    y.requires_grad = True
    (x * y * p + z).sum().backward()
    return [t.grad for t in (x, y, z, p)], isinstance(p, nn.Parameter)


def data_is_set(w):
    p, q = nn.Parameter(randn(N, N)), ones()
    p.data = ones() * w
    q.data = p.data * 2
    return p.detach(), q


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        assert x.data_ptr()
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def own_functions(w):
    return [function.apply(ones() * w)[1:] * w for function in (Reversed, Doubled, Cubed)]


def derivatives(w):
    x = (ones() * w).sin()
    y = x.square().relu_()
    dx, dw = torch.autograd.grad(y.sum(), (x, w), create_graph=True)
    return dx, dw, torch.func.grad(lambda v: (v * x.detach()).sum())(w.detach()), torch.vmap(lambda r: r @ x)(x)


def conversions(w):
    x = ones().cumsum(0)
    buffer = io.BytesIO()
    torch.save({"x": x * 2, "view": (x * 3)[1:]}, buffer)
    buffer.seek(0)
    loaded = torch.load(buffer, weights_only=True)
    copies = [pickle.loads(pickle.dumps(x + 1)), copy.deepcopy(x + 2), torch.from_dlpack(x + 3), copy.copy(x + 4)]
    numbers = [float(x[1, 1]), int(x[2, 2]), f"{x[3, 3]:.1f}" == "4.0", str(x) == str(x.cpu().clone().to(x.device))]
    made = [
        torch.tensor([x[0, 0], x[5, 5]]),
        torch.as_tensor(np.asarray((x + 5).cpu())),
        x.new(2).zero_(),
        x.new_ones(2),
    ]
    return loaded, copies, numbers, made, x.tolist(), [row.sum() for row in x], x.type() == w.type()


def other_views(w):
    x = ones() * w
    return torch.view_as_complex(x.view(N, -1, 2)).conj() * 2, ones().view(torch.int64) + 1, x.split([1, N - 1], -1)


def values_decide(w):
    x = ones().tril() * w
    return x[x > 0.5], x.nonzero(), x.detach().unique(), ones().to_sparse().values()


def long_loop(w):
    x = ones()
    for i in range(3 * recording.MAX_DEPTH):
        x = x * 0.9 + w
        x[i % N, 0] = i
        if i > 2 * recording.MAX_DEPTH and x.max() < 0:
            break
    return x


def layers(w):
    image = (ones() * w).expand(2, 3, N, N)
    norm = nn.BatchNorm2d(3).double()
    return norm(F.conv2d(image, randn(3, 3, 3, 3))), norm.running_mean, F.interpolate(image, scale_factor=1.5)


PROGRAMS = [
    through_numpy,
    through_numpy_with_a_gradient,
    sources_are_written,
    large_sources_are_written,
    exported_sources_are_written,
    kernels_that_read_memory,
    parts_of_padded_gradients,
    random_fill,
    aliases_after_memory,
    write_to_memory_with_a_gradient,
    changed_shapes,
    leaves,
    data_is_set,
    own_functions,
    derivatives,
    conversions,
    other_views,
    values_decide,
    long_loop,
    layers,
]


def inside_a_model(mesh, function):
    def model(x):
        assert type(ones()) is Deferred
        return function(), x.sum()

    with large_from(LIMIT), shardwise.no_gather(strict=True):
        result, total = shardwise.split(model, 0, mesh)(torch.ones(4))
    assert total == 4
    return result


def outcome(program, run):
    torch.manual_seed(0)
    w = randn(N).requires_grad_()
    results = run(lambda: program(w))
    tracked = [x for x in torch.utils._pytree.tree_leaves(results) if getattr(x, "requires_grad", False)]
    if tracked:
        sum(x.abs().sin().sum() for x in tracked).backward()
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().cpu().numpy(), (results, w.grad)
    )


@pytest.mark.mesh(2)
@pytest.mark.parametrize("program", PROGRAMS)
def test_on_one_rank_alone(mesh, program):
    if mesh.get_rank() == 0:
        found = outcome(program, lambda function: inside_a_model(mesh, function))
        assert_close(found, outcome(program, lambda function: function()))
    else:
        inside_a_model(mesh, lambda: None)


@pytest.mark.mesh(2)
def test_torchs_collectives(mesh):
    def model():
        count, parts, work = torch.zeros(N, N), [torch.empty(N, N) for _ in range(2)], torch.zeros(N, N)
        count[0] += 1
        dist.all_reduce(count)
        dist.all_gather(parts, torch.full((N, N), 1.0 * mesh.get_rank()))
        before = count * 1
        dist.all_reduce(count)
        dist.all_reduce(work.add_(1)[1:], async_op=True).wait()
        return before[0, 0], count[0, 0], parts[1][0, 0], work[:2, 0].sum()

    assert [x.item() for x in inside_a_model(mesh, model)] == [2, 4, 1, 3]


@pytest.mark.mesh(2)
def test_errors_are_torchs(mesh):
    for wrong, message in [
        (lambda: ones() + torch.ones(N + 1, N), "must match the size"),
        (lambda: ones().long().add_(0.5), "can't be cast"),
        (lambda: ones()[:1].expand(N, N).add_(1), "more than one element"),
        (lambda: ones().t().view(-1), "view size is not compatible"),
        (lambda: (ones() * randn(N).requires_grad_()).cpu().numpy(), "requires grad"),
        (lambda: ones()[N], "out of bounds"),
    ]:
        with pytest.raises((RuntimeError, IndexError), match=message):
            inside_a_model(mesh, wrong)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(N))

    def forward(self, x):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.outer(torch.arange(N).double(), self.weight.detach()).cos())
            self.first = ones() * self.weight
        return (x * self.table * self.weight).sum()


@pytest.mark.mesh(2)
def test_what_a_model_keeps_stays_right(mesh, tmp_path):
    plain, model, states = Cached(), shardwise.split(Cached(), 0, mesh), []
    with large_from(LIMIT):
        for each in (model, plain):
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            for _ in range(2):
                each(randn(N, N)).backward()
                optimizer.step()
            if mesh.get_rank() == 0:
                torch.save(each.state_dict(), tmp_path / "model.pt")
                states.append((torch.load(tmp_path / "model.pt", weights_only=True), each.first.sum()))
        assert_close(model(randn(N, N)), plain(randn(N, N)))
    assert_close(states[:1], states[1:])


@pytest.mark.mesh(2)
def test_a_record_does_not_hoard_memory(mesh):
    def model():
        total = ones()
        for _ in range(20):
            total = total + torch.rand(N, N, dtype=torch.float64)
            if type(total) is Deferred:
                assert len(aliases.aliases_of(total).node.record()) < 3 * recording.MAX_SOURCE_RATIO
        hooked = (ones() * randn(N).requires_grad_()).sin()
        hooked.register_hook(lambda grad: None)
        return weakref.ref(aliases.aliases_of(hooked).node)

    gc.collect()
    gc.disable()
    try:
        before = set(aliases.LIVE_DEFERRALS)
        assert inside_a_model(mesh, model)() is None
        assert before == aliases.LIVE_DEFERRALS
    finally:
        gc.enable()
