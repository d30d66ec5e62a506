"""A kernel that has no rule gives one process's results, however it takes the memory of its tensors."""

import copy
import random
import re
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise import ShardError, ShardTensor, full
from shardwise._torch.patches import APPLY_IS_PYTHON
from shardwise._torch.tensors import CAN_REFUSE_DATA_PTR
from tests.compare import check, split
from tests.kernels.libraries import load
from tests.large import large_from, warned

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")]
WAYS = "by_triton", "by_autotuned_triton", "by_address", "by_numpy", "by_dlpack", "by_cpp"


def own_kernels():
    return load("tests.kernels.own_kernels")


def inputs():
    torch.manual_seed(0)
    return torch.randn(7, 4, requires_grad=True), torch.randn(4, requires_grad=True)


def after_ops(function, x, w):
    return function.apply(x.sin(), w * 2).cos()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.mesh(3, (2, 2))
def test_a_function_gathers_with_one_warning(mesh):
    kernels, (x, w) = own_kernels(), inputs()
    for way in WAYS:
        for first in (way, "by_torch"):
            function = kernels.function_of(getattr(kernels, first), getattr(kernels, way))
            with warned() as warnings:
                for dims, kind in ((0, "ragged"), (0, "empty"), ((0, 1)[: mesh.ndim], "chunk")):
                    y = check(partial(after_ops, function), [x, w], [split(x, mesh, dims, kind), w])
                    assert type(y) is ShardTensor
            (message,) = [str(warning.message) for warning in warnings]
            assert message.startswith("RunningSum at") and "to_local" not in message
            assert 'shardwise.rule(RunningSum, "x: n _, w: _ -> n _")' in message


@pytest.mark.mesh(2)
def test_the_suggested_line_can_be_pasted(mesh):
    kernels = own_kernels()

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, w, seen):
            ctx.save_for_backward(x, w)
            kernels.at_address(seen)[...] += 1
            return x * w, x.sum(2)

        @staticmethod
        def backward(ctx, grad, of_sum):
            x, w = ctx.saved_tensors
            return grad * w + of_sum.unsqueeze(2), None, (grad * x).sum((0, 1)), None

    wholes = [torch.randn(2, 7, 4, requires_grad=True), inputs()[1], torch.zeros(7)]
    parts = [split(wholes[0], mesh, 1), wholes[1], split(wholes[2], mesh, 0)]
    with warned() as warnings:
        check(lambda x, w, seen: Scale.apply(x, 2.0, w, seen), wholes, parts)
    line = re.search(r"^ +(shardwise.rule.*)$", str(warnings[0].message), re.MULTILINE)[1]
    assert line == 'shardwise.rule(Scale, "x: _ n _, w: _, seen: n -> _ n _, _ n", written="seen")'
    eval(line)
    with shardwise.no_gather():
        check(lambda x, w, seen: Scale.apply(x, 2.0, w, seen), wholes, parts)


@pytest.mark.mesh(2)
def test_a_function_of_torch_ops_stays_split_and_no_gather_refuses_the_others(mesh):
    kernels, (x, w) = own_kernels(), inputs()
    with shardwise.no_gather():
        check(kernels.function_of(kernels.by_torch).apply, [x, w], [split(x, mesh, 0), w])
        for kernel in (kernels.by_triton, kernels.by_cpp):
            with pytest.raises(ShardError, match=r"no_gather\(\): RunningSum"):
                kernels.function_of(kernel).apply(split(x, mesh, 0), w)


@pytest.mark.mesh(2)
def test_views_writes_and_compiled_code_in_a_function_do_not_gather(mesh):
    sine = compiled(lambda x: x.sin().t())

    class Busy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x[1:].add_(1)
            x.data = x.data * 2
            return sine(x).t() + x.view(4, 7).view(7, 4) + x.detach().t_().t() + copy.deepcopy(x.detach())

    x = inputs()[0].detach()
    with shardwise.no_gather():
        check(Busy.apply, [x], [split(x, mesh, 0)])


