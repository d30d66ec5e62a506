"""`examples/pretrained.py`. The slow tests download its default model."""

import re
import runpy
import subprocess

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.integration.test_docs import PRETRAINED, TORCHRUN

pytestmark = pytest.mark.libraries


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(PRETRAINED))


def test_images_as_people_save_them(example, tmp_path):
    from PIL import Image
    from skimage import data as photographs

    def read(image, name, **options):
        image.save(tmp_path / name, **options)
        return example["read_image"](tmp_path / name, 80)

    colour = Image.fromarray(photographs.astronaut()[:40, :60])
    grey = colour.convert("L")
    want, want_grey = read(colour, "colour.png"), read(grey.convert("RGB"), "grey.png")
    assert want.shape == (80, 120, 3) and 0.5 < want.max() <= 1

    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation of a phone that is held upright
    assert_close(read(colour.rotate(90, expand=True), "turned.png", exif=exif), want)
    assert_close(read(colour.convert("RGBA"), "opaque.png"), want)
    assert_close(read(colour.convert("CMYK"), "print.tif"), want)
    assert_close(read(Image.new("RGBA", colour.size), "clear.png"), torch.ones_like(want))
    deep = np.asarray(grey).astype("u2") * 257
    for image, name in [
        (grey, "8.png"),
        (grey.convert("P"), "palette.gif"),
        (Image.fromarray(deep), "16.png"),
        (Image.fromarray(deep.astype(">u2")), "16.tif"),
    ]:
        assert_close(read(image, name), want_grey)
    with pytest.raises(ValueError, match="32-bit"):
        read(grey.convert("F"), "float.tif")


@pytest.mark.parametrize("wrong", ["output", "image gradient", "small"])
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_the_comparison_sees_one_wrong_tensor(example, wrong, factor):
    want = {"output": np.ones(3), "image gradient": np.ones(3), "large": np.ones(3), "small": np.full(3, 0.01)}
    errors = example["relative_errors"](want | {wrong: want[wrong] * factor}, want)
    assert sum(not error < 0.009 for error in errors.values()) == 1


@pytest.mark.parametrize("wrong", [None, "output", "image gradient", "large", "small"])
@pytest.mark.parametrize("factor", [0.8, np.nan])
def test_under_autocast_rounding_passes_and_a_fault_does_not(example, wrong, factor):
    rng, scales = np.random.default_rng(0), {"output": 1, "image gradient": 1, "large": 1, "small": 0.01}
    want = {name: rng.normal(0, scale, 500) for name, scale in scales.items()}
    rounded, got = ({name: x * rng.normal(1, 0.04, 500) for name, x in want.items()} for _ in range(2))
    got |= {wrong: got[wrong] * factor} if wrong else {}
    errors, tolerances = example["relative_errors"](got, want, 1), example["autocast_tolerances"](rounded, want)
    assert example["matches"](errors, tolerances) == (wrong is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "within"),
    [(["--dtype", "float64"], "1e-09"), (["--autocast", "--compile", "aot_eager"], "3 times its own rounding error")],
)
def test_two_ranks_match_one_process(options, within):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node", "2", PRETRAINED, "--size", "230", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "GatherWarning" not in done.stderr, done.stderr
    assert re.findall(r"peak memory, (.*): [1-9]\d* MiB", done.stdout) == ["one process", "rank 0", "rank 1"]
    assert f"matches one process within {within}" in done.stdout
