"""Attention, by an exchange of heads or round a ring."""
