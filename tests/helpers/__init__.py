"""Ways to count memory and traffic, which the tests, the benchmarks and the GPU check share."""
