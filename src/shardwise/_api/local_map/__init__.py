"""A user's function on local pieces, with the gradients that one process would give."""
