"""The user's line that an op is running for."""

import inspect
from traceback import FrameSummary

from shardwise._stack import owner_of
from shardwise._torch.dynamo import stack_of_graph_node, traced_stack


def user_frame() -> FrameSummary:
    for summary in reversed(stack_of_graph_node() or traced_stack()):
        if owner_of(summary.filename) == "user":
            return summary
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and owner_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, lookup_line=False)
