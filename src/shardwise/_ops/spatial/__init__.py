"""Ops with windows, which read a halo."""
