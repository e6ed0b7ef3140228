"""Reads a message's content, in the many forms that clients send, as the text that gpt-oss can see."""

import json
from typing import Any

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "reasoning.text", "refusal")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "audio_url", "video", "video_url")
_FILE_TYPES = ("file", "input_file", "document", "computer_screenshot")
_PAYLOADS = frozenset({"file", "file_id", "file_data", "file_url", "image_url", "source", "data", "base64"})
_DATA_TYPES = ("tool_reference", "search_result", "tool_result", "tool_use", "tool_call", "function_call", "json")
_TEXT_KEYS = ("text", "content", "message", "summary", "output", "result")
_as_json = json.JSONEncoder(ensure_ascii=False).encode
_as_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def text_of(content: Any) -> str:
    """The content as plain text.

    An image, sound or file leaves a placeholder, so that the model knows it was there. Other data is shown as JSON.
    """
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [_part_text(part) for part in parts]
    has_parts = any(text is not None and isinstance(part, dict) for part, text in zip(parts, texts, strict=True))
    if None in texts and not has_parts:
        return _as_json(content)
    return "\n".join(_as_json(part) if text is None else text for part, text in zip(parts, texts, strict=True))


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    kind, text = part.get("type"), part.get("text", part.get("refusal"))
    if kind == "encrypted_content" and isinstance(written := part.get(kind, ""), str):
        return written  # Codex's agents send each other plain text in parts of this type
    if isinstance(text, str) and (kind in _TEXT_TYPES or len(part) == 1):
        return text
    is_media = kind in _MEDIA_TYPES or (kind in _FILE_TYPES and not _PAYLOADS.isdisjoint(part))
    return f"[{kind} omitted]" if is_media else None


def unknown_type_of(part: Any) -> str:
    """The type of a part of a message, if we do not know it. Otherwise empty."""
    kind = part.get("type") if isinstance(part, dict) else None
    is_known = not isinstance(kind, str) or kind in _DATA_TYPES + _FILE_TYPES or _part_text(part) is not None
    return "" if is_known else str(kind)


def unknown_text(given: dict[str, Any], kind: str) -> str:
    """The text in a part or an item whose type we do not know, or a placeholder if it has none."""
    return "\n".join(_texts_within(given)) or f"[{kind} omitted]"


def _texts_within(value: Any) -> list[str]:
    """The strings under the usual keys for text. Other keys may hold ids, encrypted data or a whole file."""
    if isinstance(value, dict):
        value = [value.get(key) for key in _TEXT_KEYS]
    if isinstance(value, list):
        return [text for member in value for text in _texts_within(member)]
    return [value] if isinstance(value, str) and value else []


def reasoning_in(part: Any) -> str | None:
    """The text of a part or an item that holds reasoning. None for any other."""
    if not isinstance(part, dict) or part.get("type") not in ("reasoning", "thinking", "redacted_thinking"):
        return None
    return text_of(next(filter(None, map(part.get, ("content", "reasoning", "thinking", "text", "summary"))), None))


def arguments_text(arguments: Any) -> str:
    """A call's arguments as text.

    An object is written without spaces, as the model writes one, so that the prompt matches the engine's KV cache.
    """
    if arguments is None or isinstance(arguments, str):
        return arguments or "{}"
    return _as_compact_json(arguments)
