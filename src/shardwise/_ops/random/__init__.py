"""Random ops, whose values do not depend on the split."""
