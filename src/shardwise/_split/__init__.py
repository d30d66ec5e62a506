"""What happens to tensors as they enter a split model, and while it runs."""
