"""The user's line that an op is running for."""

import inspect
import os
import sys
from traceback import FrameSummary

from shardwise._compat.tracing import stack_of_graph_node, traced_stack

_LIBRARIES = tuple(os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in ("torch", "shardwise"))


def user_frame() -> FrameSummary:
    def is_users(filename: str) -> bool:
        return not filename.startswith((*_LIBRARIES, "<eval_with_key", "<frozen")) and "torchinductor" not in filename

    for summary in reversed(stack_of_graph_node() or traced_stack()):
        if is_users(summary.filename):
            return summary
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, lookup_line=False)
