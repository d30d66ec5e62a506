"""What shardwise remembers about a storage or a tensor, as one typed attribute of that object.

Torch keeps the Python object of a storage or tensor alive for as long as C++ refers to it, so the state lasts exactly
as long as its owner. The layers above fill the fields in. Their types are imported for the type checker only.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING
from weakref import ref

from torch import Tensor

if TYPE_CHECKING:
    from torch.autograd.graph import Node

    from shardwise._ops.indexing.index_cache import CachedResult, CachedRouting
    from shardwise._ops.indexing.routing import Routing
    from shardwise._tensor.deferred import Deferred
    from shardwise._tensor.piece_writes import ViewWatches

STATE_KEY = "_shardwise_state"
"""The name of the attribute. Outside this file, only hot paths that inline `storage_state` use it."""


class StorageState:
    """What holds for a tensor and all its aliases. Those of a ShardTensor share the empty storage of the wrapper.

    The defaults are class attributes, so that making a state takes no Python call.
    """

    # The storage of a ShardTensor.

    writes: int = 0
    """How often the tensor was written as a ShardTensor, which all ranks do alike.

    The version counter cannot tell that, since inference tensors have none and `.data` has one of its own.
    """
    has_plain_alias: bool = False
    """Whether other code may hold the memory of the piece as a plain tensor, and write to it unseen."""
    is_piece_exposed: bool = False
    """Whether the piece has been given to such code, as by `to_local()`."""
    is_memory_of_leaf: bool = False
    """Whether the piece is the memory of a plain leaf that requires a gradient."""
    view_watches: ViewWatches | None = None
    """The checks for writes to pieces, once the tensor has had a view across cuts."""
    refuses_address: bool = False
    """Whether C++ raises when it is asked for the address of this storage."""

    # The storage of a plain tensor.

    was_deferred: bool = False
    """Whether this is the memory that a deferred tensor was given."""
    is_address_exposed: bool = False
    """Whether another library, such as NumPy, has the address and may write through it unseen."""
    first_wrappers: Mapping[int, ref[Tensor]] = MappingProxyType({})
    """For a fake piece of a graph's input: by storage offset, the first ShardTensor that wraps this memory."""

    # The storage of either.

    routings: Sequence[CachedRouting] = ()
    """For an index, the routings that recent look-ups with it have worked out."""
    results: dict[Hashable, CachedResult] | None = None
    """For offsets or a sparse matrix's indices, what this rank has computed from their values."""


class TensorState:
    """What holds for one tensor that shardwise has made or traced.

    A user's own tensors never get this state, since they must stay loadable without shardwise once pickled.
    """

    deferred: ref[Deferred] | None = None
    """For the input that Dynamo sees in place of a deferred tensor, that tensor."""
    gradient_edge: tuple[Node | None, Tensor] | None = None
    """For a traced tensor, a `grad_fn` that it has had, and a copy whose gradient goes to that node."""
    gradient: Tensor
    """For the placeholder that enters a compiled backward, the gradient that it stands for."""
    padding: Tensor | None = None
    """For what `nn.TransformerEncoder` takes to be a nested tensor, the mask of its padded positions."""
    routing: Routing | None = None
    """For the handle of a look-up, which rows each rank asks of which other."""
    routing_lifetime: int
    """For the same handle, how long the routing may be reused."""


def storage_state(x: Tensor) -> StorageState:
    """Return the state that `x` shares with its aliases. It is made at the first call."""
    return vars(x.untyped_storage()).setdefault(STATE_KEY, StorageState())


def tensor_state(x: Tensor) -> TensorState:
    """Return the state of `x` itself. It is made at the first call."""
    return vars(x).setdefault(STATE_KEY, TensorState())


def peek_tensor_state(x: Tensor) -> TensorState:
    """Return the state of `x` for reading only. It attaches nothing, so `x` may be a user's tensor."""
    return vars(x).get(STATE_KEY) or TensorState()
