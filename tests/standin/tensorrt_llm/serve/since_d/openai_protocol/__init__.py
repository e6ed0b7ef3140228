"""A package that finds its old names on first use, so none of them is in its source or, at first, its `vars`."""

import importlib

_SUBMODULES = ("chat", "common", "completions", "disagg", "responses")


def __getattr__(name):
    for submodule in () if name.startswith("_") or name in _SUBMODULES else _SUBMODULES:
        if found := getattr(importlib.import_module(f"{__name__}.{submodule}"), name, None):
            return found
    raise AttributeError(name)
