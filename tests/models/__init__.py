"""Runs unmodified models on split inputs, and compares them with one process."""
