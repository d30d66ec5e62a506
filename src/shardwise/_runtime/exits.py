"""The hooks that run when a rank exits or forks.

After success, a rank completes its collectives, which the peers may need. After a failure it must not: its peers wait
for it in some other collective, and the launcher stops them only once it has exited. Python tells an exit hook nothing
of the exit status, so the hook looks at how the script's outermost frame has ended.
"""

import atexit
import dis
import functools
import gc
import os
import sys
import threading
import traceback
from types import FrameType
from weakref import WeakSet

import torch
import torch.distributed as dist

from shardwise._comm import in_flight
from shardwise._comm.groups import FORKED, INHERITED, ON_USE
from shardwise._comm.watchdog import announce_end
from shardwise._errors import ShardError
from shardwise._torch.distributed import existing_groups

GRACE_SECONDS = 5.0
"""How long a rank waits for its peers if its exit status cannot be seen, as after `sys.exit(status)`."""


class _Exit:
    """The exit hook of one process."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.owns_world = False
        self.groups: WeakSet[dist.ProcessGroup] = WeakSet()
        """The groups that shardwise has used, which may outlive `destroy_process_group`."""
        running = sys._current_frames()[threading.main_thread().ident or 0]
        self.script: FrameType = [frame for frame, _ in traceback.walk_stack(running)][-1]

    def leave(self) -> None:
        if os.getpid() != self.process:  # a forked child inherits the hook
            return
        returned = dis.opname[self.script.f_code.co_code[self.script.f_lasti]].startswith("RETURN")
        error = None if returned else getattr(sys, "last_value", None)
        del self.script
        have_all_ended = False
        try:
            have_all_ended = announce_end(f"ended with {type(error).__name__}: {error!s:.500}" if error else "ended")
        finally:
            if returned or (have_all_ended and error is None):
                self._finish()
            else:
                self._abandon(GRACE_SECONDS if error is None else 0)

    def _abandon(self, grace: float) -> None:
        # A group's destructor waits for its collectives.
        in_flight.keep_forever([*existing_groups(), *self.groups])
        if grace:
            finishing = threading.Thread(target=in_flight.finish_all, daemon=True)
            finishing.start()
            finishing.join(grace)
        in_flight.abandon_all()

    def _finish(self) -> None:
        in_flight.finish_all()
        if self.owns_world and dist.is_initialized():
            _release_cuda_graphs()
            dist.destroy_process_group()


def _release_cuda_graphs() -> None:
    """Reset all CUDA graphs. NCCL destroys a communicator only once every graph that has captured it is gone."""
    if torch.cuda.is_initialized():
        for graph in [found for found in gc.get_objects() if issubclass(type(found), torch.cuda.CUDAGraph)]:
            graph.reset()


@functools.cache
def _hook_of(process: int) -> _Exit:
    hook = _Exit()
    atexit.register(hook.leave)
    return hook


def _watch_at_exit(*groups: dist.ProcessGroup) -> None:
    """Register this process's exit hook, and keep it from waiting for `groups` after a failure."""
    _hook_of(os.getpid()).groups.update(groups)


def destroy_world_at_exit() -> None:
    """Have the default group, which `init` has made, destroyed after a successful run."""
    _hook_of(os.getpid()).owns_world = True


def _after_fork() -> None:
    """Disown the parent's groups in a forked child, which lacks their threads and would wait on them for ever."""
    INHERITED.extend(existing_groups())
    if INHERITED:
        in_flight.keep_forever(INHERITED[:])  # a group's destructor joins its threads
        in_flight.disown_all(ShardError(f"This tensor was still on its way at the fork. {FORKED}"))


ON_USE.append(_watch_at_exit)
os.register_at_fork(before=in_flight.notice_arrivals, after_in_child=_after_fork)
