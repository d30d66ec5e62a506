"""The real kernels of Liger, cut-cross-entropy and TRL's LM head, and torch's chunked loss, against one process.

The tests run the same cases under Triton's interpreter.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardwise
from shardwise._tensor.nests import leaves_of
from shardwise.testing._splits import split

T, H, V = 11, 16, 24
"""The sizes of the sequence, the hidden state and the vocabulary. An input is split along its dim of size `T`."""
Input = tuple[int, ...] | Callable[[], Tensor]
"""The shape of a random tensor that needs a gradient, or a function that makes any other."""
HIDDEN, HEAD, LOGITS = (2, T, H), (V, H), (2, T, V)


@dataclass(frozen=True)
class Case:
    """A call of `kernel`, which is "module:name", on even and uneven pieces and with an empty one."""

    kernel: str
    call: Callable[..., Any]
    """It takes the kernel, or a Function's `apply`, and then the inputs."""
    inputs: Sequence[Input]
    gathers: bool = False
    half_only: bool = False

    def __call__(self, mesh: DeviceMesh, precision: str) -> None:
        if not find_spec(self.library):
            raise SkipTest(f"{self.library} is not installed")
        if mesh.device_type != "cuda" or (self.half_only and precision == "float32"):
            raise SkipTest("the kernel needs a GPU" + " and half precision" * self.half_only)
        self.compare(mesh, getattr(torch, precision))

    @property
    def library(self) -> str:
        return self.kernel.partition(":")[0].partition(".")[0]

    def compare(
        self,
        mesh: DeviceMesh,
        dtype: torch.dtype,
        kinds: Sequence[str] = ("chunk", "ragged", "empty"),
        wrap: Callable[[Any], Any] = lambda call: call,
    ) -> None:
        """`wrap` changes the call on the split side, say by compiling it."""
        module, name = self.kernel.split(":")
        if (kernel := getattr(import_module(module), name, None)) is None:
            raise SkipTest(f"this version of {self.library} has no {name}")

        def call(*inputs: Tensor) -> Any:
            return self.call(kernel.apply if name.endswith("Function") else kernel, *inputs)

        torch.manual_seed(0)
        inputs = [make() if callable(make) else torch.randn(make).div(2).requires_grad_() for make in self.inputs]
        inputs = [x.to(mesh.device_type, dtype if x.is_floating_point() else x.dtype) for x in inputs]
        want, found = _outcome(call, inputs), {}
        for kind in kinds:
            parts = [split(x, mesh, x.shape.index(T), kind) if T in x.shape else x for x in inputs]
            with nullcontext() if self.gathers else shardwise.no_gather():
                found[kind] = _outcome(wrap(call), parts)
        tolerance = 2e-5 if dtype is torch.float32 else 8 * torch.finfo(dtype).eps
        for kind, got in found.items():  # only now, so that no rank leaves its peers waiting in a collective
            assert got.keys() == want.keys(), f"with {kind} pieces, only one side has {got.keys() ^ want.keys()}"
            for key, x in want.items():
                bound = tolerance * float(x.nan_to_num().abs().max()) if x.is_floating_point() else 0
                where = f"with {kind} pieces, {key}: {{}}".format
                torch.testing.assert_close(got[key], x, atol=bound, rtol=0, equal_nan=True, msg=where)


