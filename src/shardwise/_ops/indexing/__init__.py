"""Look-ups, scatters and masks."""
