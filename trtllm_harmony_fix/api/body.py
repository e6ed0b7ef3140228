"""Reads a request's JSON body, within limits, for code that runs before the route does."""

import json
from typing import Any

from starlette.types import Message, Receive

from .errors import BadRequest

MAX_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 100


class ClientGone(Exception):
    pass


async def read_bytes(receive: Receive, limit: int | None = MAX_BYTES) -> bytes:
    chunks, size = [], 0
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if limit and size > limit:
            raise BadRequest(None, f"The body is larger than {limit >> 20} MiB.", code="request_too_large")
        if not message.get("more_body"):
            return b"".join(chunks)
    raise ClientGone


def parse_object(raw: bytes) -> dict[str, Any]:
    too_deep = BadRequest(None, f"The body is nested more than {MAX_DEPTH} deep.", code="request_too_deep")
    try:
        body = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadRequest(None, f"The body is not JSON: {error}", code="invalid_json") from error
    if not isinstance(body, dict):
        raise BadRequest(None, "The body must be a JSON object.", code="invalid_json")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return body
    raise too_deep


def replaying(raw: bytes, receive: Receive) -> Receive:
    """Give the route a body that was already read, and then the client's disconnect."""
    unread: list[Message] = [{"type": "http.request", "body": raw, "more_body": False}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
