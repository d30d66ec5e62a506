"""The hooks with which the styles convert a module's inputs and outputs.

They are plain data, so that modules can be deep-copied and Dynamo inlines them.
"""

from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate, Shard

from shardwise._comm.groups import MESHES
from shardwise._comm.submeshes import axes_within
from shardwise._graph.library import graph_call
from shardwise._layout import Layout
from shardwise._layout.cuts import chunks
from shardwise._refusal import refusal
from shardwise._tensor import ShardTensor, conversions
from shardwise._tensor.local import common_mesh, layout_on, redistributed, to_local
from shardwise._tensor.placements import placements_of
from shardwise._torch.distributed import StridedShard


@dataclass(frozen=True)
class Conversion:
    """Brings one value into the placement `wanted` along a mesh dim, and with `local` unwraps its piece."""

    mesh: str
    given: Placement | None
    """The placement of which a plain tensor is taken to be a piece. None leaves the value alone."""
    wanted: Placement | None
    local: bool = False

    def __call__(self, x: Any) -> Any:
        if self.given is None or x is None:
            return x
        if not isinstance(x, ShardTensor):
            # Pieces may be uneven, which only a gather of sizes can tell.
            sizes = "infer" if isinstance(self.given, Shard) else "chunk"
            x = conversions.checked_from_local(x, self.mesh, [self.given], sizes, None)
        if self.wanted is not None:
            x = _place(x, self.mesh, self.wanted, None)
        return _own_piece(x, self.mesh) if self.local else x


def _beside(x: Tensor, key: str) -> tuple[Layout, int]:
    """The layout of `x` on a mesh that includes the style's mesh dim, and which axis of that mesh it is."""
    line = MESHES[key]
    mesh = common_mesh(line, x._spec.layout.mesh) if type(x) is ShardTensor else line
    return layout_on(mesh, x), cast(tuple[int, ...], axes_within(line, mesh))[0]


@graph_call
def _place(x: Tensor, key: str, wanted: Placement, sizes: Any) -> ShardTensor:
    """Redistribute `x` to `wanted` along the style's mesh dim. Splits over other mesh dims stay."""
    layout, axis = _beside(x, key)
    placements = list(placements_of(layout))
    if placements[axis] != wanted or sizes is not None:
        placements = [Shard(p.dim) if isinstance(p, Shard | StridedShard) else Replicate() for p in placements]
        placements[axis] = wanted
    if sizes is not None:
        shared = Shard(x.ndim - 1) in placements[:axis] + placements[axis + 1 :]
        sizes = None if shared else {axis: sizes}
    return conversions.redistribute_on_key(x, layout.mesh.key, placements, sizes, False)


@graph_call
def _own_piece(x: ShardTensor, key: str) -> Tensor:
    """This rank's piece of `x`. Unlike that of `to_local` it may be written to, since `x` is not used again.

    What another mesh dim splits stays a ShardTensor, since no style would put those pieces together again.
    """
    spanned, axis = _beside(x, key)
    if {*spanned.split_axes, *dict(spanned.partials)} - {axis}:
        return x
    layout = x._spec.layout
    return x.to_local() if layout.partials else to_local(x, layout, layout)


@dataclass(frozen=True)
class OnInputs:
    """A forward pre-hook that converts all positional inputs, and the named ones that are passed."""

    positional: tuple[Conversion, ...] | None
    named: tuple[tuple[str, Conversion], ...]

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.positional is not None:
            args = _convert_all(self.positional, args, "inputs")
        converted = {name: convert(kwargs[name]) for name, convert in self.named if name in kwargs}
        return args, {**kwargs, **converted}


@dataclass(frozen=True)
class OnOutputs:
    """A forward hook that converts each output."""

    conversions: tuple[Conversion, ...]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        several = isinstance(output, tuple)
        converted = _convert_all(self.conversions, output if several else (output,), "outputs")
        return converted if len(converted) != 1 else converted[0]


def _convert_all(conversions: tuple[Conversion, ...], values: tuple[Any, ...], what: str) -> tuple[Any, ...]:
    if len(conversions) != len(values):
        raise refusal(f"The module has {len(values)} {what}, but {len(conversions)} layouts. Give one each, or None.")
    return tuple([convert(value) for convert, value in zip(conversions, values, strict=True)])


@dataclass(frozen=True)
class OnFirstInput:
    """A forward pre-hook that converts the first input, be it positional or named."""

    convert: Conversion

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return (self.prepare(module, args[0]), *args[1:]), kwargs
        name = next(iter(kwargs))
        return args, {**kwargs, name: self.prepare(module, kwargs[name])}

    def prepare(self, module: nn.Module, x: Any) -> Any:
        return self.convert(x)


class BeforeRows(OnFirstInput):
    """The pre-hook of `RowwiseParallel`.

    It marks the input, so that the module leaves its result as partial sums, which the output's placement can scatter.
    """

    def prepare(self, module: nn.Module, x: Any) -> Any:
        if isinstance(module, nn.Embedding):
            return _keeping_partial(self.convert(x))
        given, weight = self.convert.given, cast(Tensor, module.weight)
        if not isinstance(x, ShardTensor) and isinstance(given, Shard) and given.dim in (-1, x.ndim - 1):
            return _keeping_partial(_piece_of_features(x, weight, self.convert.mesh))
        return _keeping_partial(_like_features(self.convert(x), weight, self.convert.mesh))


def _feature_sizes(weight: Tensor, mesh: str) -> Any:
    """The sizes of the pieces of a linear layer's input features."""
    split = layout_on(MESHES[mesh], weight).plain_split(1)
    return split.sizes if split else chunks(weight.shape[1], MESHES[mesh].shape[0])


@graph_call
def _piece_of_features(x: Tensor, weight: Tensor, mesh: str) -> ShardTensor:
    """Join the ranks' plain inputs, each of which has the features of that rank's piece of `weight`."""
    return conversions.join_pieces(
        x, mesh, [Shard(-1)], _feature_sizes(weight, mesh), (*x.shape[:-1], weight.shape[1]), None
    )


@graph_call
def _like_features(x: Tensor, weight: Tensor, mesh: str) -> ShardTensor:
    """Split the features of `x` as those of `weight` are."""
    return _place(x, mesh, Shard(-1), _feature_sizes(weight, mesh))


@graph_call
def _keeping_partial(x: ShardTensor) -> ShardTensor:
    return redistributed(x, x._spec.layout, keeps_partial=True)
