"""This package tests split code from pytest or a plain script, on local ranks, with no torchrun.

`run` calls a function on new ranks, which `_pool` starts and `_worker` serves. `check` compares a split model with one
process, and `check_rule` does so for a kernel's rule. Both cut the inputs in several ways (`_splits`), and compare what
each module gave (`_recording`). `check` also repeats that with shardwise's size thresholds lowered (`_thresholds`), and
measures each module's costs (`_costs`).
"""

from shardwise.testing._checking import check, run
from shardwise.testing._pool import RankError
from shardwise.testing._rules import check_rule

__all__ = ["RankError", "check", "check_rule", "run"]
