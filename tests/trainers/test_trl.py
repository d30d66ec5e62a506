"""TRL's trainers under torchrun against TRL's own classes: the samples, every logged number and the weights."""

import sys

import pytest
import torch
from torch.testing import assert_close

from tests.trainers.test_trainers import TORCHRUN, run, slow

pytestmark = pytest.mark.cpu_only

SFT = "sft sft_resumed sft_packed_lora sft_padding_free sft_offloaded sft_checkpoints_offloaded"
OFFLINE = f"{SFT} dpo dpo_precomputed dpo_lora reward"
BY_PROCESS = "kto grpo grpo_resumed grpo_lora rloo"
"""In TRL itself these depend on the number of processes, each of which has its own seed or its own baseline."""


def results_of(folder, world, ranks, names):
    launcher = [*TORCHRUN, str(world)] if world > 1 else []
    run([sys.executable, *launcher, "-m", "tests.trainers.with_trl", folder, str(ranks), *names])
    return {name: [torch.load(folder / f"{name}-{world}-{rank}.pt") for rank in range(world)] for name in names}


def compare(name, found, want):
    for rank, own in enumerate(found):
        wanted = want[rank * len(want) // len(found)]
        assert own["split"] and not own["warnings"], name
        assert own.get("samples") == wanted.get("samples") and own["table"] == wanted["table"], name
        for log, wanted_log in zip(own["logs"], wanted["logs"], strict=True):
            assert log == pytest.approx(wanted_log, rel=1e-3, abs=1e-4), name
        assert_close(own["weights"], wanted["weights"], atol=1e-4, rtol=0, msg=name)
        assert torch.equal(own["weights"], found[0]["weights"]), name


@pytest.mark.parametrize(
    ("replicas", "processes", "names"),
    [
        (1, 1, "sft_packed_lora dpo_precomputed grpo refusals"),
        slow(1, 1, f"{OFFLINE} {BY_PROCESS} sft_fsdp dpo_fsdp grpo_fsdp"),
        slow(2, 1, f"{OFFLINE} sft_fsdp dpo_fsdp"),
        slow(2, 2, BY_PROCESS),
    ],
    ids=["one replica", "one replica-all", "two replicas", "two replicas-as two processes"],
)
def test_steps_match_trl(tmp_path, replicas, processes, names):
    want = results_of(tmp_path / "whole", processes, 0, names.split())
    for name, found in results_of(tmp_path / "split", 2 * replicas, 2, names.split()).items():
        compare(name, found, want[name])
