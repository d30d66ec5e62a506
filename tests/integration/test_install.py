"""Shardwise as users install it: outside the checkout, beside its declared dependencies and nothing else."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere, since a build writes into the folder that it builds."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit --no-verify --message=test", "clean -dfx"):
        run(*git, *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def distributions_for(requirements, extras=()):
    for wanted in map(Requirement, requirements):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (found := metadata.distribution(wanted.name))
            yield from distributions_for(found.requires or (), wanted.extras)


def python_with(source, folder):
    """That of a new venv with `source` installed. The dependencies are links to ours, as torch is large."""
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    for found in {found.name: found for found in distributions_for(PROJECT["dependencies"])}.values():
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__", *os.listdir(packages)}:
            (packages / name).symlink_to(found.locate_file(name))
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *OFFLINE, source, cwd=folder)
    return python


def check_installed(python, folder):
    script = "import shardwise.__main__, shardwise._graph.descriptors as d, importlib.util as u"
    script += "; print(shardwise.__file__, u.find_spec('pytest'), d.source_digest(), sep='\\n')"
    file, pytest_spec, digest = run(python, "-c", script, cwd=folder).splitlines()
    assert Path(file).resolve().is_relative_to((folder / "venv").resolve())
    assert pytest_spec == "None"
    # The digest that keeps stale compiled code out is of the source files, so it must find them.
    assert not hashlib.sha256(b"").hexdigest().startswith(digest)


def test_the_wheel_holds_the_package_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.startswith(f"shardwise-{PROJECT['version']}.dist-")}
    assert names == set(run("git", "ls-files", cwd=repository / "src").split())
    assert {"shardwise/py.typed", "shardwise/__main__.py"} <= names
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.slow
def test_the_wheel_needs_only_its_declared_dependencies(wheel, tmp_path):
    check_installed(python_with(wheel, tmp_path), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_demo_trains(source, wheel, repository, tmp_path):
    python = python_with(wheel if source == "wheel" else f"git+{repository.as_uri()}", tmp_path)
    check_installed(python, tmp_path)
    np.save(tmp_path / "field.npy", np.random.default_rng(0).normal(size=(2, 6, 7, 3)))
    printed = run(python, "-m", "shardwise", "demo", "field.npy", "--steps", "2", cwd=tmp_path)
    assert "The losses match one process's" in printed
