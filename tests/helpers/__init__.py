"""Helpers for running ranks and for counting their costs, which the tests, the benchmarks and the GPU check share."""
