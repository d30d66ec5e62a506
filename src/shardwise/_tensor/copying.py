"""The body of `copy.deepcopy`. As for plain tensors, the deep copies of aliases are aliases of each other."""

import copy
from typing import Any

import torch
from torch import Tensor

from shardwise._refusal import refusal
from shardwise._tensor.core import IMPL, ShardTensor, bare_wrapper, make_alias_of, user_attributes, wrap
from shardwise._tensor.materialized import MaterializedSource, MaterializedView
from shardwise._tensor.spec import Spec
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import allowing_data_ptr, share_storage, storage_id


def deep_copy(x: ShardTensor, memo: dict[Any, Any]) -> ShardTensor:
    if not x.is_leaf:
        raise refusal(f"Only leaves of the autograd graph can be deep-copied, not {x!r}. Detach it first.")
    if id(x) in memo:
        return memo[id(x)]
    # Torch gives the copy of a parameter, or of a tensor with a lazy sign, memory of its own.
    if isinstance(x, torch.nn.Parameter) or x.is_conj() or x.is_neg() or x.is_meta or x._spec.traced:
        duplicate = _clone(x)
    else:
        duplicate = memo.setdefault((__name__, storage_id(x)), _Copies()).add(x, memo)
    memo[id(x)] = duplicate.requires_grad_(x.requires_grad)
    if not isinstance(x, torch.nn.Parameter):  # torch leaves out a parameter's gradient
        duplicate.grad = copy.deepcopy(x.grad, memo)
    vars(duplicate).update(copy.deepcopy(user_attributes(x), memo))
    return duplicate


def _clone(x: ShardTensor) -> ShardTensor:
    return wrap(x._spec.conform(x._local.clone()), x._spec.dense)


class _Copies:
    """What one `deepcopy` has made of the aliases of one tensor."""

    def __init__(self) -> None:
        self._originals: list[ShardTensor] = []
        self._alone: ShardTensor | None = None
        self._owner: ShardTensor | None = None
        """The first copy, whose storage the others share."""
        self._materialized_views: dict[MaterializedView, MaterializedView] = {}

    def add(self, x: ShardTensor, memo: dict[Any, Any]) -> ShardTensor:
        """Copy one more alias."""
        self._originals.append(x)
        if len(self._originals) == 1 and x._materialized is not None:
            # Alone, a view across cuts needs no base to keep in step with, and becomes an ordinary tensor.
            self._alone = _clone(x)
            return self._alone
        if self._alone is not None:
            with torch.no_grad():
                make_alias_of(self._alone, self._alias(self._originals[0], memo))
            self._alone = None
        return self._alias(x, memo)

    def _alias(self, x: ShardTensor, memo: dict[Any, Any]) -> ShardTensor:
        local, chain = x._local, x._materialized.chain if x._materialized else ()
        return self._wrapped(x._spec, local, chain, memo)

    def _wrapped(
        self, spec: Spec, local: Tensor, chain: tuple[MaterializedView, ...], memo: dict[Any, Any]
    ) -> ShardTensor:
        """A ShardTensor around the copy of `local`, which is part of the first view in `chain`, if that has any."""
        duplicate, local = bare_wrapper(spec, local.device), _copied(local, memo)
        if self._owner is None:
            self._owner = duplicate
            storage_state(duplicate).has_plain_alias = True  # the piece may be among what is copied
        else:
            with allowing_data_ptr(self._owner):
                share_storage(duplicate, self._owner)
        if not chain:
            duplicate._local = local
            return duplicate
        materialized = chain[0]
        if materialized not in self._materialized_views:
            base = self._wrapped(materialized.base_spec, materialized.base_local, chain[1:], memo)
            self._materialized_views[materialized] = materialized.copied(base, _copied(materialized.local, memo))
        duplicate._materialized = self._materialized_views[materialized]
        duplicate._source = MaterializedSource(duplicate._materialized, local)
        return duplicate


def _copied(local: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Deep-copy a piece. Torch copies each storage once, and `detach` leaves out what a compilation has attached."""
    return copy.deepcopy(local.detach(), memo)


IMPL.deep_copy = deep_copy
