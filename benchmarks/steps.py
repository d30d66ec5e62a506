"""The headline: a training step of a large input on 2 ranks after `split`, to the plain model on half of the input.

Both ranks run that baseline at once, so that the cores are as busy as in a split step. Attention's work grows with
the square of the input, so in the baseline it runs half of the heads over the whole length, which is one rank's share.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import shardwise
from shardwise.testing._pool import RankPool
from shardwise.testing._worker import rank_device
from tests.helpers.ranks import rank_mesh

from .checks import AT_THE_CUT, WrongNumbers, expect_gradients, own_part
from .comparison import Headlines
from .harness import DEVICE_TYPE, Ratio, Timings, interleave, start_table, timing_pool, verdict
from .large_models import HELD_OUT, TUNED, WIDER
from .libraries import OWN_TIMEOUT, SHARDWISE
from .network import DELAY, Collectives, count_collectives, with_late_messages
from .stock_models import Model, chosen

TARGET = 1.12
MODELS = TUNED | HELD_OUT | WIDER
ROUNDS, SECONDS = 15, 14.0
"""Each figure has this many rounds, or as many as fit into this time."""
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Precision(NamedTuple):
    name: str
    autocast: bool
    channels_last: bool


FLOAT32, BFLOAT16, _ = PRECISIONS = (
    Precision("float32", False, False),
    Precision("bfloat16", True, False),
    Precision("bfloat16, channels-last", True, True),
)


class Job(NamedTuple):
    """A model and its input, in one precision and memory format."""

    kind: Model
    model: nn.Module
    x: Tensor
    precision: Precision

    @staticmethod
    def of(kind: Model, size: int, precision: Precision, half: bool = False) -> "Job":
        torch.manual_seed(0)
        model, x = kind.build(size).to(rank_device()), kind.input(size).to(rank_device())
        x = own_part(x, kind.dim).clone() if half else x
        for tensor in (x, *model.parameters()) if precision.channels_last else ():
            tensor.data = tensor.data.contiguous(memory_format=CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format))
        return Job(kind, model, x, precision)

    def step(self) -> None:
        self.model.zero_grad()
        with torch.autocast(rank_device(), torch.bfloat16, self.precision.autocast):
            loss = self.kind.loss(self.model, self.x)
        loss.backward()

    def gradients(self) -> dict[str, Tensor]:
        """Run a step, and return the weights' gradients and that of the input near the cut, where halos matter."""
        x, dim = self.x.detach().requires_grad_(self.x.is_floating_point()), self.kind.dim
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._replace(x=x).step()
        found = {name: weight.grad.cpu() for name, weight in self.model.named_parameters() if weight.grad is not None}
        if x.requires_grad:
            reach = max(x.shape[dim] // 256, 2)
            found[AT_THE_CUT] = x.grad.narrow(dim, x.shape[dim] // 2 - reach, 2 * reach).cpu().clone()
        return found


def share_of_attention(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Given half of the tokens, do half of the work of attention over all of them. The values mean nothing."""
    if k.shape[1] % 2:  # the heads cannot be halved, so half of the queries see as many keys as there are in all
        return attend(q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1), **options)

    def with_heads(count: int, x: Tensor) -> Tensor:
        if x.is_contiguous():
            return x.view(len(x), count, -1, x.shape[-1])
        return x.transpose(1, 2).reshape(len(x), -1, count, x.shape[-1]).transpose(1, 2)

    return with_heads(q.shape[1], attend(*(with_heads(x.shape[1] // 2, x) for x in (q, k, v)), **options))


def baseline(job: Job) -> Callable[[], None]:
    attend = functools.partial(share_of_attention, F.scaled_dot_product_attention)
    return patch.object(F, "scaled_dot_product_attention", attend)(job.step)


@functools.lru_cache(1)
def in_one_process(name: str, size: int) -> list[dict[str, Tensor]]:
    """Return the gradients in float32 and in bfloat16. Each rank computes one of the two."""
    found: list[Any] = [None, None]
    dist.all_gather_object(found, Job.of(MODELS[name], size, PRECISIONS[dist.get_rank()]).gradients())
    return found


def measure(name: str, size: int, precision: Precision, rounds: int) -> tuple[Timings, Collectives | None] | str:
    """On both ranks: return the times and the collectives, or else say what is wrong with the gradients."""
    exact, rounded = in_one_process(name, size)
    kind, mesh = MODELS[name], rank_mesh()
    # The input is also the target of some losses, so each step shards it for both.
    sharding = kind._replace(loss=lambda model, x: kind.loss(model, shardwise.shard(x, kind.dim, mesh)))
    plain, split = Job.of(kind, size, precision, half=True), Job.of(sharding, size, precision)
    shardwise.split(split.model, kind.dim, mesh)
    try:
        expect_gradients(split.gradients(), exact, rounded, precision.autocast)
    except WrongNumbers as error:
        return str(error)
    variants = {"plain": baseline(plain), "split": split.step}
    if precision != BFLOAT16 or DEVICE_TYPE != "cpu":
        return interleave(variants, rounds, seconds=SECONDS), None
    variants["late"] = with_late_messages(split.step)
    return interleave(variants, rounds, seconds=1.5 * SECONDS), count_collectives(split.step)


def row_of(pool: RankPool, name: str, quick: bool) -> tuple[str, dict[str, Any]]:
    """Return the input's shape, and the cells by column."""
    size, cells = MODELS[name].tiny_size if quick else MODELS[name].size, {}
    shape = MODELS[name].input(size).shape
    for precision in PRECISIONS[: 3 if len(shape) in CHANNELS_LAST else 2]:
        ranks = pool.run(measure, name, size, precision, 2 if quick else ROUNDS, timeout=OWN_TIMEOUT)
        if isinstance(ranks[0], str):
            cells[precision.name] = ranks[0]
            continue
        timings = Timings.of_slowest([timings for timings, _ in ranks])
        cells[precision.name] = timings.ratio("split", "plain")
        if "late" in timings.seconds:
            cells["late"], cells["collectives"] = timings.ratio("late", "plain"), max(count for _, count in ranks)
            cells["plain"] = f"{timings.milliseconds('plain'):,.0f}"
    return " x ".join(map(str, shape[1:])), cells


def main(quick: bool, models: Sequence[str] = ()) -> Headlines:
    if not (names := chosen(MODELS, models)):
        return {}
    columns = {precision.name: precision.name for precision in PRECISIONS} | {
        "late": f"bfloat16, messages {1e3 * DELAY:g} ms late",
        "collectives": "Blocking collectives",
        "plain": "Baseline in bfloat16, ms",
    }
    title = "A training step on 2 ranks after split, to the plain model on half of the input"
    print_row, rows = start_table(title, ["Model", "Input", *columns.values()], [49, 17, 20, 20]), []
    with timing_pool() as pool:
        for name in names:
            shape, cells = row_of(pool, name, quick)
            note = ", held out" * (name in HELD_OUT) + ", not in the mean" * (name in WIDER)
            print_row([name + note, shape, *(cells.get(key, "") for key in columns)])
            if any(isinstance(cells.get(precision.name), str) for precision in PRECISIONS):
                raise WrongNumbers(f"shardwise gives wrong gradients for {name}")
            rows += [cells] * (name not in WIDER)
    ratios = {key: [row[key] for row in rows if isinstance(row.get(key), Ratio)] for key in columns}
    means = {key: Ratio.mean(found) for key, found in ratios.items() if found}
    print_row(["Geometric mean", "", *(means.get(key, "") for key in columns)])
    if not quick and len(names) == len(MODELS):
        print_row(["Target", "", *(verdict(means[precision.name], TARGET) for precision in PRECISIONS)])
    means.pop("late", None)
    return {f"Large inputs in {key}, to half of the input": {SHARDWISE: mean} for key, mean in means.items()}
