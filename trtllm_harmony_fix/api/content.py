"""Reads a message's content, in the many forms that clients send, as the text that gpt-oss can see."""

import json
from typing import Any

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "reasoning.text", "refusal")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "audio_url", "video", "video_url")
_FILE_TYPES = ("file", "input_file", "document", "computer_screenshot")
_PAYLOADS = frozenset({"file", "file_id", "file_data", "file_url", "image_url", "source", "data", "base64"})


def text_of(content: Any) -> str:
    """A picture or the like leaves a placeholder, so that the model knows it was there. Data is shown as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [_part_text(part) for part in parts]
    has_parts = any(text is not None and isinstance(part, dict) for part, text in zip(parts, texts, strict=True))
    if None in texts and not has_parts:
        return json.dumps(content, ensure_ascii=False)
    return "\n".join(
        json.dumps(part, ensure_ascii=False) if text is None else text for part, text in zip(parts, texts, strict=True)
    )


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    kind, text = part.get("type"), part.get("text", part.get("refusal"))
    if isinstance(text, str) and (kind in _TEXT_TYPES or len(part) == 1):
        return text
    is_media = kind in _MEDIA_TYPES or (kind in _FILE_TYPES and not _PAYLOADS.isdisjoint(part))
    return f"[{kind} omitted]" if is_media else None


def reasoning_in(part: Any) -> str | None:
    """The text of a part or an item that holds reasoning. None for any other."""
    if not isinstance(part, dict) or part.get("type") not in ("reasoning", "thinking", "redacted_thinking"):
        return None
    return text_of(next(filter(None, map(part.get, ("content", "reasoning", "thinking", "text", "summary"))), None))


def arguments_text(arguments: Any) -> str:
    """An object is written without spaces, as the model writes one, so that the engine finds it in its cache."""
    if arguments is None or isinstance(arguments, str):
        return arguments or "{}"
    return json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
