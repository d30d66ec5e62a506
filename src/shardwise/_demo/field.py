"""Check a (batch, time, space, channel) .npy file, and read normalised slices of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib.format import open_memmap

# Three steps to predict from are the fewest that two ranks can share unevenly.
MIN_TIME_STEPS = 4


class FieldError(ValueError):
    """The file cannot serve as a field. The message is one line."""


@dataclass(frozen=True)
class Field:
    """A checked file and its statistics per channel. It holds no data, so it is cheap to send."""

    path: Path
    shape: tuple[int, ...]
    peak: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Read a range of time steps as float32, scaled so that each channel has mean 0 and variance 1."""
        values = open_memmap(self.path, mode="r")[:, start:stop].astype(np.float64)
        values = (values / self.peak - self.mean) / self.deviation
        return torch.from_numpy(np.ascontiguousarray(values, dtype=np.float32))


def open_field(path: Path) -> Field:
    """Check the file and gather its statistics, holding one time step in memory at a time."""
    values = _map_checked(path)
    steps = values.swapaxes(0, 1)

    peak = np.zeros(values.shape[-1])
    for index, step in enumerate(steps):
        magnitude = np.abs(step.astype(np.float64))
        if not np.isfinite(magnitude).all():
            raise FieldError(f"{path} has NaN or infinite values at time step {index}; fill them in first")
        peak = np.maximum(peak, magnitude.max(axis=(0, 1)))
    peak[peak == 0] = 1

    # Dividing by the peak first keeps the squares of very large and very small values in range.
    mean = np.mean([(step / peak).mean(axis=(0, 1)) for step in steps], axis=0)
    variance = np.mean([np.square(step / peak - mean).mean(axis=(0, 1)) for step in steps], axis=0)
    deviation = np.where(variance > 0, np.sqrt(variance), 1)
    return Field(path, values.shape, peak, mean, deviation)


def write_waves(path: Path) -> None:
    """Save a small field of waves, which travel at another speed in each channel."""
    batch, time, space, channel = np.ogrid[:2, :12, :50, :3]
    phase = 2 * np.pi * space / 50 - 0.3 * (channel + 1) * time + 1.7 * batch
    np.save(path, (np.sin(phase) + 0.5 * np.cos(3 * phase)).astype(np.float32))


def _map_checked(path: Path) -> np.ndarray:
    try:
        values = open_memmap(path, mode="r")
    except OSError as error:
        raise FieldError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError):
        raise FieldError(f"{path} is not a whole .npy file of numbers; write it with numpy.save") from None
    if values.dtype.kind not in "biuf":
        raise FieldError(f"{path} holds {values.dtype}; the demo needs real numbers")
    if values.ndim != 4:
        raise FieldError(f"{path} has shape {values.shape}; it needs 4 dims: (batch, time, space, channel)")
    if values.shape[1] < MIN_TIME_STEPS:
        raise FieldError(f"{path} has shape {values.shape}; dim 1 needs {MIN_TIME_STEPS} time steps or more")
    if values.size == 0:
        raise FieldError(f"{path} has shape {values.shape}, which holds no values")
    return values
