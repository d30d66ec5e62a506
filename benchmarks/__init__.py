"""Benchmarks on local ranks: `python -m benchmarks [name ...]`."""
