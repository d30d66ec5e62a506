"""`shardwise.debug`, which has the ranks compare each op and collective before they run it.

The ranks gather notes of what they are about to do. That is a collective like any other, so the watchdog reports a rank
that does not come to it.
"""

import ctypes
import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ContextDecorator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardwise._comm.async_tensor import waited
from shardwise._comm.backend import gather_unobserved
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.call_log import DEBUG
from shardwise._comm.diagnosis import SAME_CALLS, diverged, unexpected_size
from shardwise._comm.groups import Communicator, communicator_of
from shardwise._comm.observers import ACTIVITY, OBSERVERS, Collective, Observer
from shardwise._comm.watchdog import Watchdog, running_watchdog, watchdog
from shardwise._dispatch.call import RUNNING_STATISTICS, tensor_arguments
from shardwise._dispatch.dispatch import check_ops
from shardwise._errors import ShardError
from shardwise._layout import MeshInfo
from shardwise._stack import outermost_module
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.placements import placements_of
from shardwise._tensor.spec import without_repeats
from shardwise._tools.sites import Sites, library_frames
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.dispatcher import OpOverload, disable_current_modes
from shardwise._torch.tracing import is_traced

TIMEOUT = 60.0


_OWN_WORK = ("shardwise/", "torch/_dynamo/", "torch/_functorch/", "torch/_inductor/", "torch/_subclasses/")
"""Ops that code in these packages calls are not compared, since they may differ between ranks."""
_VALUES_UNUSED = {"type_as": "other"} | dict.fromkeys(("copy_", "fill_", "_foreach_copy_", "_foreach_zero_"), "self")
"""These ops do not read the values of that operand, so it may differ between ranks."""


class _Note(NamedTuple):
    """What a rank is about to do, for the other ranks to compare with."""

    description: str
    at: str
    checksums: Mapping[str, str] = {}
    """The digest of each plain tensor that must be equal on all ranks, by its role in the call."""
    sent: Mapping[int, int] = {}
    """The bytes that a collective sends to each world rank."""
    got: Mapping[int, int] = {}


class _Checker(Observer):
    def __init__(self) -> None:
        self.sites = Sites()

    def on_collective(self, call: Collective) -> None:
        if call.comm.watchdog and watchdog():
            sent, got = (dict(zip(call.ranks, side)) for side in (call.sent, call.got))
            self._meet(call.comm.on_host, f"the collective {call.kind} {call.what}".strip(), sent=sent, got=got)

    def on_cut(self, x: Tensor, mesh: MeshInfo) -> None:
        if ACTIVITY.label == "splitting" and _is_checked(mesh) and not is_traced(x):
            self._meet(_on_host(mesh), f"a split of {_described(x)}", checksums={"the tensor to split": _digest(x)})

    def op(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        # The frames below are those of dispatch.
        if any(owner.startswith(_OWN_WORK) for owner, _ in library_frames(sys._getframe(3))):
            return
        tensors = list(tensor_arguments(op, args, kwargs))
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
        self._meet(_on_host(spec.layout.mesh), f"{op}({', '.join(listed)})", checksums=values)

    def _meet(self, comm: Communicator, description: str, **facts: Any) -> None:
        """Wait until all ranks have brought a note. If the notes differ, all raise the same error."""
        at = str(self.sites.here())
        with disable_current_modes():
            notes = gather_unobserved(_Note(description, at, **facts), comm, (DEBUG, ""), description, at)
        if problem := _difference(dict(sorted(zip(comm.ranks, notes)))):
            raise ShardError(problem)


def _on_host(mesh: MeshInfo) -> Communicator:
    return communicator_of(mesh, mesh.axes, torch.device("cpu"))


def _is_checked(mesh: MeshInfo) -> bool:
    """Whether ops on `mesh` are compared now.

    In backward only collectives are, since autograd takes other steps on a rank with an empty piece.
    """
    return len(mesh.ranks) > 1 and current_autograd_node() is None and watchdog() is not None


def _described(value: Any) -> str:
    """Return an argument in words that are the same on all ranks, unless they have diverged."""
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
    """Return the first values of a plain tensor, followed by a checksum of all."""
    if x.is_meta or x.layout is not torch.strided or hasattr(x, "placements") or not x.numel():
        return ""
    with torch.no_grad(), disable_current_modes():
        data = without_repeats(waited(x).detach())  # an expanded tensor may be huge
        data = without_lazy_signs(data).cpu().contiguous()
        checksum = zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
        first = ", ".join(f"{value:.6g}" for value in data.view(-1)[:3].tolist())
    return f"{_name_of(x)}[{first}{', ...' * (data.numel() > 3)}] with checksum {checksum:08x}"


def _name_of(x: Tensor) -> str:
    """Return "name = " for a weight of the outermost module that is running, and else ""."""
    model = outermost_module() if isinstance(x, nn.Parameter) else None
    weights = () if model is None else model.named_parameters()
    return next((f"{name} = " for name, weight in weights if weight is x), "")


def _difference(notes: dict[int, _Note]) -> str:
    """Return the message for the first way in which the ranks' notes differ, or the empty string."""
    lines = {rank: f"{note.description} at {note.at}" for rank, note in notes.items()}
    first = next(iter(notes.values()))
    if any(note.description != first.description for note in notes.values()):
        return diverged("they make different calls", lines, SAME_CALLS)
    for name in first.checksums:
        if len({note.checksums[name].rpartition(" ")[2] for note in notes.values()}) > 1:
            return diverged(
                f"{name} differs between them, in {first.description}",
                {rank: f"{note.checksums[name]} at {note.at}" for rank, note in notes.items()},
                "A plain tensor must be equal on all ranks of the mesh. Pass the model to shardwise.sync, seed the "
                "ranks alike, and join data that differs on purpose with ShardTensor.from_local.",
            )
    for sender, note in notes.items():
        for receiver, count in note.sent.items():
            if count != (expected := notes[receiver].got[sender]):
                return unexpected_size(sender, count, receiver, expected, lines)
    return ""


class debug(ContextDecorator):
    """Within this context, the ranks compare each op on a ShardTensor, and raise a ShardError if they differ.

    The error names the ranks and their lines. Each check takes milliseconds. All ranks of the job must enter the
    context, outside compiled functions; SHARDWISE_DEBUG=1 does so for a whole script.

    Args:
        timeout: The seconds after which a rank that the others wait for is reported as missing. The default is
            SHARDWISE_DEBUG_TIMEOUT, or else 60.
    """

    __module__ = "shardwise"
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
        """For each time that this was entered, the timeout of the enclosing block, if there is one."""

    @torch.compiler.disable
    def __enter__(self) -> None:
        self._outer.append(Watchdog.timeout)
        Watchdog.timeout = self._timeout
        if debug._checker:
            return
        checker = debug._checker = _Checker()
        self._tagging = checker.sites.tagging()
        self._tagging.__enter__()
        OBSERVERS.append(checker)
        check_ops(checker.op)

    @torch.compiler.disable
    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        Watchdog.timeout = self._outer.pop()
        if Watchdog.timeout is not None:
            return
        check_ops(None)
        OBSERVERS.remove(cast(_Checker, debug._checker))
        self._tagging.__exit__(None, None, None)
        debug._checker = None
        if (check := running_watchdog()) and not check.failure:
            how = f"raised {error!r:.300}" if error else "left the debug block"
            for log in [log for log in check.logs.values() if log.count]:
                log.add((DEBUG, "end"), text=how)


if os.environ.get("SHARDWISE_DEBUG", "").lower() not in ("", "0", "false", "no", "off"):
    debug().__enter__()
