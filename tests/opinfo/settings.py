"""What one run of the sweep is asked to do."""

from dataclasses import dataclass

OP_DB = "torch.testing._internal.common_methods_invocations"


@dataclass(frozen=True)
class Settings:
    database: str
    """The module whose `op_db` lists the ops."""
    mesh: tuple[int, ...]
    backend: str | None
    """The backend for torch.compile, or None for eager."""
    samples: int
    seed: int
    limit: int | None
    """The most cases for one op."""
    only: int | None
    """The number of the one case to run."""
    timeout: float

    @property
    def key(self):
        """Results with the same key are merged."""
        return " ".join(filter(None, ["x".join(map(str, self.mesh)), self.backend]))
