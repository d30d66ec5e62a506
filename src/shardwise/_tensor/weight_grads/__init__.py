"""The gradients of plain weights."""
