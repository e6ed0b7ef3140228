"""The checks of who will get in. A start with keys is guarded or refused, and never silently open."""

import os
from collections.abc import Collection, Iterator

from ..base.origins import is_loopback
from .findings import Finding
from .plan import Plan

_GUARDED_SUBCOMMANDS = ("serve", "mm_embedding_serve", "embeddings")  # each builds an OpenAIServer
_VARIABLE = "TRTLLM_HARMONY_API_KEY"


def check_access(plan: Plan) -> Iterator[Finding]:
    if refusal := unenforceable_keys(plan):
        yield refusal
    elif count := len(plan.settings.api_key):
        yield Finding("keys", "ok", f"Every route but /health needs a key. The server has {count}.")
    elif _VARIABLE in os.environ or (plan.line and not is_loopback(plan.line.host)):
        cause = f"{_VARIABLE} is empty" if _VARIABLE in os.environ else "No key is set"
        message = f"{cause}, so whoever can reach the port can use the server."
        yield Finding("keys", "warning" if _VARIABLE in os.environ else "ok", message, f"To share it, set {_VARIABLE}.")


def unenforceable_keys(plan: Plan, subcommands: Collection[str] = ()) -> Finding | None:
    """`subcommands` are this release's, once it is loaded. Until then, one that we do not know looks like a model."""
    if not (plan.settings.api_key and plan.arguments) or "--help" in plan.arguments:
        return None
    first = plan.arguments[0]
    if first not in _GUARDED_SUBCOMMANDS and (not plan.line or first in subcommands):
        what = f"The subcommand {first}"
    elif plan.line and "grpc" in plan.line.flags:
        what = "--grpc"
    else:
        return None
    message = f"{what} starts a server on which --harmony-api-key ({_VARIABLE}) cannot be enforced."
    return Finding("keys", "error", message, "Start it without keys, behind a proxy that checks them.")
