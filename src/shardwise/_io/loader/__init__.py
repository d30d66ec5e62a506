"""A DataLoader whose batches are split."""
