"""Run functions on real local ranks, with a hang or a crash reported like an exception."""

from .pool import RankPool, preload
from .report import RankError, RankReport
from .worker import rank_device, rank_mesh

__all__ = ["RankError", "RankPool", "RankReport", "preload", "rank_device", "rank_mesh"]
