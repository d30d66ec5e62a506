"""What the trainers' scripts share. Each runs the jobs that its arguments name, and stores what they return.

A job gets `ranks`, the number that split a sample. With None it uses the library's own classes, in one process.
"""

import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import shardwise

STEPS = 20
WORLD = int(os.environ.get("WORLD_SIZE", 1))


class Run(NamedTuple):
    folder: Path
    """This job's, also in other runs."""
    ranks: int | None

    @property
    def replicas(self):
        return WORLD // (self.ranks or 1)

    @property
    def output(self):
        return self.folder / f"world-{WORLD}"


def main(jobs):
    folder, ranks, *names = sys.argv[1:]
    for name in names:
        run = Run(Path(folder) / name.removesuffix("_resumed"), int(ranks) or None)
        run.output.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = jobs[name](run)
        found["warnings"] = [str(one.message) for one in caught if one.category.__module__ == "shardwise"]
        torch.save(found, Path(folder) / f"{name}-{WORLD}-{os.environ.get('RANK', 0)}.pt")


def weights_of(model):
    whole = [x.full_tensor() if hasattr(x, "placements") else x for x in model.parameters()]
    return torch.cat([x.detach().flatten() for x in whole])


def note_splits(layer):
    """A list that gets, for each call of the layer, whether its input was split."""
    seen = []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(isinstance(inputs[0], shardwise.ShardTensor)))
    return seen


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.SiLU(), nn.Conv2d(6, 3, 3, padding=1))


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    pictures = torch.randn(count, 2, 11, 6, generator=generator)
    return [{"image": picture, "label": (picture > 0).sum(0)} for picture in pictures]
