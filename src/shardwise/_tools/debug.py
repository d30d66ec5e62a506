"""The switch that has ranks compare each op and collective before they run it."""

import atexit
import ctypes
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.async_tensor import waited
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.observers import ACTIVITY, OBSERVERS, Collective, Observer
from shardwise._compat.dispatcher import Op, current_node, is_traced, without_modes
from shardwise._compat.nodes import MODULE_CODE
from shardwise._compat.worlds import world_store
from shardwise._errors import ShardError
from shardwise._lowering.call import RUNNING_STATISTICS, tensors_in
from shardwise._lowering.dispatch import check_ops
from shardwise._sharding import MeshInfo
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.placements import placements_of
from shardwise._tools.rendezvous import Note, Rendezvous
from shardwise._tools.sites import Sites, frames, library_frames
from shardwise._tools.text import ranks_named

TIMEOUT = 60.0

_OWN_WORK = ("shardwise/", "torch/_dynamo/", "torch/_functorch/", "torch/_inductor/", "torch/_subclasses/")
"""The ops that these call may differ between ranks."""
_VALUES_UNUSED = {"type_as": "other"} | dict.fromkeys(("copy_", "fill_", "_foreach_copy_", "_foreach_zero_"), "self")


class _Checker(Observer):
    compares_values = True

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous, self.sites = rendezvous, Sites()

    def collective(self, call: Collective) -> None:
        if len(call.ranks) > 1 and world_store():
            sizes = {"order": list(call.ranks), "sent": call.sent, "got": call.got}
            self._meet(call.ranks, f"the collective {call.kind} {call.what}".strip(), **sizes)

    def cutting(self, x: Tensor, mesh: MeshInfo) -> None:
        if ACTIVITY.label == "splitting" and _is_checked(mesh) and not is_traced(x):
            self._meet(mesh.ranks, f"a split of {_described(x)}", values={"the tensor to split": _digest(x)})

    def op(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        # The frames below are those of dispatch.
        if any(owner.startswith(_OWN_WORK) for owner, _ in library_frames(sys._getframe(3))):
            return
        tensors = list(tensors_in(op, args, kwargs))
        spec = next((x._spec for _, _, x in tensors if type(x) is ShardTensor), None)
        if spec is None or spec.traced or not _is_checked(spec.layout.mesh):
            return
        values, unused = {}, _VALUES_UNUSED.get(op.overloadpacket.__name__)
        for parameter, slot, x in tensors:
            # Such as `out`, or a fused optimizer's new state, which may be uninitialised.
            is_result = parameter.written and parameter.name not in ("self", *RUNNING_STATISTICS)
            if type(x) is not ShardTensor and parameter.name != unused and not is_result:
                item = "" if slot.item is None else f"[{slot.item}]"
                values[f"the plain operand `{parameter.name}{item}`"] = _digest(x)
        listed = [*map(_described, args), *(f"{name}={_described(value)}" for name, value in kwargs.items())]
        self._meet(spec.layout.mesh.ranks, f"{op}({', '.join(listed)})", values=values)

    def _meet(self, ranks: Sequence[int], does: str, **facts: Any) -> None:
        self.rendezvous.hold(ranks, {"does": does, "at": str(self.sites.here()), **facts}, _judge)


def _is_checked(mesh: MeshInfo) -> bool:
    """Autograd takes other steps on a rank with an empty piece, so in backward only collectives are compared."""
    return len(mesh.ranks) > 1 and current_node() is None and world_store() is not None


def _described(value: Any) -> str:
    """In words that are the same on all ranks, unless they have diverged."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value))}]"
    if isinstance(value, torch.device):
        return value.type
    if not isinstance(value, Tensor):
        plain = value is None or isinstance(value, int | float | complex | str | torch.dtype | torch.memory_format)
        return repr(value) if plain else type(value).__name__
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if type(value) is ShardTensor:
        spec = value._spec
        text += f" {list(placements_of(spec.layout))}" + "".join(f" in {list(s.sizes)}" for s in spec.layout.splits)
        text += f" from element {spec.offset}" * bool(spec.offset)
    return text + " with grad" * (value.requires_grad and torch.is_grad_enabled())


def _digest(x: Tensor) -> str:
    if x.is_meta or x.layout is not torch.strided or hasattr(x, "placements") or not x.numel():
        return ""
    with torch.no_grad(), without_modes():
        data = waited(x).detach()
        data = data[tuple(slice(None if step else 1) for step in data.stride())]  # an expanded tensor may be huge
        data = without_lazy_signs(data).cpu().contiguous()
        checksum = zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
        first = ", ".join(f"{value:.6g}" for value in data.view(-1)[:3].tolist())
    return f"{_name_of(x)}[{first}{', ...' * (data.numel() > 3)}] with checksum {checksum:08x}"


def _name_of(x: Tensor) -> str:
    """A weight's name in the outermost module that is running."""
    if not isinstance(x, nn.Parameter):
        return ""
    modules = [frame.f_locals["self"] for frame in frames(sys._getframe()) if frame.f_code is MODULE_CODE]
    return next((f"{name} = " for m in modules[-1:] for name, weight in m.named_parameters() if weight is x), "")


def _judge(notes: dict[int, Note]) -> str:
    def listed(describe: Callable[[Note], str]) -> str:
        ranks: dict[str, list[int]] = {}
        for rank, note in notes.items():
            ranks.setdefault(f"{describe(note)} at {note['at']}", []).append(rank)
        lines = [f"  {ranks_named(found)}: {text}\n" for text, found in ranks.items()]
        return "".join(lines[:8]) + "  ...\n" * (len(lines) > 8)

    first = next(iter(notes.values()))
    if any(note["does"] != first["does"] for note in notes.values()):
        return (
            f"The ranks have diverged: they make different calls.\n{listed(lambda note: note['does'])}"
            "All ranks of a mesh must make the same calls in the same order."
        )
    for name in first.get("values", ()):
        if len({note["values"][name].rpartition(" ")[2] for note in notes.values()}) > 1:
            return (
                f"The ranks have diverged: {name} differs between them, in {first['does']}.\n"
                f"{listed(lambda note, name=name: note['values'][name])}"  # type: ignore[misc]
                "A plain tensor must be equal on all ranks of the mesh. Pass the model to shardwise.sync, seed the "
                "ranks alike, and join data that differs on purpose with ShardTensor.from_local."
            )
    for sender, note in notes.items():
        for receiver, count in zip(note.get("order", ()), note.get("sent", ())):
            other = notes[receiver]
            if count != (expected := other["got"][other["order"].index(sender)]):
                return (
                    f"The ranks have diverged: rank {sender} sends {count:,} bytes to rank {receiver}, which expects "
                    f"{expected:,}.\n{listed(lambda note: note['does'])}Give all ranks the same shapes and sizes."
                )
    return ""


class debug(ContextDecorator):
    """Within this context, ranks that diverge raise a ShardError that names them and their lines.

    All ranks of the job must enter it, outside compiled functions. A rank that others have waited `timeout` seconds
    for counts as missing: by default 60, or SHARDWISE_DEBUG_TIMEOUT. SHARDWISE_DEBUG=1 covers a whole script.
    """

    __module__ = "shardwise"
    _blocks = 0
    _checker: _Checker | None = None

    def __init__(self, timeout: float | None = None) -> None:
        given: Any = os.environ.get("SHARDWISE_DEBUG_TIMEOUT", TIMEOUT) if timeout is None else timeout
        try:
            self._timeout = float(given)
        except (TypeError, ValueError):
            self._timeout = 0.0
        if not self._timeout > 0:
            raise ShardError(f"The timeout of debug() is a positive number of seconds, not {given!r}.")
        self._outer: list[float | None] = []
        """For each entry, the timeout of the block round it, if there is one."""

    @torch.compiler.disable
    def __enter__(self) -> None:
        checker = debug._checker
        self._outer.append(checker.rendezvous.timeout if checker else None)
        if checker:
            checker.rendezvous.timeout = self._timeout
            return
        debug._blocks += 1
        checker = debug._checker = _Checker(Rendezvous(debug._blocks, self._timeout))
        self._tagging = checker.sites.tagging()
        self._tagging.__enter__()
        OBSERVERS.append(checker)
        check_ops(checker.op)

    @torch.compiler.disable
    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        reason = f"raised {error!r:.300}" if error else f"left the debug block at {Sites.caller(sys._getframe())}"
        self._leave(reason)

    def _leave(self, how: str) -> None:
        checker, outer = debug._checker, self._outer.pop()
        assert checker is not None
        if outer is not None:
            checker.rendezvous.timeout = outer
            return
        check_ops(None)
        OBSERVERS.remove(checker)
        self._tagging.__exit__(None, None, None)
        debug._checker = None
        checker.rendezvous.close(how)


if os.environ.get("SHARDWISE_DEBUG", "").lower() not in ("", "0", "false", "no", "off"):
    _whole_script = debug()
    _whole_script.__enter__()
    atexit.register(_whole_script._leave, "ended")
