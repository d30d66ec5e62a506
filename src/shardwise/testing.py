"""Test split code from pytest or a plain script, on local ranks, with no torchrun."""

from shardwise._testing.checking import check, run
from shardwise._testing.report import RankError

__all__ = ["RankError", "check", "run"]
