"""This package has `DataLoader`, whose batches are ShardTensors.

No samples travel between ranks. All ranks of a replica fetch the same samples with the same random numbers, and each
keeps its own rows. `sampling` decides which samples those are and fetches them, in torch's own loader and its workers.
`cutting` collates them, keeps this rank's rows, and checks that the ranks agree. `loader` has the public class, which
counts epochs and resumes them.
"""
