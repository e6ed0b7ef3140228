"""Hook `front-ends`: for gpt-oss, --num_serve_frontends defaults to 1. A flag, `--set` or the YAML still wins."""

import functools
from typing import Any

import click

from ...base.checkpoint import at_revision, is_gpt_oss
from ...trtllm.lookup import Upstream
from ..patcher import Patcher


def has_front_ends() -> bool:
    return bool(_options())


def install(patcher: Patcher) -> None:
    for option in _options():
        patcher.replace(option, "default", functools.partial(_count, option.default))


def _options() -> list[Any]:
    options = getattr(Upstream().serve_command, "params", ())
    return [option for option in options if option.name == "num_serve_frontends"]


def _count(upstreams: int) -> int:
    """The default number of front ends: 1 for gpt-oss, and upstream's default for other models.

    The model is known here, because click reads the given arguments before it asks for any default.
    """
    context = click.get_current_context(silent=True)
    given = context.params if context else {}
    return 1 if is_gpt_oss(at_revision(given.get("model"), given.get("revision"))) else upstreams
