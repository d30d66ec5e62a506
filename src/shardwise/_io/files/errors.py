"""Files fail on single ranks, so these helpers turn one rank's error into the same `ShardError` on all ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from shardwise._comm.backend import all_gather_object
from shardwise._errors import ShardError
from shardwise._layout import MeshInfo

T = TypeVar("T")


def on_all_ranks(mesh: MeshInfo | None, failure: str, step: Callable[[], T]) -> list[T]:
    """Run `step` on every rank, and return all ranks' results in the order of the mesh.

    If it fails on any rank, all raise a `ShardError` whose message starts with `failure`, such as "load cannot read
    x.npy". Without a mesh, this process is the only rank.
    """
    cause, outcome = None, None
    try:
        outcome = step()
    except Exception as error:
        cause = error
    complaint = "" if cause is None else str(getattr(cause, "strerror", None) or cause) or repr(cause)
    own: tuple[Any, str] = outcome, complaint
    outcomes = [own] if mesh is None else all_gather_object(mesh, own)
    ranks = mesh.ranks if mesh else (0,)
    failed = {rank: problem for rank, (_, problem) in zip(ranks, outcomes, strict=True) if problem}
    if failed:
        where = "" if len(failed) == len(outcomes) else f" on rank(s) {list(failed)}"
        raise ShardError(f"{failure}{where}: {next(iter(failed.values())).rstrip('.')}.") from cause
    return [outcome for outcome, _ in outcomes]


class PendingError:
    """This context manager keeps a rank's error until `report`, so that the rank stays in a loop of collectives."""

    found: Exception | None = None

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.found = error
        return isinstance(error, Exception)

    def report(self, mesh: MeshInfo | None, failure: str, last_step: Callable[[], object]) -> None:
        """Run `last_step`, and raise on all ranks if it fails on any, or if any has kept an error."""

        def finish() -> None:
            if self.found:
                raise self.found
            last_step()

        on_all_ranks(mesh, failure, finish)
