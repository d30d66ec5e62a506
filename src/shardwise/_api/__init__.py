"""What scripts call: start-up, batches, files, and users' own ops and functions."""
