"""Importing the Python of kernel libraries that need CUDA, which `make test` installs beside the venv's packages."""

import os
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

FOLDER = Path(sys.prefix, "kernels")


def load(name, extensions=None):
    """The module `name`, with Triton's interpreter on. `extensions` replaces compiled modules, by name."""
    os.environ["TRITON_INTERPRET"] = "1"
    sys.modules.update(extensions or {})
    with patch.object(sys, "path", [*sys.path, str(FOLDER)]):
        return import_module(name)
