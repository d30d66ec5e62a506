"""Finds the user's line and module that are responsible for what is running now."""

import os
import sys
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._stack import owner_of, user_line
from shardwise._torch.autograd import BACKWARD_CODE, current_autograd_node, note_of, noting_new_nodes
from shardwise._torch.modules import MODULE_CODE


class Site(NamedTuple):
    """A line of the user's code and the module that it runs in. In backward, it is the forward line."""

    file: str = ""
    line: int = 0
    module: str = ""
    backward: bool = False

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "?"

    @property
    def phase(self) -> str:
        return "backward" if self.backward else "forward"

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return "the backward of " * self.backward + text + (f" (in {self.module})" if self.module else "")


def frames_of_pass(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, as far as the start of the backward pass that it is in."""
    while frame is not None and frame.f_code is not BACKWARD_CODE:
        yield frame
        frame = frame.f_back


def library_frames(frame: FrameType | None) -> list[tuple[str, str]]:
    """Return the owner and function name of each frame from `frame` out to the user's."""
    # Not lazily: a frame that kept such a generator would be a cycle, with all the tensors on the stack in it.
    named = ((owner_of(found.f_code.co_filename), found.f_code.co_name) for found in frames_of_pass(frame))
    return list(takewhile(lambda entry: entry[0] != "user", named))


class Sites:
    """Finds the current `Site`. Within `tagging`, new autograd nodes remember theirs, for what they do in backward."""

    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()

    def tagging(self) -> Any:
        return noting_new_nodes(self.here)

    def here(self) -> Site:
        site, node = self._of(sys._getframe(1)), current_autograd_node()
        if node is None:
            return site
        # A checkpoint runs its modules again, and they know better than the node that asked for them.
        if not (site.file and site.module):
            site = note_of(node) or site
        if not site.file:  # the node is older than the tagging
            site = Site(*user_line(sys._getframe(1)))
        return site._replace(backward=True)

    def _of(self, start: FrameType | None) -> Site:
        file, line, inner, outer = "", 0, None, None
        for frame in frames_of_pass(start):
            code = frame.f_code
            if code is MODULE_CODE:
                outer = frame
                inner = inner or frame
            elif not file and owner_of(code.co_filename) == "user":
                file, line = code.co_filename, frame.f_lineno
        return Site(file, line, self._name(inner.f_locals["self"], outer.f_locals["self"]) if inner and outer else "")

    def _name(self, module: nn.Module, root: nn.Module) -> str:
        if module not in self._names:
            prefix = self._names.get(root, type(root).__name__)
            for name, child in root.named_modules(prefix=prefix):
                self._names.setdefault(child, name.replace("._orig_mod", ""))
        return self._names.setdefault(module, type(module).__name__)
