"""The checks of who will get in. A start with keys is guarded or refused, and never silently open."""

import os
from collections.abc import Collection, Iterator

from ..base.origins import is_loopback
from .findings import Finding
from .invocation import Invocation

_GUARDED_SUBCOMMANDS = ("serve", "mm_embedding_serve", "embeddings")  # each builds an OpenAIServer
_VARIABLE = "TRTLLM_HARMONY_API_KEY"


def check_access(invocation: Invocation) -> Iterator[Finding]:
    if refusal := unenforceable_keys(invocation):
        yield refusal
    elif count := len(invocation.settings.api_key):
        yield Finding("keys", "ok", f"Every route but /health needs a key. The server has {count}.")
    elif _VARIABLE in os.environ or (invocation.line and not is_loopback(invocation.line.host)):
        cause = f"{_VARIABLE} is empty" if _VARIABLE in os.environ else "No key is set"
        message = f"{cause}, so whoever can reach the port can use the server."
        yield Finding("keys", "warning" if _VARIABLE in os.environ else "ok", message, f"To share it, set {_VARIABLE}.")


def unenforceable_keys(invocation: Invocation, subcommands: Collection[str] = ()) -> Finding | None:
    """`subcommands` are this release's, once it is loaded. Until then, one that we do not know looks like a model."""
    if not (invocation.settings.api_key and invocation.arguments) or "--help" in invocation.arguments:
        return None
    first = invocation.arguments[0]
    if first not in _GUARDED_SUBCOMMANDS and (not invocation.line or first in subcommands):
        what = f"The subcommand {first}"
    elif invocation.line and "grpc" in invocation.line.flags:
        what = "--grpc"
    else:
        return None
    message = f"{what} starts a server on which --harmony-api-key ({_VARIABLE}) cannot be enforced."
    return Finding("keys", "error", message, "Start it without keys, behind a proxy that checks them.")