def _outcome(call: Callable[..., Any], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs = leaves_of(call(*[x.clone() for x in leaves]))  # many of the kernels overwrite their inputs
    found = {f"output {i}": shardwise.full(y.detach()).clone() for i, y in enumerate(outputs)}
    generator = torch.Generator().manual_seed(1)
    weighted = [y * torch.randn(y.shape, generator=generator, device="cpu").to(y.device) for y in outputs]
    torch.autograd.backward([y.sum() for y in weighted if y.requires_grad])
    return found | {f"gradient {i}": shardwise.full(x.grad) for i, x in enumerate(leaves) if x.grad is not None}


def labels() -> Tensor:
    """A prompt that is not scored fills the first rank's piece."""
    return torch.randint(V, (2, T)).masked_fill(torch.arange(T) < torch.tensor([[6], [8]]), -100)


def _tokens() -> Tensor:
    return torch.randint(V, (2, T))


def _fixed(*shape: int) -> Callable[[], Tensor]:
    return lambda: torch.rand(shape) + 0.1


def _rows(*inputs: Tensor) -> list[Tensor]:
    """With batch and sequence flattened, as a model passes them to a loss."""
    return [x.flatten(0, 1) if T in x.shape else x for x in inputs]


def _then(*rest: Any, **options: Any) -> Callable[..., Any]:
    return lambda kernel, *inputs: kernel(*inputs, *rest, **options)


def _rows_then(*rest: Any, **options: Any) -> Callable[..., Any]:
    return lambda kernel, *inputs: kernel(*_rows(*inputs), *rest, **options)


def _liger(name: str, call: Callable[..., Any], *inputs: Input) -> Case:
    return Case(f"liger_kernel.ops:Liger{name}Function", call, inputs)


def _fused_loss(reduction: str, weighted: bool, z_loss: float = 0.0) -> Case:
    def call(kernel: Any, x: Tensor, head: Tensor, target: Tensor, bias: Tensor, weight: Tensor) -> Any:
        options = -100, z_loss, 0.1, reduction, 5.0, True, None, False, True, True
        return kernel(*_rows(x, head, target), bias, weight if weighted else None, *options)

    return _liger("FusedLinearCrossEntropy", call, HIDDEN, HEAD, labels, (V,), _fixed(V))


def _cross_entropy(reduction: str, weighted: bool) -> Case:
    def call(kernel: Any, logits: Tensor, target: Tensor, weight: Tensor) -> Any:
        return kernel(
            *_rows(logits, target), weight if weighted else None, -100, 0.01, 0.1, reduction, None, True, True
        )

    return _liger("CrossEntropy", call, LOGITS, labels, _fixed(V))


def _experts(kernel: Any, x: Tensor, up: Tensor, down: Tensor, scores: Tensor) -> Any:
    weights, chosen = scores.flatten(0, 1).topk(2)
    return kernel(x.flatten(0, 1), up, down, chosen.int(), weights)


def _tiled_mlp(kernel: Any, x: Tensor) -> Any:
    """Returns the weight's gradient too, since the weight is no input."""
    torch.manual_seed(0)
    mlp = nn.Linear(H, 8).to(x.device, x.dtype)
    y = kernel(lambda module, rows: module(rows).tanh(), mlp, x, 3, list(mlp.parameters()))
    return y, torch.autograd.grad(y.sum(), mlp.weight, retain_graph=True)


def _distillation(kernel: Any, x: Tensor, head: Tensor, teacher: Tensor, other: Tensor, target: Tensor) -> Any:
    return kernel(compiled=False, chunk_size=4, return_soft_hard_loss=True)(*_rows(x, head, teacher, other, target))


def _grpo(kernel: Any, x: Tensor, head: Tensor, target: Tensor, advantages: Tensor) -> Any:
    """Liger divides the count of tokens by the number of processes, so the whole side is given that of all."""
    count = 8 if isinstance(x, shardwise.ShardTensor) else 8 * torch.distributed.get_world_size()
    loss = kernel(compiled=False, use_ref_model=False, beta=0.0)
    return loss(x, head, target.clamp(min=0), (target >= 0).float(), advantages, num_items_in_batch=count)[0]


def _preference(kernel: Any, x: Tensor, head: Tensor, target: Tensor) -> Any:
    return kernel(compiled=False)(head, x, target)[0]


def _torch_loss(reduction: str, weighted: bool, chunked: bool = True) -> Case:
    def call(kernel: Any, x: Tensor, head: Tensor, target: Tensor, bias: Tensor, weight: Tensor) -> Any:
        options = {"options": vars(nn)["LinearCrossEntropyOptions"]() if chunked else None, "reduction": reduction}
        return kernel(*_rows(x, head, target), linear_bias=bias, weight=weight if weighted else None, **options)

    return Case("torch.nn.functional:linear_cross_entropy", call, [HIDDEN, HEAD, labels, (V,), _fixed(V)])


def _trl_head(kernel: Any, x: Tensor, head: Tensor, bias: Tensor, target: Tensor) -> Any:
    x, target = _rows(x, target)
    some = torch.stack([target, (target + 1) % V], 1)
    return kernel(x, head, bias, target, 0.7, 16, 5.0, 1.0, ("entropy", "is_top1"), some, some)


_ROPE = (2, 4, T, 8), (2, 2, T, 8)
_TEACHER = HIDDEN, HEAD, _fixed(*HIDDEN), _fixed(*HEAD), labels
_REDUCTIONS = "mean", "sum", "none"

LOSSES = {
    "TRL's LM head": Case("trl.kernels:ChunkedLogProbFunction", _trl_head, [HIDDEN, HEAD, (V,), _tokens]),
    "TRL's chunked divergence": Case(
        "trl.kernels.chunked_divergence:ChunkedDivergenceFunction",
        lambda kernel, x, head, teacher, other: kernel(*_rows(x, head), None, *_rows(teacher, other), None, 0.5),
        _TEACHER[:4],
    ),
    "TRL's log-probabilities": Case(
        "trl.kernels:selective_log_softmax_and_entropy",
        lambda kernel, logits, target: kernel(logits, target.clamp(min=0), 0.7, target >= 0),
        [LOGITS, labels],
    ),
    **{f"linear_cross_entropy, {how}": _torch_loss(how, how == "sum") for how in _REDUCTIONS},
    "linear_cross_entropy, class weights": _torch_loss("mean", True),
    "linear_cross_entropy, not chunked": _torch_loss("mean", True, chunked=False),
    "Liger RMS norm": _liger("RMSNorm", _then(1e-6), HIDDEN, (H,)),
    "Liger layer norm": _liger("LayerNorm", _then(1e-6), HIDDEN, (H,), (H,)),
    "Liger group norm": _liger("GroupNorm", _then(4, 2, 1e-6), (2, 4, T), (4,), (4,)),
    "Liger add and norm": _liger("FusedAddRMSNorm", _then(1e-6), HIDDEN, HIDDEN, (H,)),
    "Liger modulated norm": _liger("ModulatedRMSNorm", _then(1e-6), HIDDEN, (H,), (2, H), (2, H)),
    "Liger modulated norm, broadcast": _liger("ModulatedRMSNorm", _then(1e-6), HIDDEN, (H,), (2, 1, H), (2, 1, H)),
    "Liger modulated norm, by token": _liger("ModulatedRMSNorm", _then(1e-6), (1, T, H), (H,), (T, H), (T, H)),
    "Liger poly norm": _liger("PolyNorm", _then(), HIDDEN, (3,), ()),
    "Liger DyT": _liger("DyT", _then(), HIDDEN, (1,), (H,), (H,)),
    "Liger SwiGLU": _liger("SiLUMul", _then(), HIDDEN, HIDDEN),
    "Liger SwiGLU of one tensor": _liger("FusedGateUpSiLUMul", _rows_then(), HIDDEN),
    "Liger GeGLU": _liger("GELUMul", _then(), HIDDEN, HIDDEN),
    "Liger squared ReLU": _liger("ReLUSquared", _then(), HIDDEN),
    "Liger softmax": _liger("Softmax", _then(), HIDDEN),
    "Liger MLP": _liger("MLP", _then(), HIDDEN, (32, H), (32, H), (H, 32)),
    "Liger tiled MLP": Case("liger_kernel.ops:apply_tiled_mlp", _tiled_mlp, [HIDDEN]),
    "Liger experts": _liger("FusedMoE", _experts, HIDDEN, (3, 32, H), (3, H, 16), (2, T, 3)),
    "Liger RoPE": _liger("Rope", _then(), *_ROPE, _fixed(1, T, 8), _fixed(1, T, 8)),
    "Liger RoPE of an image": _liger("Rope", _then(), *_ROPE, _fixed(T, 8), _fixed(T, 8)),
    "Liger M-RoPE": _liger("Qwen2VLMRope", _then([2, 1, 1]), *_ROPE, _fixed(3, 2, T, 8), _fixed(3, 2, T, 8)),
    "Liger RoPE of Llama 4": _liger(
        "Llama4Rope", _then(), (2, T, 4, 8), (2, T, 2, 8), lambda: torch.randn(1, T, 4, dtype=torch.complex64)
    ),
    **{f"Liger cross entropy, {how}": _cross_entropy(how, how == "sum") for how in _REDUCTIONS},
    "Liger cross entropy, class weights": _cross_entropy("mean", True),
    **{f"Liger fused loss, {how}": _fused_loss(how, how == "sum", 0.01) for how in _REDUCTIONS},
    "Liger fused loss, class weights": _fused_loss("mean", True),
    "Liger fused loss, class weights and z-loss": _fused_loss("mean", True, 0.01),
    **{
        f"Liger KL, {how}": _liger("KLDivLoss", _rows_then(how), LOGITS, _fixed(*LOGITS))
        for how in ("batchmean", *_REDUCTIONS)
    },
    "Liger JSD": _liger("JSD", _rows_then(), LOGITS, _fixed(*LOGITS), labels),
    "Liger JSD without labels": _liger("JSD", _rows_then(), LOGITS, _fixed(*LOGITS)),
    **{f"Liger TVD, {how}": _liger("TVDLoss", _rows_then(how), LOGITS, _fixed(*LOGITS), labels) for how in _REDUCTIONS},
    "Liger cross entropy and TVD": _liger("FusedCETVD", _rows_then(), LOGITS, _fixed(*LOGITS), labels),
    "Liger fused JSD": _liger("FusedLinearJSD", _rows_then(), *_TEACHER),
    "Liger fused KL": _liger("FusedLinearKLDiv", _rows_then(), HIDDEN, HEAD, _fixed(*LOGITS), labels),
    **{
        f"Liger chunked {name}": Case(f"liger_kernel.chunked_loss:LigerFusedLinear{name}Loss", _distillation, _TEACHER)
        for name in ("JSD", "CosineSimilarity")
    },
    "Liger chunked GRPO": Case(
        "liger_kernel.chunked_loss:LigerFusedLinearGRPOLoss", _grpo, [HIDDEN, HEAD, labels, _fixed(2)], gathers=True
    ),
    "Liger chunked ORPO": Case(
        "liger_kernel.chunked_loss:LigerFusedLinearORPOLoss", _preference, [HIDDEN, HEAD, labels], gathers=True
    ),
    **{
        f"cut-cross-entropy, {how}" + ", shifted" * shift: Case(
            "cut_cross_entropy:linear_cross_entropy",
            _then(reduction=how, shift=shift, filter_eps=None),
            [HIDDEN, HEAD, labels],
            half_only=True,
        )
        for how, shift in (("mean", False), ("mean", True), ("sum", True), ("none", True))
    },
}
