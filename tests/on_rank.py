"""What a rank does round the body of a test marked `mesh`."""

import ast
import functools
import pickle
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

import pytest
import torch
from _pytest.assertion.rewrite import rewrite_asserts

from shardwise._comm.watchdog import running_watchdog
from shardwise.testing._worker import without_tf32
from tests.helpers import state
from tests.helpers.ranks import rank_mesh

TESTS = Path(__file__).parent


class RewritingLoader(SourceFileLoader):
    def get_code(self, fullname):
        # Bytecode caches are bypassed, since they hold code that was not rewritten.
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


class RewritingFinder:
    """Makes failed asserts under tests/ show their values. Pytest's own hook needs a session."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if not name.rpartition(".")[2].startswith("test_"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None or not Path(spec.origin).is_relative_to(TESTS):
            return None
        spec.loader = RewritingLoader(name, spec.origin)
        return spec


@functools.cache
def rewrite_test_modules():
    sys.meta_path.insert(0, RewritingFinder)


def run_test(test, shape):
    """Gives the test's verdict, and the state in which it has left the ranks' check of each other."""
    verdict, check = _verdict(test, shape), running_watchdog()
    logs = {name: log.hash for name, log in check.logs.items()} if check else {}
    return verdict, bool(check and check.poll()), logs


def _verdict(test, shape):
    """Return None if the test passed, else ("skip" or "xfail", reason). A failure is raised."""
    rewrite_test_modules()
    mesh = rank_mesh(shape)
    body, arguments = pickle.loads(test)
    state.reset(static_first=False)
    if mesh.device_type != "cpu":
        torch.set_default_device(mesh.device_type)
        without_tf32()
    if "mesh" in arguments:
        arguments["mesh"] = mesh
    try:
        body(**arguments)
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except pytest.xfail.Exception as expected:
        return "xfail", expected.msg
    return None
