"""Reads the items of /v1/responses, the client's and our own, as entries of a conversation."""

from collections.abc import Sequence
from typing import Any

from ..harmony.history import Entry, Role
from .body import BodyPart, validated
from .content import reasoning_in, text_of, unknown_text
from .errors import BadRequest, no_compaction
from .history import OpenAIMessage, PastCall
from .reasoning import unpacked
from .responses_updates import UPDATE_TYPES
from .store import Store
from .tools import TOOL_SEARCH, Declarations


class _InputItem(BodyPart):
    type: str | None = None
    id: str = ""
    call_id: str = ""
    output: Any = None
    encrypted_content: Any = None


def entries_of(given: dict[str, Any], within: str, store: Store | None) -> Sequence[Entry]:
    item = validated(_InputItem, given, within)
    kind = item.type or ("item_reference" if item.id and "role" not in given else "message")
    if kind == "message":
        return list(validated(OpenAIMessage, given, within).entries(within))
    if kind in ("reasoning", "item_reference"):
        if text := unpacked(item.encrypted_content, f"{within}.encrypted_content") or reasoning_in(given):
            return [Entry(Role.REASONING, text)]
        found = store.item(item.id) if store else None
        # A missing reasoning item is skipped, but the model cannot do without its earlier messages and calls.
        if found is None and kind != "reasoning" and not item.id.startswith("rs_"):
            message = f"Item with id '{item.id}' not found. Send the item itself, or set `store` to false."
            raise BadRequest(within, message, code="not_found", status=404)
        return found or ()
    if kind == "compaction_trigger":
        raise no_compaction()
    if kind == "web_search_call":
        return [Entry(Role.REASONING, f"Web search: {text_of(given.get('action'))}")]
    if kind.endswith("_output"):
        return [_result(kind, item, given)]
    if kind.endswith("_call"):
        call = _call(kind, given, within).entry(item.call_id or ("" if kind == f"{TOOL_SEARCH}_call" else item.id))
        return [call] if item.output is None else [call, Entry(Role.RESULT, text_of(item.output), call.call_id)]
    if kind == "agent_message":
        author = f"[from {given['author']}]\n" if given.get("author") else ""
        return [Entry(Role.USER, author + text_of(given.get("content")))]
    if kind in UPDATE_TYPES:
        return ()
    role = Role.ASSISTANT if given.get("role") == "assistant" else Role.USER
    return [Entry(role, unknown_text(given, kind), unknown_type=kind)]


def _call(kind: str, given: dict[str, Any], within: str) -> PastCall:
    if kind not in ("function_call", "custom_tool_call"):  # a tool with a type of its own, such as `shell` or `mcp`
        arguments = next(filter(None, map(given.get, ("arguments", "action", "operation", "code", "queries"))), None)
        given = {"name": given.get("name") or kind.removesuffix("_call"), "arguments": arguments}
    return validated(PastCall, given, within)


def _result(kind: str, item: _InputItem, given: dict[str, Any]) -> Entry:
    if kind == f"{TOOL_SEARCH}_output":
        found = Declarations().read(given.get("tools") or ())
        return Entry(Role.RESULT, f"Tools found: {', '.join(found) or 'none'}", item.call_id, TOOL_SEARCH)
    is_plain_output = kind in ("function_call_output", "custom_tool_call_output")
    text = text_of(item.output) if is_plain_output or item.output is not None else unknown_text(given, kind)
    return Entry(Role.RESULT, text, item.call_id or item.id, text_of(given.get("name")))
