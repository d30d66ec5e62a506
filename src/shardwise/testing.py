"""Test split code from pytest or a plain script, on local ranks, with no torchrun."""

from shardwise._testing.checking import check, run
from shardwise._testing.report import RankError
from shardwise._testing.rules import check_rule

__all__ = ["RankError", "check", "check_rule", "run"]
