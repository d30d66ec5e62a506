"""A warning names where a whole tensor came from, comes once for each cause, and has a remedy that works."""

import copy
import re
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise import ScalingWarning, ShardError
from shardwise._comm import call_log
from shardwise._dispatch import scaling
from tests.large import large_from, warned

LENGTH = 256


class Layer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("pairs", torch.rand(2 * LENGTH, LENGTH))
        self.register_buffer("rows", torch.rand(LENGTH, 8))
        self.kept = torch.rand(8, LENGTH)
        self.table = nn.Parameter(torch.rand(LENGTH, 8))

    def forward(self, x):
        return self.how(self, x)


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layers = nn.ModuleList(Layer(how) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def at_two_lines(self, x):
    x = x + self.rows
    return x * self.rows.cos()


def slice_of_buffer(self, x):
    return x * (x[:, :1] * 0 + self.pairs[:LENGTH])[:, :8]


def without_a_rule_for_rows(self, x):
    return x + (self.rows[:, :1] * self.rows[:, 0]).softmax(0).mean(1, True)


def made_without_a_rule_for_rows(self, x):
    i = torch.arange(LENGTH)
    return x + (i[:, None, None] * i[:8, None] / (1 + i)).softmax(0).sum(2)


def by_its_code(model, message):
    (code,) = re.findall(r"`(model\.layers\[0\].*?)`", message)
    assert "likewise in the 1 other" in message
    for i in range(2):
        exec(code.replace("[0]", f"[{i}]"), {"model": model, "shardwise": shardwise, "torch": torch})
    return 0


def by_wrapping(model, message):
    assert re.search("Wrap the model .*with shardwise.split", message)
    shardwise.split(model, 0)
    return 0


def by_another_dim(model, message):
    assert "split another dim" in message.lower()
    return 1


CASES = {
    "buffer": (lambda self, x: x + self.rows, False, "It is the buffer `layers[0].rows` of Model", by_its_code),
    "attribute": (lambda self, x: x + self.kept.T, False, "It is the attribute `layers[0].kept`", by_its_code),
    "two lines": (at_two_lines, False, "the buffer `layers[0].rows`", by_its_code),
    "weight": (lambda self, x: x + self.table.exp(), False, "computed from the weight `layers[0].table`", by_wrapping),
    "result": (
        lambda self, x: x + (x.repeat(1, 16).T @ x.repeat(1, 16)).mean(),
        False,
        "a result",
        by_wrapping,
    ),
    "slice": (slice_of_buffer, True, "It is the buffer `layers[0].pairs`", by_its_code),
    "deferred": (without_a_rule_for_rows, True, "computed from the buffer `layers[0].rows`", by_its_code),
    "deferred weight": (
        lambda self, x: x + (self.table[:, :1] * self.table[:, 0]).softmax(0).mean(1, True),
        True,
        "computed from the weight `layers[0].table`",
        by_its_code,
    ),
    "alone": (lambda self, x: x + (x[:100] @ self.kept).mean(), False, "on one rank alone", by_wrapping),
    "made": (made_without_a_rule_for_rows, True, "aten.softmax.int cannot compute those rows", by_another_dim),
}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("case", CASES)
def test_one_warning_whose_remedy_works(mesh, case):
    how, wrapped, words, remedy = CASES[case]
    shardwise.init()
    torch.manual_seed(0)
    plain, x = Model(how), torch.rand(LENGTH, 8)
    model = shardwise.split(copy.deepcopy(plain), 0) if wrapped else copy.deepcopy(plain)
    with large_from(x.nbytes):
        with warned() as seen:
            for _ in range(2):
                model(shardwise.shard(x, 0))
        seen = [w for w in seen if w.category is ScalingWarning]
        assert [w.filename for w in seen] == [__file__] and words in str(seen[0].message)
        with shardwise.no_gather(strict=True), pytest.raises(ShardError, match=re.escape(words)):
            model(shardwise.shard(x, 0))
        dim = remedy(model, str(seen[0].message))
        with warned() as seen:
            assert_close(model(shardwise.shard(x, dim)).full_tensor(), plain(x), rtol=1e-4, atol=1e-4)
        assert not [w.message for w in seen if w.category is ScalingWarning]


@pytest.mark.mesh(2)
def test_a_table_that_is_small_beside_the_activations_gives_none_in_a_split_model(mesh):
    def how(self, x):
        return x + self.rows + (self.rows * 2).softmax(0)

    model, x = shardwise.split(Model(how), 0, mesh), torch.rand(LENGTH, 8)
    with large_from(x.nbytes), shardwise.no_gather(strict=True):
        model(x * 0)


@pytest.mark.mesh(2)
def test_plain_code_on_one_rank_gives_none(mesh):
    def step(x):
        if mesh.get_rank() == 0:
            i = torch.arange(LENGTH)
            (i[:, None] - i).float().softmax(0).sum().item()
        return x.sum()

    with large_from(1024), shardwise.no_gather(strict=True):
        assert shardwise.split(step, 0, mesh)(torch.ones(LENGTH, 8)) == LENGTH * 8


@pytest.mark.mesh(2)
@pytest.mark.parametrize("split_labels", [False, True])
def test_a_loss_outside_the_model_is_told_to_split_too(mesh, split_labels):
    def loss(y, labels):
        return (y * torch.zeros(y.shape).scatter_(1, labels, 1.0)).sum()

    x, labels = torch.rand(LENGTH, 8), torch.arange(LENGTH)[:, None] % 8
    want, given = loss(x.exp(), labels), shardwise.shard(labels, 0, mesh) if split_labels else labels
    with large_from(labels.nbytes):
        y = shardwise.split(lambda x: x.exp(), 0, mesh)(x)
        with warned() as seen:
            loss(y, given)
        assert len(seen) == 1 and re.search("the loss that makes .* with shardwise.split", str(seen[0].message))
        with shardwise.no_gather(strict=True):
            assert_close(shardwise.split(loss, 0, mesh)(y, given), want)


@pytest.mark.mesh(2)
def test_a_learned_table_that_enters_a_compiled_block_is_told_to_be_compiled_too(mesh):
    def block(x, table):
        return x * table

    def step(x, block):
        return block(x, torch.arange(LENGTH)[:, None] / scales)

    scales = torch.arange(1.0, 9).requires_grad_()  # without a gradient, a block gets only its rows
    x, options = torch.rand(LENGTH, 8), {"backend": "aot_eager", "fullgraph": True}
    with large_from(x.nbytes):
        with warned() as seen:
            shardwise.split(step, 0, mesh)(x, torch.compile(block, **options))
        assert ["Compile the code that makes it too" in str(w.message) for w in seen] == [True]
        with shardwise.no_gather(strict=True):
            found = torch.compile(shardwise.split(step, 0, mesh), **options)(x, block)
    assert_close(found.full_tensor(), step(x, block))


class Scan(nn.Module):
    def forward(self, x):
        state = 0
        for t in range(len(x)):
            state = state / 2 + x[t]
        return state


@pytest.mark.mesh(2)
def test_a_loop_along_the_split_dim_warns_once_and_many_steps_do_not(mesh):
    x, scan = torch.ones(200, 2), Scan()
    with (
        patch.object(scaling, "LOOP_COLLECTIVES", 50),
        patch.multiple(call_log, REVIEWED=16),
        patch.object(scaling, "REVIEWED", 16),
    ):
        for run in (scan, shardwise.split(scan.forward, 0, mesh)):
            with warned() as seen:
                run(shardwise.shard(x, 0, mesh))
            (warning,) = seen
            assert (warning.filename, warning.lineno) == (__file__, Scan.forward.__code__.co_firstlineno + 3)
            assert "collectives in one call" in str(warning.message)
        with shardwise.no_gather(strict=True):
            with pytest.raises(ShardError, match="split another dim"):
                scan(shardwise.shard(x, 0, mesh))
            assert_close(scan(shardwise.shard(x, 1, mesh)).full_tensor(), scan(x))
            short = shardwise.shard(x[:4], 0, mesh)
            for _ in range(50):
                scan(short)
