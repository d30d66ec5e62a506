"""Runs PyTorch's operator database on split tensors, against one process. See `python -m tests.opinfo --help`."""
