"""Padding sequences to a batch, overlapping chunks and the CTC loss keep a split sequence split."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import shardwise
from shardwise import ShardTensor
from tests.compare import KINDS, check, split


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", [(0, 0, 0), (None, 0, None), (1, 1, 1), (0, 1, None)])
def test_pad_sequence_stays_split(mesh, kind, dims):
    wholes = [randn(5, 4), randn(11, 4).float().detach().requires_grad_(), randn(0, 4)]
    parts = [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(wholes, dims, strict=True)]
    for options in ({}, {"batch_first": True, "padding_value": -2.0, "padding_side": "left"}):
        with shardwise.no_gather():
            found = check(lambda *rows: pad_sequence(list(rows), **options), wholes, parts)  # noqa: B023
        assert isinstance(found, ShardTensor) and found.is_contiguous()


@pytest.mark.mesh(2)
def test_pad_sequence_compiles(mesh):
    def batch(*rows):
        return pad_sequence(list(rows), batch_first=True) * 2

    wholes = [randn(5, 4), randn(11, 4)]
    compiled = torch.compile(batch, backend="aot_eager", fullgraph=True)
    with shardwise.no_gather():
        assert isinstance(check(batch, wholes, [split(x, mesh, 0) for x in wholes], run=compiled), ShardTensor)


def half_overlapping_chunks(x):
    """As Longformer takes them: chunks of 4 rows, and then half the stride between chunks."""
    x = x.view(x.shape[0], -1, 4, x.shape[2])
    size, stride = list(x.shape), list(x.stride())
    size[1], stride[1] = 2 * size[1] - 1, stride[1] // 2
    return x.as_strided(size, stride)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows_first", [False, True])
def test_overlapping_chunks_are_split_by_chunk(mesh, kind, rows_first):
    x = randn(24, 3, 2) if rows_first else randn(3, 24, 2)
    with shardwise.no_gather():
        found = check(
            lambda x: half_overlapping_chunks(x.transpose(0, 1) if rows_first else x),
            [x],
            [split(x, mesh, 0 if rows_first else 1, kind)],
        )
    assert found.placements[0].dim == 1


@pytest.mark.mesh(2)
def test_zeros_for_about_as_many_chunks_are_split_by_chunk(mesh):
    def with_one_more_chunk(x):
        found = x.new_zeros(2, 16, 64, 129)
        found[:, 1:, :, :3] = x
        return found

    x = torch.arange(2 * 15 * 64 * 3.0).view(2, 15, 64, 3)
    found = shardwise.split(with_one_more_chunk, dim=1)(x)
    assert found.placements[0].dim == 1 and torch.equal(found.full_tensor(), with_one_more_chunk(x))


TARGETS = torch.tensor([[1, 1, 4, 2], [4, 2, -100, -100], [2, 1, 2, 1]])


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [6, 7, 20])  # from 7 on, the classes that no target names are merged
def test_ctc_loss_does_not_gather(mesh, kind, classes):
    x = randn(9, 3, classes)  # not normalised, so that the gradient of every class shows
    flat, frames, lengths = TARGETS[TARGETS >= 0], torch.tensor([9, 7, 3]), torch.tensor([4, 2, 4])

    def losses(x):
        return [
            F.ctc_loss(x, TARGETS, frames, lengths, zero_infinity=True),
            F.ctc_loss(x, flat.int(), (9, 9, 9), (4, 2, 4), blank=3, reduction="none"),
            F.ctc_loss(x, TARGETS, (9, 2, 9), (0, 0, 0), reduction="sum"),
            F.ctc_loss(x[:, 0], TARGETS[0], frames[0], lengths[0], reduction="none"),
        ]

    for dims in (0, 1, 2) if mesh.ndim == 1 else ((0, 1), (2, 0), (None, 0)):
        with shardwise.no_gather():
            found = check(losses, [x], [split(x, mesh, dims, kind)])
        assert not any(isinstance(loss, ShardTensor) for loss in found)


@pytest.mark.mesh(2)
def test_ctc_loss_with_no_alignment_and_with_padding_that_is_not_finite(mesh):
    x = randn(9, 3, 20).detach()
    x[7:, 1] = -torch.inf
    x.requires_grad_()
    check(lambda x: F.ctc_loss(x, TARGETS, (9, 7, 3), (4, 2, 4), reduction="none"), [x], [split(x, mesh, 0)])


@pytest.mark.mesh(2)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
@pytest.mark.parametrize(
    "frames, lengths, message", [((9, 10, 9), (4, 2, 4), "at most 9"), ((9, 9, 9), (4, 2, 5), "at least 5")]
)
def test_ctc_loss_raises_on_all_ranks_for_one_bad_sample(mesh, frames, lengths, message):
    with pytest.raises(RuntimeError, match=message):
        F.ctc_loss(split(torch.zeros(9, 3, 20), mesh, 0), TARGETS, frames, lengths)
