"""Collectives on plain tensors that autograd can differentiate and the compiler can trace."""
