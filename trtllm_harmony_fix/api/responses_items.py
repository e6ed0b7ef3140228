"""Reads the items of /v1/responses, the client's and our own, as entries of a conversation."""

import base64
from collections.abc import Sequence
from typing import Any

from ..harmony.prompt import Entry, Role
from .body import BodyPart, validated
from .content import reasoning_in, text_of
from .errors import BadRequest
from .history import OpenAIMessage, PastCall
from .store import Store

# `encrypted_content` only has to come back intact. Ours says that it is not encrypted.
_PACKED = "plain.v1."


class _InputItem(BodyPart):
    type: str | None = None
    id: str = ""
    call_id: str = ""
    output: Any = None
    encrypted_content: str = ""


def packed(reasoning: str) -> str:
    """The reasoning as a value for `encrypted_content`."""
    return _PACKED + base64.urlsafe_b64encode(reasoning.encode()).decode()


def entries_of(given: dict[str, Any], within: str, store: Store | None) -> Sequence[Entry]:
    item = validated(_InputItem, given, within)
    kind = item.type or ("item_reference" if item.id and "role" not in given else "message")
    if kind == "message":
        return list(validated(OpenAIMessage, given, within).entries(within))
    if kind in ("reasoning", "item_reference"):
        if text := _unpacked(item.encrypted_content, within) or reasoning_in(given):
            return [Entry(Role.REASONING, text)]
        found = store.item(item.id) if store else None
        # The model can do without reasoning that we have forgotten, but not without its own words and calls.
        if found is None and kind != "reasoning" and not item.id.startswith("rs_"):
            message = f"Item with id '{item.id}' not found. Send the item itself, or set `store` to false."
            raise BadRequest(within, message, code="not_found", status=404)
        return found or ()
    if kind == "web_search_call":
        return [Entry(Role.REASONING, f"Web search: {text_of(given.get('action'))}")]
    if kind.endswith("_output"):
        return [Entry(Role.RESULT, text_of(item.output), item.call_id or item.id, text_of(given.get("name")))]
    if not kind.endswith("_call"):
        raise BadRequest(f"{within}.type", f"is {kind!r}, which cannot be shown to gpt-oss. Send its text instead.")
    if kind not in ("function_call", "custom_tool_call"):  # another server's tool, such as `shell` or `mcp`
        arguments = next(filter(None, map(given.get, ("arguments", "action", "operation", "code"))), None)
        given = {"name": given.get("name") or kind.removesuffix("_call"), "arguments": arguments}
    call = validated(PastCall, given, within).entry(item.call_id or item.id)
    return [call] if item.output is None else [call, Entry(Role.RESULT, text_of(item.output), call.call_id)]


def _unpacked(value: str, within: str) -> str:
    """Another server's value cannot be read, so the item's other fields must do."""
    try:
        return base64.b64decode(value[len(_PACKED) :], b"-_", True).decode() if value.startswith(_PACKED) else ""
    except ValueError:
        raise BadRequest(f"{within}.encrypted_content", "was changed. Send it back as it came.") from None
