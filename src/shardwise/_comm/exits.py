"""How a rank ends. After success it finishes its traffic, which the peers may need. After a failure it must not.

The peers of a failed rank wait for it in some other collective, and the launcher stops them only once it has exited.
Python tells an exit hook nothing of the exit status, so this watches the script's outermost frame and `sys.exit`.
"""

import atexit
import dis
import functools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

import torch.distributed as dist

from shardwise._comm import in_flight
from shardwise._compat.distributed import existing_groups

GRACE_SECONDS = 5.0
"""How long a rank waits for its peers if its exit status cannot be seen, as after `raise SystemExit(status)`."""


class _Exit:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.owns_world = False
        self.groups: WeakSet[dist.ProcessGroup] = WeakSet()
        """Ours, which outlive `destroy_process_group`."""
        self.failed: bool | None = None
        """By the main thread's last call of `sys.exit`."""
        running = sys._current_frames()[threading.main_thread().ident or 0]
        self.script: FrameType = [frame for frame, _ in traceback.walk_stack(running)][-1]

    def leave(self) -> None:
        if os.getpid() != self.process:  # a forked child inherits the hook
            return
        returned = dis.opname[self.script.f_code.co_code[self.script.f_lasti]].startswith("RETURN")
        failed = False if returned else hasattr(sys, "last_value") or self.failed
        del self.script
        if failed is False:
            self._finish()
            return
        # A group's destructor waits for its collectives.
        in_flight.keep_forever([*existing_groups(), *self.groups])
        if failed is None:
            finishing = threading.Thread(target=self._finish, daemon=True)
            finishing.start()
            finishing.join(GRACE_SECONDS)
        in_flight.abandon_all()

    def _finish(self) -> None:
        in_flight.finish_all()
        if self.owns_world and dist.is_initialized():
            dist.destroy_process_group()


@functools.cache
def _hook_of(process: int) -> _Exit:
    hook, original = _Exit(), sys.exit

    @functools.wraps(original)
    def noting_exit(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            hook.failed = status not in (None, 0)
        original(status)

    sys.exit = noting_exit  # type: ignore[assignment]
    atexit.register(hook.leave)
    return hook


def watch_at_exit(group: dist.ProcessGroup) -> None:
    _hook_of(os.getpid()).groups.add(group)


def destroy_world_at_exit() -> None:
    _hook_of(os.getpid()).owns_world = True
