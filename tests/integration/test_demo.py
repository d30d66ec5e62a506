import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from shardwise.__main__ import _main as main
from shardwise._demo import run as demo
from shardwise._demo.field import open_field

SHAPE = (2, 6, 7, 3)


def counts():
    return np.random.default_rng(0).integers(0, 100, SHAPE)


def saved(folder, values):
    np.save(folder / "field.npy", values)
    return folder / "field.npy"


def error_for(path, capsys):
    assert main(["demo", str(path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(path) in line
    return line


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.zeros((6, 7, 3)), "4 dims"),
        (np.zeros((2, 3, 7, 3)), "4 time steps"),
        (np.zeros((2, 6, 0, 3)), "no values"),
        (np.zeros(SHAPE, dtype=complex), "real numbers"),
        (np.zeros(SHAPE, dtype=object), ".npy file of numbers"),
        (np.where(counts() == counts().max(), np.nan, 0), "NaN or infinite"),
        (np.full(SHAPE, -np.inf), "NaN or infinite"),
    ],
)
def test_an_unusable_array_is_a_one_line_error(values, expected, tmp_path, capsys):
    assert expected in error_for(saved(tmp_path, values), capsys)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"1,2,3\n4,5,6\n", lambda whole: whole[:-8]])
def test_a_file_that_is_no_npy_is_a_one_line_error(damage, tmp_path, capsys):
    path = saved(tmp_path, counts())
    path.write_bytes(damage(path.read_bytes()))
    assert "not a whole .npy file" in error_for(path, capsys)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "required: command"), (["train"], "invalid choice"), (["demo", "--steps", "0"], "at least 1")],
)
def test_a_bad_command_line_shows_the_usage(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    printed = capsys.readouterr().err
    assert printed.startswith("usage: python -m shardwise") and expected in printed


def test_make_demo_runs_the_same_command():
    command = ["make", "--dry-run", "--no-print-directory", "demo", "FIELD=my field.npy", "ARGS=--steps 3", "TORCH=9.9"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert '"torch==9.9"' in printed
    assert printed.splitlines()[-1] == '.venv-9.9/bin/python -m shardwise demo "my field.npy" --steps 3'


def test_a_missing_file_is_a_one_line_error(tmp_path, capsys):
    assert "No such file" in error_for(tmp_path / "absent.npy", capsys)


@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        lambda values: values.astype(">f4"),
        lambda values: values.astype(np.float16),
        lambda values: values.astype(np.uint8),
        lambda values: values * 1e300,
        lambda values: values + 1e9,
    ],
)
def test_slices_are_normalised_however_the_field_is_stored(store, tmp_path):
    values = counts()
    want = (values - values.mean(axis=(0, 1, 2))) / values.std(axis=(0, 1, 2))
    got = open_field(saved(tmp_path, store(values))).read(2, 5)
    torch.testing.assert_close(got, torch.from_numpy(want[:, 2:5]).float())


@pytest.mark.parametrize("value", [0, 7.3])
def test_a_constant_channel_reads_as_zero(value, tmp_path):
    assert not open_field(saved(tmp_path, np.full(SHAPE, value))).read(0, 6).any()


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_loss_that_differs_on_one_rank_fails_the_demo(wrong, monkeypatch, capsys):
    monkeypatch.setattr(demo, "train_whole", lambda *_: [1.0])
    monkeypatch.setattr(demo.RankPool, "run", lambda *_, timeout: [[(1.0, 0.0)], [(wrong, 0.0)]])
    assert main(["demo", "--steps", "1"]) == 1
    assert "step 1: rank 1" in capsys.readouterr().err


@pytest.mark.slow
def test_training_on_a_users_field_matches_one_process(tmp_path):
    path = saved(tmp_path, np.asfortranarray(counts().astype(">f8")))
    command = [sys.executable, "-m", "shardwise", "demo", path, "--steps", "4"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0 and not run.stderr, run.stdout + run.stderr

    rows = [line.split() for line in run.stdout.splitlines() if line[:4].strip().isdigit()]
    split, whole = ([float(row[column]) for row in rows] for column in (1, 2))
    assert len(rows) == 4
    assert split == pytest.approx(whole, rel=1e-4)
    assert split[-1] < split[0]
