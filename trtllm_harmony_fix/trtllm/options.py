"""What TensorRT-LLM's own classes say about its flags and options."""

import traceback
import typing
from collections.abc import Iterator
from typing import Any

import pydantic

from ..launch.option_mistakes import KnownOptions, OptionPath
from ..launch.yaml_file import MAX_DEPTH
from .lookup import Upstream, locate


def known_options() -> KnownOptions:
    upstream = Upstream()
    flags = [flag for parameter in getattr(upstream.serve_command, "params", ()) for flag in parameter.opts]
    return KnownOptions(list(dict.fromkeys(_paths(upstream.options_class, ()))), flags)


def option_names() -> frozenset[str]:
    """The names of all of TensorRT-LLM's options, each with its section, as in `kv_cache_config.max_tokens`."""
    return frozenset(map(".".join, _paths(Upstream().options_class, ())))


def raised_after_validation(error: BaseException) -> bool:
    """Whether the error was raised after TensorRT-LLM had accepted its options.

    The sign is an LLM in the traceback that has `args`, which is set after validation and before anything loads.
    """
    llm_class, _ = locate("build_llm")
    values = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    return any(issubclass(type(value), llm_class) and "args" in vars(value) for value in values)


def _paths(kind: Any, above: OptionPath) -> Iterator[OptionPath]:
    for alternative in typing.get_args(kind):
        yield from _paths(alternative, above)
    if not (isinstance(kind, type(pydantic.BaseModel)) and len(above) < MAX_DEPTH):
        return
    if "decoding_type" in kind.__class_vars__:  # in older releases this key picks the class, and is not a field
        yield (*above, "decoding_type")
    for name, field in kind.model_fields.items():
        aliases = field.validation_alias.choices if isinstance(field.validation_alias, pydantic.AliasChoices) else []
        yield from ((*above, str(spelling)) for spelling in (name, *aliases))
        yield from _paths(field.annotation, (*above, name))
