"""The styles of tensor parallelism, and `parallelize_module`, which applies them to a model.

Each style says how a module's weights are split, and where its inputs and outputs lie.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from shardwise import collectives
from shardwise._comm.groups import mesh_info_of
from shardwise._refusal import refusal
from shardwise._tensor import ShardTensor
from shardwise._tensor.conversions import redistribute
from shardwise._torch.distributed import current_mesh
from shardwise.parallel._hooks import BeforeRows, Conversion, OnFirstInput, OnInputs, OnOutputs


class Weights:
    """Collects the split parameters of one call of `parallelize_module`, by the identity of those that they replace."""

    def __init__(self, device_mesh: DeviceMesh, source: int | None) -> None:
        mesh = mesh_info_of(device_mesh)
        if len(mesh.shape) != 1:
            raise refusal(f"parallelize_module needs a mesh of one dim, not {mesh.shape}. Pass mesh[name].")
        if source is not None and source not in range(mesh.shape[0]):
            raise refusal(f"src_data_rank={source!r} is no rank of this mesh. Use 0 to {mesh.shape[0] - 1}, or None.")
        self.mesh, self.key, self._source = device_mesh, mesh.key, source
        self._new: dict[int, nn.Parameter] = {}

    def split(self, weight: Tensor | None, dim: int) -> None:
        """Split `weight` along `dim`. A tied weight keeps its first split, and ops move it where they need another."""
        if weight is not None and id(weight) not in self._new:
            part = redistribute(self._common(weight), self.mesh, [Shard(dim)])
            self._new[id(weight)] = nn.Parameter(part, weight.requires_grad)

    def share(self, weight: Tensor | None) -> None:
        """Leave `weight` plain, and make it equal on all ranks."""
        if weight is not None and not isinstance(weight, ShardTensor):
            weight.data = self._common(weight)

    def replace_in(self, model: nn.Module) -> None:
        """Put the split parameters in the place of the old ones, in every module that has them."""
        for module in model.modules():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(old) in self._new:
                    module.register_parameter(name, self._new[id(old)])

    def _common(self, weight: Tensor) -> Tensor:
        """The source rank's values of `weight`, on the mesh's device."""
        value = weight.detach()
        if value.is_meta or isinstance(value, ShardTensor):
            return value
        value = value.to(self.mesh.device_type)
        if self._source is None:
            return value
        return torch.empty_like(value).copy_(collectives.broadcast(value, self._source, self.mesh))


Layouts = Placement | Sequence[Placement | None]


class Style(ABC):
    """A way to parallelize one module."""

    @abstractmethod
    def _apply(self, module: nn.Module, weights: Weights) -> None: ...


@dataclass(kw_only=True)
class _Layer(Style):
    """What the column-wise and the row-wise style have in common."""

    input_layouts: Placement | None = None
    output_layouts: Placement | None = None
    use_local_output: bool = True

    def _prepare(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding) and module.norm_type == 2:
            module.norm_type = 2  # 2.0 until now. Under dynamic=True an unused float makes Dynamo compile twice
        if not isinstance(module, nn.Linear | nn.Embedding):
            raise refusal(f"{type(self).__name__} takes an nn.Linear or nn.Embedding, not a {type(module).__name__}.")

    def _on_output(self, module: nn.Module, mesh: str, default: Placement) -> None:
        wanted = _single(self.output_layouts, default)
        module.register_forward_hook(OnOutputs((Conversion(mesh, Replicate(), wanted, self.use_local_output),)))


class ColwiseParallel(_Layer):
    """Split the output features of an `nn.Linear` or an `nn.Embedding`.

    By default `input_layouts` is `Replicate()` and `output_layouts` is `Shard(-1)`. With `use_local_output`, the module
    returns this rank's piece as a plain tensor, unless another mesh dim splits it too.
    """

    def _apply(self, module: nn.Module, weights: Weights) -> None:
        self._prepare(module)
        dim = 0 if isinstance(module, nn.Linear) else 1
        for weight in module.parameters(recurse=False):
            weights.split(weight, dim)
        convert = Conversion(weights.key, _single(self.input_layouts, Replicate()), Replicate())
        module.register_forward_pre_hook(OnFirstInput(convert), with_kwargs=True)
        self._on_output(module, weights.key, Shard(-1))


class RowwiseParallel(_Layer):
    """Split the input features of an `nn.Linear`, or the rows of an `nn.Embedding`.

    By default `input_layouts` is `Shard(-1)` and `output_layouts` is `Replicate()`. A `Shard` output costs one
    reduce-scatter. `use_local_output` is as for `ColwiseParallel`.
    """

    def _apply(self, module: nn.Module, weights: Weights) -> None:
        self._prepare(module)
        linear = isinstance(module, nn.Linear)
        weights.split(module.get_parameter("weight"), 1 if linear else 0)
        weights.share(getattr(module, "bias", None))
        convert = Conversion(weights.key, _single(self.input_layouts, Shard(-1)), None if linear else Replicate())
        module.register_forward_pre_hook(BeforeRows(convert), with_kwargs=True)
        self._on_output(module, weights.key, Replicate())


@dataclass(kw_only=True)
class SequenceParallel(Style):
    """Run a module, such as a norm, on an input that is split along `sequence_dim`. Its weights stay plain."""

    sequence_dim: int = 1
    use_local_output: bool = False

    def _apply(self, module: nn.Module, weights: Weights) -> None:
        for weight in module.parameters():
            weights.share(weight)
        split = Shard(self.sequence_dim)
        module.register_forward_pre_hook(OnFirstInput(Conversion(weights.key, split, split)), with_kwargs=True)
        if self.use_local_output:
            module.register_forward_hook(OnOutputs((Conversion(weights.key, Replicate(), split, True),)))


@dataclass(kw_only=True)
class PrepareModuleInput(Style):
    """Redistribute each of a module's inputs to its entry in `desired_input_layouts`.

    A plain input is taken as this rank's piece of a tensor with the placement in `input_layouts`. An entry of None
    leaves that input alone. The two dicts do the same for keyword arguments.
    """

    input_layouts: Layouts | None = None
    desired_input_layouts: Layouts | None = None
    input_kwarg_layouts: Mapping[str, Placement] | None = None
    desired_input_kwarg_layouts: Mapping[str, Placement] | None = None
    use_local_output: bool = False

    def __post_init__(self) -> None:
        self._hook("")

    def _hook(self, mesh: str) -> OnInputs:
        given, wanted = self.input_kwarg_layouts or {}, self.desired_input_kwarg_layouts or {}
        if set(given) != set(wanted):
            raise refusal(
                f"Keyword layouts are given for {list(given)}, but desired for {list(wanted)}. Name the same."
            )
        named = tuple((name, Conversion(mesh, given[name], wanted[name], self.use_local_output)) for name in given)
        if self.input_layouts is None:
            return OnInputs(None, named)
        return OnInputs(_pairs(mesh, self.input_layouts, self.desired_input_layouts, self.use_local_output), named)

    def _apply(self, module: nn.Module, weights: Weights) -> None:
        module.register_forward_pre_hook(self._hook(weights.key), with_kwargs=True)


@dataclass(kw_only=True)
class PrepareModuleOutput(Style):
    """Redistribute each of a module's outputs to its entry in `desired_output_layouts`.

    A plain output is taken as this rank's piece of a tensor with the placement in `output_layouts`. An entry of None
    leaves that output alone.
    """

    output_layouts: Layouts
    desired_output_layouts: Layouts
    use_local_output: bool = True

    def __post_init__(self) -> None:
        self._hook("")

    def _hook(self, mesh: str) -> OnOutputs:
        return OnOutputs(_pairs(mesh, self.output_layouts, self.desired_output_layouts, self.use_local_output))

    def _apply(self, module: nn.Module, weights: Weights) -> None:
        module.register_forward_hook(self._hook(weights.key))


def _single(layout: Placement | None, default: Placement) -> Placement:
    return default if layout is None else layout


def _pairs(mesh: str, given: Layouts, wanted: Layouts | None, local: bool) -> tuple[Conversion, ...]:
    sources, targets = ([side] if isinstance(side, Placement) else side or () for side in (given, wanted))
    if len(sources) != len(targets):
        raise refusal(f"There are {len(sources)} layouts, but {len(targets)} desired ones. Give as many of each.")
    return tuple(Conversion(mesh, a, b, local) for a, b in zip(sources, targets, strict=True))


M = TypeVar("M", bound=nn.Module)


def parallelize_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: Style | Mapping[str, Style] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> M:
    """Apply one style to `module`, or a dict of styles to its submodules, in place.

    The keys of the dict are dotted names, with an `fnmatch` pattern for each part. Weights take the values that the
    mesh's rank `src_data_rank` has; with None, each rank splits its own copy. Split weights become ShardTensors, and
    the others stay plain. Weights that are tied stay tied within one call, with the first split that they get.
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
