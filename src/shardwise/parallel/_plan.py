"""Apply a plan of styles to a model."""

import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._refusal import refusal
from shardwise._torch.distributed import current_mesh
from shardwise.parallel._styles import Style
from shardwise.parallel._weights import Weights

M = TypeVar("M", bound=nn.Module)


def parallelize_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: Style | Mapping[str, Style] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> M:
    """Apply one style to `module`, or a dict of styles to its submodules, in place.

    Keys are dotted names, with `fnmatch` patterns for each part. Weights take the values that the mesh's rank
    `src_data_rank` has; with None each rank cuts its own copy. Tied weights stay tied.
    """
    mesh = current_mesh() if device_mesh is None else device_mesh
    weights = Weights(mesh, src_data_rank)
    if parallelize_plan is None:
        warnings.warn("parallelize_module got no plan, and changes nothing.", stacklevel=2)
        return module
    plan = parallelize_plan if isinstance(parallelize_plan, Mapping) else {"": parallelize_plan}
    for path, style in plan.items():
        if not isinstance(style, Style):
            raise refusal(f"The plan has a {type(style)} for {path!r}. Use the styles in shardwise.parallel.")
        found: list[nn.Module] = [module]
        for pattern in path.split(".") if path else ():
            found = [child for m in found for name, child in m.named_children() if fnmatchcase(name, pattern)]
        if not found:
            warnings.warn(f"The plan's key {path!r} matches no submodule, and is skipped.", stacklevel=2)
        for submodule in found:
            style._apply(submodule, weights)
    weights.replace_in(module)
    return module
