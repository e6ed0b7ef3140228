"""Checks the API keys before a start. A start with keys either enforces them or is refused."""

import os
from collections.abc import Collection, Iterator

from ..base.files import BadInput
from ..base.keys import KeyRing
from ..base.origins import is_loopback
from .findings import CannotStart, Finding
from .invocation import Invocation
from .settings import Settings

_GUARDED_SUBCOMMANDS = ("serve", "mm_embedding_serve", "embeddings")  # each builds an OpenAIServer
_VARIABLE = "TRTLLM_HARMONY_API_KEY"
_GIVE_KEYS = f"set {_VARIABLE}, or give --harmony-api-key-file"


def check_access(invocation: Invocation) -> Iterator[Finding]:
    try:
        keys = key_ring(invocation.settings)
    except CannotStart as error:
        yield error.finding
        return
    empty = next((name for name in (_VARIABLE, f"{_VARIABLE}_FILE") if name in os.environ), None)
    if refusal := unenforceable_keys(invocation):
        yield refusal
    elif count := len(keys.current()):
        yield Finding("keys", "ok", f"Every route but /health needs a key. The server has {count}.")
    elif empty or (invocation.line and not is_loopback(invocation.line.host)):
        cause = f"{empty} is empty" if empty else "No key is set"
        message = f"{cause}, so whoever can reach the port can use the server."
        yield Finding("keys", "warning" if empty else "ok", message, f"To share it, {_GIVE_KEYS}.")


def key_ring(settings: Settings) -> KeyRing:
    """Loads the API keys. Raises CannotStart if required keys are missing, or the key file cannot be used."""
    if settings.require_keys and not settings.has_keys:
        message = "This server is shared, so it does not start without its keys (--harmony-require-keys)."
        raise CannotStart("keys", message, f"To start it, {_GIVE_KEYS}.")
    try:
        return KeyRing(settings.api_key, settings.api_key_file)
    except BadInput as error:
        message = f"The key file cannot be used: {error.message.rstrip('.')}."
        raise CannotStart("keys", message, "It needs one key a line, as KEY or NAME KEY.") from error


def readable_keys(settings: Settings) -> list[str]:
    """The server's keys, for a command that calls the server.

    A key file that cannot be used is left out here, and `check_access` reports it.
    """
    try:
        return [key.secret for key in key_ring(settings).current()]
    except CannotStart:
        return list(settings.api_key)


def unenforceable_keys(invocation: Invocation, subcommands: Collection[str] = ()) -> Finding | None:
    """An error if keys are set, but the command starts a kind of server on which they cannot be enforced.

    `subcommands` are those of the installed release. Before it is imported, an unknown subcommand looks like a model.
    """
    if not (invocation.settings.has_keys and invocation.arguments) or "--help" in invocation.arguments:
        return None
    first = invocation.arguments[0]
    if first not in _GUARDED_SUBCOMMANDS and (not invocation.line or first in subcommands):
        what = f"The subcommand {first}"
    elif invocation.line and "grpc" in invocation.line.flags:
        what = "--grpc"
    else:
        return None
    message = f"{what} starts a server on which API keys cannot be enforced."
    return Finding("keys", "error", message, "Start it without keys, behind a proxy that checks them.")
