"""Elementwise ops, reductions, products, transforms and losses."""
