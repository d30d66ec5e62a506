"""`shard`, `scatter`, `gather` and the factories."""

from collections import UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, full
from tests.compare import KINDS, sizes_for, split
from tests.traffic import TRANSPORTS, traffic, transport

MESHES = pytest.mark.mesh(3, (2, 2))
Pair = namedtuple("Pair", "field mask")


@dataclass
class Sample:
    pair: Pair
    name: str


def batch():
    torch.manual_seed(0)
    field = torch.randn(2, 3, 7, 5, requires_grad=True)
    pair = Pair(field.detach().transpose(0, 3).to(torch.bfloat16), field[0] > 0)
    return UserDict(x=field, samples=[Sample(pair, "a")], label=torch.tensor([1, 2]), step=torch.tensor(3), none=None)


def tensors_of(found):
    return [found["x"], *found["samples"][0].pair, found["label"], found["step"]]


@MESHES
@pytest.mark.parametrize("how", TRANSPORTS)
def test_a_nested_batch_goes_out_and_comes_back(mesh, how):
    want, last = batch(), mesh.size() - 1
    with transport(how):
        sent = shardwise.scatter(want if dist.get_rank() == last else None, 2, mesh, src=last)
        for got in (sent, shardwise.shard(want, 2, mesh)):
            assert type(got) is UserDict and got["samples"][0].name == "a" and got["none"] is None
            assert [type(x) is ShardTensor for x in tensors_of(got)] == [True] * 3 + [False] * 2
            assert got["x"].requires_grad and got["x"].placements == (Shard(2),) * mesh.ndim
            assert_close([full(x) for x in tensors_of(got)], tensors_of(want), atol=0, rtol=0)
            back = shardwise.gather(got, dst=1)
            if dist.get_rank() == 1:
                assert_close(tensors_of(back), tensors_of(want), atol=0, rtol=0)
            else:
                assert back is None
    assert sent["x"].is_leaf


@dataclass
class Scaled:
    image: torch.Tensor

    def __post_init__(self):
        self.image = self.image / 255


class Wrapper(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


@pytest.mark.mesh(3)
def test_containers_are_neither_changed_nor_initialised_again(mesh):
    sample = Scaled(torch.arange(7.0))
    want = Wrapper(sample=sample)
    with torch.device("meta"):
        sent = shardwise.scatter(None if dist.get_rank() else want, 0, mesh)
    for got in (sent, shardwise.shard(want, 0, mesh)):
        assert type(got) is Wrapper and want["sample"] is sample
        assert_close(got["sample"].image.full_tensor(), torch.arange(7.0) / 255)


@pytest.mark.mesh(3)
def test_what_would_stay_as_it_is_raises(mesh):
    for given, dim in [(np.zeros(7), 0), ({"x": np.zeros(7), "y": torch.zeros(7)}, {"x": 0})]:
        for cut in (shardwise.scatter, shardwise.shard):
            with pytest.raises(ShardError, match="from_numpy|shardwise.load"):
                cut(given, dim, mesh)
    x = shardwise.zeros(7, dim=0, device_mesh=mesh)
    with pytest.raises(ShardError, match="from_dtensor"):
        shardwise.gather([x, x.to_dtensor()])


@MESHES
def test_dims_by_key_and_explicit_sizes(mesh):
    want, sizes = batch(), sizes_for(7, mesh.size(0), "empty")
    dim = {"x": (2, None)[: mesh.ndim], "samples": [{"pair": [None, (1, None)[: mesh.ndim]]}]}
    given = want if dist.get_rank() == 0 else None
    for got in (shardwise.shard(want, dim, mesh, sizes=sizes), shardwise.scatter(given, dim, mesh, sizes=sizes)):
        assert [list(x.piece_sizes()) if type(x) is ShardTensor else None for x in tensors_of(got)] == [
            sizes,
            None,
            sizes,
            None,
            None,
        ]
        assert got["x"].placements == (Shard(2), Replicate())[: mesh.ndim]
        assert_close([full(x) for x in tensors_of(got)], tensors_of(want), atol=0, rtol=0)


@pytest.mark.mesh(3)
def test_only_pieces_travel(mesh):
    whole = torch.randn(400, 9)
    with traffic() as out:
        x = shardwise.scatter(None if dist.get_rank() else whole, 1, mesh)
    with traffic() as back:
        shardwise.gather(x)
    piece = whole.nbytes // 3
    assert (out.sent // piece, back.sent) == ((0, piece) if dist.get_rank() else (2, 0))  # and a short description


@MESHES
def test_gather_takes_any_layout(mesh):
    whole = torch.randn(3, 7, 2)
    pending = ShardTensor.from_local(whole, mesh, [Partial()] * mesh.ndim)
    found = shardwise.gather(
        [pending, *(split(whole, mesh, 1, kind).flatten(0, 1) for kind in KINDS), split(whole[:0], mesh, 1)]
    )
    if dist.get_rank() == 0:
        assert_close(found, [whole * mesh.size(), *[whole.flatten(0, 1)] * 3, whole[:0]])


@pytest.mark.mesh(2)
def test_what_is_wrong_on_the_source_is_raised_on_all(mesh):
    for given, options, message in [
        (None, {}, "got None"),
        (torch.ones(3), {"dim": 1}, "out of range"),
        (torch.ones(3), {"sizes": [1, 1]}, "add up to 2"),
        ({"x": torch.ones(3)}, {"dim": {"y": 0}}, r"dim names \['y'\]"),
        ([torch.ones(3), lambda: 0], {}, "pickle"),
        (torch.ones(3), {"src": dist.get_rank()}, "the same src"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.scatter(None if dist.get_rank() else given, **{"dim": 0, "device_mesh": mesh, **options})


@MESHES
def test_factories(mesh):
    def drawn(kind):
        options, found = {"device_mesh": mesh, "sizes": sizes_for(7, mesh.size(), kind)}, []
        for name, arguments in [
            ("arange", (7,)),
            ("arange", (1, -1, -0.3)),
            ("arange", (1 << 60, (1 << 60) + 7)),
            ("linspace", (0.1, 3, 7)),
        ]:
            x = getattr(shardwise, name)(*arguments, **options)
            assert list(x.piece_sizes()) == options["sizes"]
            assert_close(full(x), getattr(torch, name)(*arguments))
        for name in ("zeros", "ones"):
            x = getattr(shardwise, name)(2, 7, dim=-1, dtype=torch.float64, requires_grad=True, **options)
            assert x.is_leaf and x.requires_grad and x.to_local().untyped_storage().nbytes() == x.to_local().nbytes
            assert_close(full(x), getattr(torch, name)(2, 7, dtype=torch.float64))
        assert shardwise.empty((2, 7), dim=1, **options).shape == (2, 7)
        torch.manual_seed(0)
        found += [full(make(300, 7, dim=1, **options)) for make in (shardwise.rand, shardwise.randn)]
        return [*found, full(shardwise.randint(3, 6, (300, 7), dim=1, **options))]

    uniform, normal, integers = first = drawn("ragged")
    assert_close(drawn("empty"), first, atol=0, rtol=0)
    assert uniform.min() >= 0 and abs(uniform.mean() - 0.5) < 0.05 and abs(normal.std() - 1) < 0.1
    assert integers.unique().tolist() == [3, 4, 5]
