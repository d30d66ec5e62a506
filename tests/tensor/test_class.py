"""The classes declare their own methods, and shardwise's state stays out of what users store."""

import pickle

import pytest
import torch

from shardwise import ShardTensor
from shardwise._tensor.core import IMPL
from shardwise._tensor.deferred import Deferred
from shardwise._torch.state import peek_tensor_state, storage_state


def test_importing_shardwise_supplies_every_implementation():
    assert set(vars(IMPL)) == set(type(IMPL).__annotations__)


@pytest.mark.parametrize(("cls", "home"), [(ShardTensor, "core.py"), (Deferred, "deferred.py")])
def test_no_other_module_adds_a_method(cls, home):
    functions = [getattr(value, "__func__", getattr(value, "fget", value)) for value in vars(cls).values()]
    files = {
        function.__code__.co_filename.rpartition("/")[2] for function in functions if hasattr(function, "__code__")
    }
    assert files == {home, "subclasses.py"}  # which has the factories that both classes call


def test_aliases_share_a_state_that_is_not_pickled():
    x = torch.arange(6.0)
    storage_state(x).is_address_exposed = True
    assert storage_state(x[2:]).is_address_exposed and not storage_state(x.clone()).is_address_exposed
    assert peek_tensor_state(x).padding is None
    assert b"shardwise" not in pickle.dumps(x)
