"""Trains a space-time transformer on a field split unevenly over two ranks, beside one process."""