@pytest.mark.mesh(2, 3)
def test_a_bare_launch_reads_and_writes_views(mesh):
    kernels, (x, w) = own_kernels(), (t.detach() for t in inputs())
    sum_into = kernels.by_triton

    def beyond_the_view(x, w, y):
        kernels.running_sum[(1,)](x[:1], w, y[:1], 7, *x.stride(), *y.stride(), COLUMNS=4)

    cases = [
        beyond_the_view,
        sum_into,
        kernels.by_autotuned_triton,
        lambda x, w, y: sum_into(x, w, x),
        lambda x, w, y: sum_into(x[:-1], w, x[1:]),  # it reads what it has just written
        lambda x, w, y: sum_into(x[:-1].detach(), w, x[1:].detach()),
        lambda x, w, y: sum_into(x[::2], w, y[3:]),
        lambda x, w, y: sum_into(x.view(4, 7).t(), w, y.view(4, 7).t()),
        lambda x, w, y: sum_into(x[2:3].expand(7, 4).detach(), x[5], y),
        lambda x, w, y: sum_into(x, w, plain := torch.zeros(7, 4)) or plain,
    ]
    for case in cases:
        for kind in ("ragged", "empty"):
            check(case, [x, w, x * 0], [split(x, mesh, 0, kind), w, split(x * 0, mesh, 0, kind)])
    for case in cases[1:]:  # an inference tensor does not know its base
        with torch.inference_mode():
            check(case, [x, w, x * 0], [split(x, mesh, 0), w, split(x * 0, mesh, 1)])
    with warned() as warnings:
        for _ in range(2):
            kernels.by_autotuned_triton(split(x, mesh, 0), w, x * 0)
    assert len(warnings) == 1 and "The Triton kernel running_sum_source" in str(warnings[0].message)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("way", ["by_triton", "by_address", "on purpose"])
def test_a_functions_writes_reach_the_pieces(mesh, way):
    kernel, (x, w) = getattr(own_kernels(), way, own_kernels().by_cpp), inputs()

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, forward_log, backward_log):
            kernel(x, w, forward_log)
            kernel(x, w, x)
            ctx.mark_dirty(x)
            ctx.save_for_backward(backward_log.view(-1))
            ctx.w = w.detach()
            return x

        @staticmethod
        def backward(ctx, grad):
            log = ctx.saved_tensors[0].view(7, 4)
            kernel(grad.flip(0), ctx.w, log)
            return log.flip(0), None, None, None

    def function(x, w, first, second):
        assert InPlace.apply(x, w.detach(), first, second) is x
        return x * w

    if way == "on purpose":
        shardwise.rule(InPlace)
    logs = [torch.zeros(7, 4), torch.zeros(7, 4)]
    for kind in ("ragged", "empty"):
        check(function, [x, w, *logs], [split(x, mesh, 0, kind), w, *(split(t, mesh, 0) for t in logs)])


@pytest.mark.mesh(2)
def test_what_comes_before_the_request_for_memory_happens_once(mesh):
    kernels, (x, w) = own_kernels(), inputs()

    def function_with(before):
        class Noisy(torch.autograd.Function):
            @staticmethod
            def forward(x, w, steps, factor=3):
                before(x, steps)
                y, noise = torch.empty_like(x), torch.rand(4) + random.random()
                kernels.by_cpp(x, noise, y)
                return y + steps * factor

            @staticmethod
            def setup_context(ctx, inputs, output):
                pass

            @staticmethod
            def backward(ctx, grad):
                return grad, None, None, None

        def seeded(x, w, steps):
            torch.manual_seed(0), random.seed(0)
            y = Noisy.apply(x, w, steps) if APPLY_IS_PYTHON else Noisy.apply(x, w, steps=steps)
            return y, torch.rand(2)

        return seeded

    for before in (
        lambda x, steps: steps.add_(1),
        lambda x, steps: kernels.at_address(steps).__iadd__(1),
        lambda x, steps: x[1:].mul_(2),
        lambda x, steps: kernels.by_triton(x, w, x),
    ):
        for kind in ("ragged", "empty"):
            parts = [split(x.detach(), mesh, 0, kind), w, torch.zeros(1)]
            check(function_with(before), [x.detach(), w, torch.zeros(1)], parts)

    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, takes_memory):
            x.mul_(2)
            return takes_memory and x.data_ptr()

    Late.apply(split(x.detach(), mesh, 0), False)
    with pytest.raises(ShardError, match=r"Late wrote to a tensor of shape \(7, 4\).*shardwise.rule\(Late\)"):
        Late.apply(split(x.detach(), mesh, 0), True)


