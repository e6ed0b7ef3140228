"""Reads and changes the arguments of upstream's LLM.

A section, such as kv_cache_config, is an object or a dictionary.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base.speculation import setting

SPECULATION, KV_CACHE = "speculative_config", "kv_cache_config"
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")


class OptionChange(NamedTuple):
    option: str  # a name, or a section and a name with a dot between
    value: Any  # None takes a whole section out
    reason: str

    def __str__(self) -> str:
        return f"{self.option} is set to {str(self.value).lower()}, because {self.reason}."


def number(holder: Any, name: str, default: float) -> float:
    """Reads a numeric setting, which the YAML may have quoted.

    A value that is not a number becomes NaN, which fails every comparison. Upstream will refuse that value later.
    """
    try:
        return default if (value := setting(holder, name)) is None else float(value)
    except (TypeError, ValueError):
        return math.nan


def count_ranks(engine_settings: Any) -> int:
    sizes = (str(setting(engine_settings, name)) for name in _PARALLELISM)
    return math.prod(int(size) for size in sizes if size.isdecimal())


def may_reuse_blocks(engine_settings: Any) -> bool:
    """Whether the engine may reuse KV cache blocks. Upstream reuses them unless enable_block_reuse is false."""
    return setting(setting(engine_settings, KV_CACHE), "enable_block_reuse") is not False


def is_given(section: Any, name: str) -> bool:
    return name in (section if isinstance(section, Mapping) else getattr(section, "model_fields_set", ()))


def make_change(engine_settings: dict[str, Any], change: OptionChange) -> None:
    """Applies the change to `engine_settings`.

    A section is copied before it is changed, as it may be the caller's own.
    """
    name, _, key = change.option.partition(".")
    if not key:
        del engine_settings[name]
    elif isinstance(section := engine_settings.get(name, {}), Mapping):
        engine_settings[name] = {**section, key: change.value}
    elif hasattr(section, key):  # upstream refuses any other value for a section
        engine_settings[name] = copy.copy(section)
        setattr(engine_settings[name], key, change.value)
