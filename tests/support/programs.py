"""Lookup of the external executables that some tests require."""

import os
import shutil
from glob import glob

import pytest


def require_program(name):
    """Return the path of the executable `name`. If it is missing, skip the test, or fail it in CI."""
    # Debian installs the PostgreSQL executables outside PATH.
    path = shutil.which(name) or max(glob(f"/usr/lib/postgresql/*/bin/{name}"), default=None)
    return path or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
