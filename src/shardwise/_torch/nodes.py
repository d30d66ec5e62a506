"""The order in which autograd makes its nodes."""

import torch


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined, no-any-return]


def running_node_number() -> int | None:
    """The number of the node that backward is running, or None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
