"""A step of Transformers' hybrid models on 2 ranks: peak memory and CPU time to one process's, and collectives.

The ranks are on the CPU, so the recurrent layers run Transformers' own functions in torch.
"""

from collections.abc import Sequence

import torch

import shardwise

from .harness import start_table, timing_pool, verdict
from .hybrid_models import HYBRIDS, VOCABULARY, build, length_for
from .step_costs import Cost, cost_of, to_one_process
from .stock_models import matching

WIDTH, LENGTH, MOST_PEAK, MOST_TIME = 512, 2048, 0.62, 0.7


def measure(name: str, width: int, shape: tuple[int, int], rounds: int, split: bool) -> Cost:
    model, tokens = build(name, width), torch.randint(3, VOCABULARY, shape)
    if split:
        shardwise.split(model, 1, shardwise.init(device_type="cpu"))
    return cost_of(lambda: model(input_ids=tokens, labels=tokens).loss.backward(), model, rounds)


def main(quick: bool = False, models: Sequence[str] = ()) -> None:
    length, rounds = (256, 1) if quick else (LENGTH, 3)
    print_row = start_table(
        "A training step of a hybrid model on 2 CPU ranks: the higher rank's figure to one process's",
        ["Model", "Width", "Tokens", "Peak", "Target", "CPU time", "Target", "Collectives", "Gathers"],
        [16, 5, 8, 4, 20, 16, 20, 11, 7],
    )
    with timing_pool(1, "cpu") as alone, timing_pool(2, "cpu") as pair:
        for name in matching(HYBRIDS, models)[: 1 if quick else None]:
            shorter = length // length_for(name, length)  # such a model is narrower too, or its weights would dominate
            width, shape = WIDTH // shorter, (shorter, length // shorter)
            (one,) = alone.run(measure, name, width, shape, rounds, False)
            ranks = pair.run(measure, name, width, shape, rounds, True)
            peak, ratio, _ = to_one_process(ranks, one)
            targets = f"{peak:.2f}", verdict(peak, MOST_PEAK), ratio, verdict(ratio, MOST_TIME)
            print_row([name, width, "{} x {}".format(*shape), *targets, ranks[0].first.count, ranks[0].gathers])
