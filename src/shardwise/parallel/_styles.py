"""The styles. Each says how a module's weights are split, and where its inputs and outputs lie."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from shardwise._refusal import refusal
from shardwise.parallel._hooks import BeforeRows, Conversion, OnFirstInput, OnInputs, OnOutputs
from shardwise.parallel._weights import Weights

Layouts = Placement | Sequence[Placement | None]


class Style(ABC):
    @abstractmethod
    def _apply(self, module: nn.Module, weights: Weights) -> None: ...


@dataclass(kw_only=True)
class _Layer(Style):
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
    """Split the output features. By default the input is `Replicate()` and the output `Shard(-1)`."""

    def _apply(self, module: nn.Module, weights: Weights) -> None:
        self._prepare(module)
        dim = 0 if isinstance(module, nn.Linear) else 1
        for weight in module.parameters(recurse=False):
            weights.split(weight, dim)
        convert = Conversion(weights.key, _single(self.input_layouts, Replicate()), Replicate())
        module.register_forward_pre_hook(OnFirstInput(convert), with_kwargs=True)
        self._on_output(module, weights.key, Shard(-1))


class RowwiseParallel(_Layer):
    """Split a linear layer's input features, or an embedding's rows.

    By default the input is `Shard(-1)` and the output `Replicate()`. A `Shard` output costs one reduce-scatter.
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
    """Run a module, such as a norm, on pieces of the sequence. Its weights stay plain."""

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
    """Bring each input into its desired layout. A plain input is a piece in its given one; None skips an input."""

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
    """Bring each output into its desired layout. A plain output is a piece in its given one; None skips it."""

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
