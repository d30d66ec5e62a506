"""Trainers that split each sample over several ranks. Each module imports its library, so import the one you need."""
