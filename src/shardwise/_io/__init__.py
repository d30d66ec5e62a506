"""This package brings data in and out, so that no rank ever holds more than its own piece.

`files` has `load`, `save` and `Lazy`. `loader` has `DataLoader`, whose workers read `Lazy` arrays through `files`. The
core of shardwise imports nothing from here.
"""
