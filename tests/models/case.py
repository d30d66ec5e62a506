"""What describes a model to the harness."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    build: Callable[[], nn.Module]
    """The model in float32, with dropout off. The generator is seeded first."""
    inputs: Callable[[], dict[str, Tensor]]
    """The whole inputs by name. Each floating-point one gets a gradient."""
    dims: Mapping[str, tuple[int, ...]]
    """The dim that each mesh dim splits, for the inputs that are split. A mesh of one dim takes the first."""
    step: Callable[..., tuple[Tensor, Tensor]]
    """`step(model, **inputs)` gives the output and the loss. This is the function that is compiled."""
    needs: tuple[str, ...] = ()
    """Modules from the `models` extra."""
    training: bool = True
    float32_inside: str = ""
    """What the model computes in float32 even when it is cast to float64, if anything."""
    vector_kernels: bool = False
    """Whether Inductor builds its usual kernels. Scalar ones build faster, but round long float32 sums worse."""
    gathers: Mapping[str, str] = field(default_factory=dict)
    """The reason for each op that has to gather."""

    @property
    def mesh_dims(self) -> int:
        return min(map(len, self.dims.values()))
