"""Hand-written paddings that have a rule with `pads=True`, and those of HEALPix that have a row in a table."""

import sys
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError
from tests.compare import KINDS, check, split
from tests.traffic import traffic

FOLDED = "_ channels _ _"


def pad_faces(x, p):
    """Three square faces in a ring, folded into the batch. The rims are turned, negated, averaged or zero."""
    faces, padded = x.unflatten(0, (-1, 3)).unbind(1), []
    for i, face in enumerate(faces):
        above, below = faces[i - 1].rot90(1, (-2, -1)), faces[(i + 1) % 3].flip(-1)
        corner = torch.zeros_like(face)[..., :p, :p]
        corner[..., -1, -1] = 0.5 * above[..., -1, 0] + below[..., 0, -1] / 2
        left = torch.cat([corner, -below[..., -p:], (face - above)[..., :p, :p]], -2)
        right = F.pad(above.roll(2, -2)[..., :p], (0, 0, p, p))
        padded.append(torch.cat([left, torch.cat([above[..., -p:, :], face, below[..., :p, :]], -2), right], -1))
    return torch.stack(padded, 1).flatten(0, 1)


class Periodic(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def forward(self, x):
        return torch.cat([x[..., -self.rows[0] :], x, x[..., : self.rows[1]]], -1)


def give_rules():
    shardwise.rule(pad_faces, FOLDED, pads=True)
    shardwise.rule(Periodic, "... _", pads=True)


def field(*shape, dtype=torch.float64):
    torch.manual_seed(0)
    return torch.randn(shape).to(dtype).requires_grad_()


def unfolded(x, p):
    return pad_faces(x.flatten(0, 1), p)


@pytest.mark.mesh(2, 3, (2, 2))
def test_padding_in_every_layout(mesh):
    give_rules()
    x, faces = field(6, 2, 5, 5), field(2, 3, 2, 5, 5)
    for kind in KINDS:
        for dims in (0, 1, 2, 3) if mesh.ndim == 1 else (2, (0, 2), (3, 2), (1, 3), (None, 0)):
            check(lambda x: pad_faces(x, 2), [x], [split(x, mesh, dims, kind)])
        check(lambda x: unfolded(x, 1), [faces], [split(faces, mesh, 1, kind)])


@pytest.mark.mesh(2, 5)
@pytest.mark.parametrize("dim", [0, 2])
def test_each_pass_is_one_exchange_of_rims(mesh, dim):
    give_rules()
    x = field(3, 2, 40, 40)
    part = check(lambda x: pad_faces(x, 1), [x], [split(x, mesh, dim, "chunk")]).detach()
    leaf, gradient = split(x, mesh, dim, "chunk"), torch.ones_like(part)
    with traffic() as seen:
        pad_faces(leaf, 1).backward(gradient)
    assert seen.count == 2 or (mesh.size() == 5 and seen.count < 2)  # pairwise, a rank may have nothing to send
    assert seen.sent <= 2 * 3 * 2 * 4 * 41 * x.itemsize


@pytest.mark.mesh(2)
def test_whole_samples_on_each_rank_send_nothing(mesh):
    give_rules()
    leaf = split(field(6, 2, 4, 4), mesh, 0, "chunk")
    with traffic() as seen:
        y = pad_faces(leaf, 1)
        y.backward(torch.ones_like(y))
    assert seen.count == 0


@pytest.mark.mesh(2, 3)
def test_padding_before_a_convolution(mesh):
    """The pieces are thick enough to get room for the convolution's halo."""
    give_rules()
    x = field(3, 2, 12, 12)
    conv = nn.Conv2d(2, 2, 3, dtype=x.dtype)

    def penalised(conv, x):
        y = conv(pad_faces(x, 1))
        return y, torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    def recomputed(conv, x):
        return checkpoint(lambda x: conv(pad_faces(x, 1)).sin(), x, use_reentrant=False)

    for dim in (0, 2, 3):
        check(lambda conv, x: F.avg_pool2d(conv(pad_faces(x, 1)), 2), [x], [split(x, mesh, dim, "chunk")], conv)
        check(recomputed, [x], [split(x, mesh, dim, "chunk")], conv)
        check(penalised, [x], [split(x, mesh, dim, "chunk")], conv)


@pytest.mark.mesh(2)
def test_dtypes_and_channels_last(mesh):
    give_rules()
    for dtype in (torch.bfloat16, torch.complex64):
        x = field(3, 4, 6, 6, dtype=dtype)
        check(
            lambda x: pad_faces(x, 1),
            [x],
            [split(x, mesh, 2)],
            **({"atol": 0.04, "rtol": 0.016} if dtype.itemsize == 2 else {}),
        )
        with torch.autocast("cpu", dtype=torch.bfloat16):
            assert_close(pad_faces(split(x, mesh, 2), 1).full_tensor(), pad_faces(x, 1), atol=0, rtol=0)
    periodic, x = Periodic([1, 2]), field(3, 4, 6, 6).detach()
    for dtype in (torch.float32, torch.int64, torch.bool):
        whole, part = (t.to(dtype).relu() if dtype is not torch.bool else t > 0 for t in (x, split(x, mesh, 3)))
        want, got = (periodic(t.contiguous(memory_format=torch.channels_last)) for t in (whole, part))
        assert_close(got.full_tensor(), want, check_stride=True)


@pytest.mark.mesh(2)
def test_changed_attributes_count(mesh):
    give_rules()
    periodic, x = Periodic([1, 1]), field(2, 7)
    for periodic.rows[0] in (1, 3):
        check(periodic, [x], [split(x, mesh, 1)])


@pytest.mark.mesh(3)
def test_compiled_padding(mesh):
    give_rules()
    periodic = Periodic([1, 2])

    def model(x):
        return periodic(pad_faces(x.sin(), 1).contiguous(memory_format=torch.channels_last)).cos()

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for size, dim, kind in ((9, 2, "ragged"), (12, 2, "chunk"), (6, 0, "empty")):
        x = field(3, 2, size, size)
        check(model, [x], [split(x, mesh, dim, kind)], run=compiled)
    leaf = split(x, mesh, 0, "empty")
    with traffic() as seen:
        compiled(leaf.clone())
    assert seen.count == 1


TABLE = torch.tensor([3, 0])


class Weighted(nn.Linear):
    def forward(self, x):
        return torch.cat([x, x[:, :1] * self.bias], 1)


@pytest.mark.mesh(2)
def test_what_is_no_padding_is_refused(mesh):
    cases = {
        "aten.sin": lambda x: torch.cat([x, x[:, :1].sin()], 1),
        "aten.add": lambda x: torch.cat([x, x[:, :1] + 1], 1),
        "aten.constant_pad_nd": lambda x: F.pad(x, (1, 1), value=2.0),
        "aten.detach": lambda x: torch.cat([x, x[:, :1].detach()], 1),
        "aten.randint": lambda x: torch.cat([x, x[:, torch.randint(4, (1,))]], 1),
        "not its input": lambda x: torch.cat([x, x[:, TABLE]], 1),
        "writes to its input": lambda x: torch.cat([x.neg_(), x[:, :1]], 1),
        "does not have its input": lambda x: torch.cat([x.flip(1), x[:, :1]], 1),
        "has a label": lambda x: torch.cat([x, x[:1]], 0),
        "one tensor": lambda x: (x, x),
        "weights or buffers": Weighted(1, 1),
    }
    for reason, function in cases.items():
        shardwise.rule(type(function) if isinstance(function, nn.Module) else function, "rows _", pads=True)
        with pytest.raises(ShardError, match=f"pads=True, but on an input of shape .2, 4. it .*{reason}"):
            function(split(torch.ones(2, 4), mesh, 1))
    with pytest.raises(ShardError, match="Give `_` to the dims"):
        shardwise.rule(pad_faces, "a b c d", pads=True)


@pytest.mark.mesh(2)
def test_a_label_on_a_dim_whose_rows_are_not_padded_alike_is_refused(mesh):
    """None of these shows on an input with one row in that dim."""

    def with_negated_wind(x):
        border = x[:, :1].clone()
        border[4:6] *= -1
        return torch.cat([x, border], 1)

    x = field(7, 4)
    for function in (
        with_negated_wind,
        lambda x: torch.cat([x, x[:, :1].flip(-2)], 1),
        lambda x: torch.cat([x, x[:, :1].roll(1, 0)], 1),
        lambda x: torch.cat([x, x[:, :2].roll(1)], 1),
        lambda x: torch.cat([x, x[:1, :1].expand(len(x), 1)], 1),
        lambda x: torch.cat([x, x[torch.arange(len(x)) // 2, :1]], 1),
    ):
        shardwise.rule(function, "rows _", pads=True)
        with pytest.raises(ShardError, match="along dim 0, which has a label"):
            function(split(x, mesh, 1))
        shardwise.rule(function, "_ _", pads=True)
        check(function, [x], [split(x, mesh, 1)])


EARTH2GRID = """
import torch
from tests.kernels.test_paddings import pad_faces

def python_legacy(x, padding):
    torch.zeros(1, 1, 1)
    return pad_faces.__wrapped__(x.flatten(0, 1), padding).unflatten(0, (-1, 3))

def pad(x, padding):
    return python_legacy(torch.as_tensor(x.tolist(), dtype=x.dtype), padding)
"""


@pytest.mark.mesh(2)
def test_earth2grid_pads_as_its_version_in_torch_does(mesh, tmp_path):
    """A package with earth2grid's names, whose `pad` needs whole tensors, as a CUDA kernel does."""
    give_rules()
    folder = tmp_path / str(mesh.get_rank())
    (folder / "earth2grid/healpix").mkdir(parents=True)
    (folder / "earth2grid/healpix/_padding.py").write_text(EARTH2GRID)
    with patch.object(sys, "path", [str(folder), *sys.path]):
        pad = import_module("earth2grid.healpix._padding").pad
    try:
        for x in (field(2, 3, 2, 4, 4), field(2, 3, 4, 4)):
            part = split(x, mesh, -2)
            with traffic() as seen:
                y = pad(part, 1)
            assert seen.count == 1
            assert_close(y.full_tensor(), pad(x, 1))
    finally:
        for name in ("earth2grid", "earth2grid.healpix", "earth2grid.healpix._padding"):
            del sys.modules[name]


@pytest.mark.libraries
@pytest.mark.slow
@pytest.mark.mesh(2, 3)
def test_physicsnemo_pads_with_one_exchange(mesh):
    from physicsnemo.nn.module import hpx

    x = field(2, 12, 3, 8, 8)
    for rows, channels_last in ((1, False), (3, True), (8, False)):
        model = nn.Sequential(hpx.HEALPixFoldFaces(channels_last), hpx.HEALPixPadding(rows, channels_last))
        for dim, kind in ((1, "chunk"), (1, "empty"), (3, "ragged"), (3, "empty"), (4, "chunk")):
            part = split(x, mesh, dim, kind)
            assert check(model, [x], [part]).stride() == model(x).stride()
            with traffic() as seen:
                model(part)
            assert seen.count == 1 or (kind == "empty" and mesh.size() == 2)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for dim in (1, 3):
        check(model, [x], [split(x, mesh, dim)], run=compiled)


@pytest.mark.libraries
@pytest.mark.mesh(3)
@pytest.mark.parametrize(("dim", "channels_last"), [(-2, False), (1, False), (-2, True)])
def test_dlwp_healpix(mesh, dim, channels_last):
    from benchmarks.science_padding import dlwp_healpix

    found = []
    for is_split in (False, True):
        torch.manual_seed(0)
        model, inputs = dlwp_healpix(True, channels_last)
        model = shardwise.split(model, dim, mesh) if is_split else model
        with shardwise.no_gather(), traffic() as seen:
            loss = model(inputs).square().mean()
            loss.backward()
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
            in_half = shardwise.full(model(inputs))
        found.append(([loss, *(weight.grad for weight in model.parameters())], in_half))
    assert_close(found[1][0], found[0][0], atol=1e-5, rtol=1e-4)
    assert_close(found[1][1], found[0][1], atol=0.02, rtol=0.02)
    assert seen.count <= (50 if dim == 1 else 110)  # 24 paddings in each pass, and by rows as many convolutions
