"""Supports a diffusers pipeline, which is no module, makes its own latents, and ends by reading its result."""

from functools import wraps
from typing import Any

from torch import nn

from shardwise._split.eager import gathering_on_read

DENOISERS = "unet", "transformer", "controlnet", "vae", "vqvae", "movq"
"""Components whose names start with one of these work on latents or pixels, and are split. Text encoders are not."""

_SUBCLASSES: dict[type, type] = {}


def is_pipeline(model: Any) -> bool:
    return not isinstance(model, nn.Module) and hasattr(type(model), "components")


def modules_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


def allow_reading_results(pipeline: Any) -> None:
    """Let the pipeline read its split results, as by `numpy()`.

    Python looks `__call__` up on the class, so the pipeline gets a subclass of the same name.
    """
    if pipeline.__class__ not in _SUBCLASSES.values():
        kind = pipeline.__class__
        pipeline.__class__ = _SUBCLASSES.setdefault(kind, _gathering_subclass(kind))


def restore_class(pipeline: Any) -> None:
    if pipeline.__class__ in _SUBCLASSES.values():
        pipeline.__class__ = pipeline.__class__.__base__


def _gathering_subclass(kind: type) -> type:
    @wraps(kind.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with gathering_on_read():
            return kind.__call__(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
