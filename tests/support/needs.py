"""Tests that need more than `scripts/test` installs are skipped, except under `scripts/test --all`."""

import importlib.util
import os
import shutil

import pytest


def needs(*, modules=(), programs=(), paths=()):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    missing += [name for name in programs if not shutil.which(name)]
    missing += [path.name for path in paths if not path.exists()]
    skip = bool(missing) and not os.environ.get("TESTS_NEED_ALL")
    return pytest.mark.skipif(skip, reason=f"needs {', '.join(missing)}; see scripts/test --all")