@pytest.mark.mesh(2)
def test_checkpoints(mesh):
    kernels, (x, w) = own_kernels(), inputs()

    def after_a_product(x, w, y):
        kernels.by_cpp(x @ torch.eye(4), w, y)

    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    selective = {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, policy)}
    for options in ({"use_reentrant": True}, {"use_reentrant": False}, selective):
        for pair in ([kernels.by_triton], [after_a_product], [kernels.by_torch, kernels.by_cpp]):
            found = []
            for leaf in (x.detach().requires_grad_(), split(x, mesh, 0)):
                function, weight, y = kernels.function_of(*pair), w.detach().requires_grad_(), leaf
                for _ in range(2):
                    y = checkpoint(partial(after_ops, function), y, weight, **options)
                y.sum().backward()
                found.append((full(y), full(leaf.grad), weight.grad))
            assert_close(found[1], found[0])


class Model(nn.Module):
    """One call is on a split tensor, and one on a table that `split` defers."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.weight = function, nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.register_buffer("features", torch.randn(7, 4))

    def forward(self, x):
        return self.function(self.linear(x), self.weight) + self.function(self.linear(self.features), self.weight)


@pytest.mark.mesh(2)
def test_inside_a_split_model(mesh):
    kernels, (x, _) = own_kernels(), inputs()
    for way in ("by_triton", "by_address", "by_numpy", "by_cpp"):
        model = Model(kernels.function_of(getattr(kernels, way)).apply)
        with large_from(64), warned() as warnings:
            run = shardwise.split(lambda model, x: model(x), 0, mesh)
            check(lambda model, x: model(x), [x], [x], shardwise.sync(model, mesh), run)
        assert sum("RunningSum" in str(warning.message) for warning in warnings) == 1


@pytest.mark.mesh(2)
@pytest.mark.skipif(APPLY_IS_PYTHON, reason="an earlier alias then leads to the interception by itself")
def test_an_alias_of_apply_from_before_the_first_mesh(mesh):
    kernels, (x, _) = own_kernels(), inputs()
    for kernel, wrap in ((kernels.by_cpp, lambda f: f), (kernels.by_torch, partial(compiled, fullgraph=True))):
        model = Model(vars(torch._C._FunctionBase)["apply"].__get__(None, kernels.function_of(kernel)))
        run = wrap(shardwise.sync(model, mesh))
        check(lambda model, x: model(x), [x], [split(x, mesh, 0)], model, lambda _, x, run=run: run(x))


@pytest.mark.mesh(2)
def test_a_launch_on_deferred_tensors(mesh):
    kernels, (x, w) = own_kernels(), inputs()

    def function(x, w):
        table, scaled = torch.empty(7, 4), torch.arange(28.0).view(7, 4) * w
        kernels.by_triton(torch.arange(28.0).view(7, 4), w, table)
        kernels.by_triton(table, w, scaled)
        return x * table + scaled

    with large_from(64):
        check(function, [x, w], [x, w], run=shardwise.split(function, {"x": 0}, mesh))


@pytest.mark.mesh(2)
def test_a_function_that_breaks_the_graph(mesh):
    kernels, (x, w) = own_kernels(), inputs()
    for kernel in (kernels.by_triton, kernels.by_address, kernels.by_cpp):
        function = partial(after_ops, kernels.function_of(torch.compiler.disable(kernel)))
        check(function, [x, w], [split(x, mesh, 0), w], run=compiled(function))


@pytest.mark.mesh(2)
def test_a_launch_in_a_graph(mesh):
    """Dynamo records the launch of a compiled kernel only. So this one looks compiled, and runs in the interpreter."""
    from triton.runtime.jit import JITFunction

    kernels, (x, w) = own_kernels(), inputs()

    class Interpreted(JITFunction):
        def run(self, *args, **kwargs):
            assert ShardTensor not in map(type, args)
            return kernels.running_sum.run(*args, **kwargs)

    kernel = partial(kernels.by_triton, kernel=Interpreted(kernels.running_sum_source))
    apply = kernels.function_of(kernel).apply

    def in_a_function(x, w):
        return apply(x.sin(), w).cos()

    def on_views(x, w):
        y = torch.zeros_like(x)
        kernel(x[::2], w, y[3:])
        kernel(y, w, x)
        return y

    with (
        patch("torch.utils._triton.has_triton", lambda **_: True),
        patch("torch._higher_order_ops.triton_kernel_wrap.get_mutated_tensors", lambda *_: ["y"]),
        warned() as warnings,
    ):
        for function, a, b, kind in ((in_a_function, x, w, "empty"), (on_views, x.detach(), w.detach(), "ragged")):
            check(function, [a, b], [split(a, mesh, 0, kind), b], run=compiled(function, fullgraph=True))
    assert any("The Triton kernel running_sum_source" in str(warning.message) for warning in warnings)


@pytest.mark.mesh(2)
def test_custom_ops_that_write_through_pointers(mesh):
    kernels, (x, w) = own_kernels(), (t.detach() for t in inputs())

    @torch.library.custom_op("without_a_rule::into", mutates_args=["y"])
    def into(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> None:
        kernels.by_address(x, w, y)

    @torch.library.triton_op("without_a_rule::by_triton", mutates_args=["y"])
    def by_triton(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> None:
        kernels.by_triton(x, w, y)

    for op, run in ((into, into), (by_triton, by_triton), (into, compiled(lambda *args: into(*args), fullgraph=True))):
        check(op, [x, w, x * 0], [split(x, mesh, 0), w, split(x * 0, mesh, 0, "empty")], run=run)


@pytest.mark.mesh(2)
def test_an_address_outside_any_function_is_refused_with_the_fix(mesh):
    x = split(torch.ones(7, 4), mesh, 0)
    for tensor in (x, x.view(-1)[3]):
        with pytest.raises(ShardError, match=r"data_ptr\(\) needs the whole tensor.*shardwise.rule\(kernel\)"):
            tensor.data_ptr()


SOURCE = """
#include <torch/csrc/utils/pybind.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("running_sum", [](at::Tensor x, at::Tensor w, at::Tensor y) {
    auto in = static_cast<const float*>(x.const_data_ptr());
    auto out = y.data_ptr<float>();
    for (int column = 0; column < x.size(1); column++) {
      float total = 0;
      for (int row = 0; row < x.size(0); row++) {
        total += in[row * x.stride(0) + column * x.stride(1)];
        out[row * y.stride(0) + column * y.stride(1)] = total * w.const_data_ptr<float>()[column];
      }
    }
  });
}
"""


@pytest.fixture
def built_extension(tmp_path):
    from torch.utils.cpp_extension import load_inline

    return load_inline("summer", SOURCE, build_directory=tmp_path, no_implicit_headers=True).__file__


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_a_cpp_extension(mesh, built_extension):
    kernels, (x, w) = own_kernels(), inputs()
    spec = spec_from_file_location("summer", built_extension)
    spec.loader.exec_module(extension := module_from_spec(spec))
    running_sum = extension.running_sum

    def into_plain(x, w, y):  # only `const_data_ptr()` is called on a ShardTensor
        running_sum(x, w, plain := torch.empty(7, 4))
        y.copy_(plain)

    for pair in ([running_sum], [kernels.by_torch, running_sum], *[[into_plain]] * CAN_REFUSE_DATA_PTR):
        for wrap in (lambda function: function, compiled):
            function = partial(after_ops, kernels.function_of(*pair))
            check(function, [x, w], [split(x, mesh, 0), w], run=wrap(function))


@pytest.mark.mesh(2)
def test_second_derivatives(mesh):
    kernels, (x, w) = own_kernels(), inputs()
    for kernel in (kernels.by_triton, kernels.by_cpp):

        class Exponential(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w, kernel):
                kernel(x, w, torch.empty_like(x))
                ctx.save_for_backward(y := (x * w).exp(), x, w)
                return y

            @staticmethod
            def backward(ctx, grad):
                y, x, w = ctx.saved_tensors
                return grad * y * w, (grad * y * x).sum(0), None

        def gradients(x, w, kernel=kernel, apply=Exponential.apply):
            return torch.autograd.grad(apply(x, w, kernel).sin().sum(), (x, w), create_graph=True)

        check(gradients, [x, w], [split(x, mesh, 0), w], rtol=1e-4, atol=1e-4)
