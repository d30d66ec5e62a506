"""Code that does not go through torch's ordinary ops: `torch.distributed`, C++ extensions and DLPack."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from torch.distributed.tensor import Partial, Replicate
from torch.testing import assert_close
from torch.utils import dlpack

import shardwise
from shardwise import ShardError, full
from tests.compare import flat, split
from tests.helpers.counting import among_fake_ranks
from tests.large import warned

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")

COLLECTIVES = [
    "dist.all_reduce(x, group=group)",
    "dist.all_reduce(x[1:], dist.ReduceOp.MAX, group=group)",
    "dist.all_reduce(x.view(4, 6), group=group, async_op=True).wait()",
    "dist.broadcast(x, group=group, group_src=1)",
    "y = [torch.zeros(6, 4), torch.zeros(6, 4)]; dist.all_gather(y, x, group=group)",
    "y = [torch.zeros_like(x), torch.zeros_like(x)]; dist.all_gather(y, x, group=group)",
    "y = [torch.zeros_like(x), torch.zeros_like(x)]; dist.all_gather(y, full(x), group=group)",
    "y = torch.cat([x, x]); dist.all_gather_into_tensor(y, x, group=group)",
    "y = torch.zeros(3, 4); dist.reduce_scatter_tensor(y, x, group=group)",
    "y = torch.zeros(6, 4); dist.all_to_all_single(y, x, group=group)",
    "y = functional.all_reduce(x, 'sum', group) + x",
    "y = functional.reduce_scatter_tensor(x, 'sum', 0, group) * 1",
]


def replicas(mesh):
    """The mesh that splits, a group of two ranks to communicate in, and values that differ between replicas."""
    inner, group = mesh[mesh.mesh_dim_names[-1]], mesh.get_group(0)
    replica = mesh.get_local_rank(0) if mesh.ndim > 1 else 0
    return inner, group, torch.arange(24.0).view(6, 4) * (1 - 3 * replica)


@pytest.mark.mesh(2, (2, 2))
def test_a_collective_takes_the_whole_tensor(mesh):
    inner, group, whole = replicas(mesh)
    for line in COLLECTIVES:
        for x in (split(whole, inner, 0), split(whole, inner, 1, "empty"), split(whole, inner, None)):
            found = [{"x": x, "y": x}, {"x": whole.clone()}]
            found[1]["y"] = found[1]["x"]
            for names in found:
                exec(line, {**globals(), "group": group, "functional": _functional_collectives}, names)
            assert_close(*([full(t) for t in flat([names["x"], names["y"]])] for names in found), msg=line)
    terms = shardwise.redistribute(whole, inner, [Partial()])
    with warned() as warnings:
        dist.all_reduce(terms, group=group), dist.all_reduce(whole, group=group)
        dist.all_reduce(split(whole, inner, 0), group=group)
    assert_close(terms.redistribute(placements=[Replicate()]).to_local(), whole)
    assert [w.category for w in warnings] == [shardwise.GatherWarning]


@pytest.mark.mesh(2, (2, 2))
def test_a_compiled_collective_takes_the_whole_tensor(mesh):
    inner, group, whole = replicas(mesh)

    def function(x):
        y, stacked = x * 2, torch.zeros(12, 4)
        dist.all_reduce(y, group=group)
        dist.all_gather_into_tensor(stacked, x, group=group)
        return y + 1, stacked

    found = torch.compile(function, backend="aot_eager", fullgraph=True)(split(whole, inner, 0))
    assert_close([full(t) for t in found], list(function(whole)))


@pytest.mark.mesh(2)
def test_a_call_whose_result_differs_between_ranks_is_refused(mesh):
    whole = torch.arange(4.0)
    x, peer = split(whole, mesh, 0), 1 - dist.get_rank()
    for call in (
        lambda: dist.send(x, peer),
        lambda: dist.irecv(x, peer),
        lambda: dist.reduce(x, 0),
        lambda: dist.scatter(x, None if dist.get_rank() else [whole, whole]),
        lambda: dist.reduce_scatter_tensor(x, torch.zeros(8)),
        lambda: dist.all_to_all_single(x, whole),
        lambda: torch.ops._c10d_functional.all_reduce_(x, "sum", mesh.get_group().group_name),
    ):
        with pytest.raises(ShardError, match="torch.distributed's .* cannot take"):
            call()
    assert_close(full(x), whole)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_such_a_call_is_refused_in_compiled_code_too(mesh, fullgraph):
    whole = torch.arange(4.0)
    x = split(whole, mesh, 0)
    for call in (
        lambda x: dist.reduce_scatter_tensor(x, torch.arange(8.0)),
        lambda x: dist.all_to_all_single(input=whole, output=torch.empty_like(x)),
    ):
        with pytest.raises(ShardError, match="torch.distributed's .* cannot take"):
            torch.compile(call, backend="aot_eager", fullgraph=fullgraph)(x)
    assert_close(full(x), whole)
    plain = torch.zeros(2)
    torch.compile(lambda x: dist.reduce_scatter_tensor(plain, x), backend="aot_eager", fullgraph=fullgraph)(x)
    assert_close(plain, 2 * whole.chunk(2)[dist.get_rank()])


def made_in_each_way(mesh):
    x = shardwise.shard(torch.ones(6, 4), 0, mesh)
    arriving = x.redistribute(placements=[Replicate()], async_op=True)
    compiled = torch.compile(torch.sin, backend="aot_eager")(x)
    return [x, x + 1, x[1:], x.view(4, 6), x.data, copy.deepcopy(x), x.clone().t_(), arriving, compiled]


def test_dlpack_raises_in_place_of_a_null_pointer():
    with among_fake_ranks(0, 2) as mesh:
        for x in made_in_each_way(mesh):
            with pytest.raises(RuntimeError, match="Cannot access data pointer"):
                dlpack.to_dlpack(x)
            assert not x.is_shared()


SOURCE = """
#include <torch/csrc/utils/pybind.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("untyped", [](at::Tensor x) { return *static_cast<float*>(x.data_ptr()); });
  m.def("typed", [](at::Tensor x) { return *x.data_ptr<float>(); });
  m.def("constant", [](at::Tensor x) { return *x.const_data_ptr<float>(); });
  m.def("accessor", [](at::Tensor x) { return x.accessor<float, 2>()[0][0]; });
}
"""


@pytest.mark.slow
def test_an_extension_raises_in_place_of_reading_a_null_pointer(tmp_path):
    from torch.utils.cpp_extension import load_inline

    extension = load_inline("reader", SOURCE, build_directory=tmp_path, no_implicit_headers=True)
    with among_fake_ranks(0, 2) as mesh:
        tensors = made_in_each_way(mesh)
        for read in (extension.untyped, extension.typed, extension.constant, extension.accessor):
            assert read(tensors[0].to_local()) == 1
            for x in tensors:
                with pytest.raises(RuntimeError, match="Cannot access data pointer|data is not allocated"):
                    read(x)
