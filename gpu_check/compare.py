"""A layer's or model's split step, judged against one process.

The yardstick for each tensor is one process's own rounding error: its distance from the same step in float64.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import shardwise
from shardwise.testing._splits import split
from tests.helpers.counting import python_calls
from tests.helpers.ranks import rank_mesh

PRECISIONS = ("float32", "bfloat16")
"""The second is autocast."""
ERROR_FACTOR = 8
"""A split result may be so many times as far from float64's as one process's is."""

Outcome = dict[str, Tensor]


def autocast(mesh: DeviceMesh, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(mesh.device_type, torch.bfloat16, enabled=precision == "bfloat16")


def as_2d(mesh: DeviceMesh) -> DeviceMesh:
    """The ranks of a pool as a mesh with the dims "x" and "y", of which the second has 2 if there are as many."""
    columns = min(mesh.size(), 2)
    return rank_mesh((mesh.size() // columns, columns))


class Function(nn.Module):
    """`function(*modules, *inputs)` as a module."""

    def __init__(self, function: Callable[..., Tensor], *modules: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*self.parts, *inputs)


@dataclass(frozen=True)
class Step:
    """A check of one forward and backward pass, on uneven pieces and with an empty one."""

    build: Callable[[], nn.Module]
    inputs: Callable[[], Sequence[Tensor]]
    dims: Sequence[int | tuple[int, int] | None]
    """The dim to split in each input, or None. Two dims are split over a 2-D mesh."""
    cuda_op: str = ""
    """An op that the split step must reach on a GPU, in both precisions unless `half_only`."""
    half_only: bool = False
    attention: SDPBackend | None = None
    """The only attention kernel allowed on a GPU, wherever `cuda_op` is expected."""
    gathers: bool = False
    compiled: bool = False
    setting: Callable[[DeviceMesh], AbstractContextManager[Any]] = nullcontext
    """Lowers a threshold, so that small tensors on few ranks take the path of large ones on many."""
    reaches: str = ""
    """A function of shardwise that the split step must call, if there are several ranks."""
    uses_split: bool = False
    """Whether the model is also passed to `shardwise.split`."""

    def __call__(self, mesh: DeviceMesh, precision: str) -> float:
        """Raises AssertionError if the step is wrong. Returns the largest share of its bound that an error takes."""
        with self.setting(mesh):
            return self._compared(as_2d(mesh) if isinstance(self.dims[0], tuple) else mesh, precision)

    def _compared(self, mesh: DeviceMesh, precision: str) -> float:
        torch.manual_seed(0)
        model, inputs = self.build().to(mesh.device_type), [x.to(mesh.device_type) for x in self.inputs()]
        exact = _outcome(copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in inputs])
        expects = bool(self.cuda_op) and mesh.device_type == "cuda" and (precision == "bfloat16" or not self.half_only)
        found = []
        for kind in ["filled"] if self.compiled else ["empty", "filled"]:
            parts = [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(inputs, self.dims, strict=True)]
            # Some trainers call backward inside autocast, which changes the dtypes of its ops.
            forward, backward = autocast(mesh, precision), autocast(mesh, precision if kind == "empty" else "float32")
            with sdpa_kernel(self.attention) if expects and self.attention is not None else nullcontext():
                plain = _outcome(copy.deepcopy(model), inputs, forward, backward)
                synced = shardwise.sync(copy.deepcopy(model))
                if self.uses_split:
                    shardwise.split(synced, list(self.dims))
                if self.compiled:
                    synced.compile(fullgraph=True)
                with (
                    nullcontext() if self.gathers else shardwise.no_gather(),
                    _ops_seen(expects and kind == "filled") as seen,
                    python_calls() if self.reaches else nullcontext(Counter[str]()) as calls,
                ):
                    found.append((kind, _outcome(synced, parts, forward, backward), plain))
        # Only now, so that no rank leaves its peers waiting in a collective.
        assert not expects or self.cuda_op in seen, f"it did not reach {self.cuda_op}"
        assert not self.reaches or mesh.size() == 1 or self.reaches in calls, f"it did not reach {self.reaches}"
        return max(_share_of_bound(*run, exact, getattr(torch, precision)) for run in found)


@contextmanager
def _ops_seen(wanted: bool) -> Iterator[set[str]]:
    seen: set[str] = set()
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) if wanted else nullcontext() as profiler:
        yield seen
    seen.update(event.name.rpartition("::")[2] for event in (profiler.events() if profiler else ()))


_AS_IT_IS = nullcontext()


def _outcome(
    model: nn.Module, inputs: Sequence[Tensor], forward: Any = _AS_IT_IS, backward: Any = _AS_IT_IS
) -> Outcome:
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    with forward:
        output = model(*leaves)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.device)
    with backward:
        (output * weights).sum().backward()
    sources = {**{f"input {i}": x for i, x in enumerate(leaves)}, **dict(model.named_parameters())}
    found = {
        "the output": output,
        **{f"the gradient of {name}": x.grad for name, x in sources.items() if x.grad is not None},
        **{f"the buffer {name}": x for name, x in model.named_buffers() if x.is_floating_point()},
    }
    return {name: shardwise.full(x.detach()) for name, x in found.items()}


def _rms(x: Tensor) -> float:
    return float(x.double().square().mean().sqrt())


def _share_of_bound(kind: str, got: Outcome, plain: Outcome, exact: Outcome, dtype: torch.dtype) -> float:
    assert got.keys() == plain.keys(), f"with {kind} pieces, only one side has {sorted(got.keys() ^ plain.keys())}"
    # A gradient that cancels, as a bias's before a norm does, is rounding noise on the scale of the others.
    noise = max(_rms(x) for name, x in exact.items() if "gradient" in name) / 10
    shares = []
    for name, x in got.items():
        where, want = f"with {kind} pieces, {name}", plain[name]
        assert (x.shape, x.dtype) == (want.shape, want.dtype), f"{where} is {x.dtype} {x.shape}, not {want.dtype}"
        cancels = "gradient" in name and _rms(exact[name]) < noise * 1e-6
        scale = noise if cancels else _rms(exact[name])
        own_error = _rms(want - exact[name])
        # Autocast leaves some results in float32 throughout. Those must be as close as they are without it.
        eps = torch.finfo(dtype if own_error > 1e-5 * scale else torch.float32).eps
        bound = ERROR_FACTOR * max(own_error, eps / 2 * scale)
        error = _rms(x - exact[name])
        assert error <= bound, f"{where} is off by {error:.1e}, where {bound:.1e} is allowed"
        shares.append(error / bound if bound else 0.0)
    return max(shares)
