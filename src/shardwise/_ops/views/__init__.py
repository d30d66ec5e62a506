"""Views, and ops that only rearrange elements."""
