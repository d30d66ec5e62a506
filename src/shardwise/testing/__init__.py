"""Test split code from pytest or a plain script, on local ranks, with no torchrun."""

from shardwise.testing._checking import check, run
from shardwise.testing._pool import RankError
from shardwise.testing._rules import check_rule

__all__ = ["RankError", "check", "check_rule", "run"]
