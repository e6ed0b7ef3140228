"""Which of a server's routes carry tools, and which of those really reach our hooks."""

from typing import Any

from starlette.types import Scope

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HOOK_OF_ROUTE = {CHAT: "chat", RESPONSES: "responses"}


def mark_as_hooked(handler: Any) -> None:
    handler.is_harmony_hook = True


def hooked_routes(app: Any) -> set[str]:
    """Routes bind their handlers when the server is built, so a hook on the class does not prove this."""
    return {route.path for route in app.routes if getattr(getattr(route, "endpoint", None), "is_harmony_hook", False)}


def served_routes(app: Any) -> set[str]:
    # An included router hides its paths, so chat counts whether it is seen or not.
    return {CHAT} | ({RESPONSES, MESSAGES} & {getattr(route, "path", "") for route in app.routes})


def route_of(scope: Scope) -> str | None:
    """The path of a POST, as the router will see it."""
    if scope["type"] != "http" or scope["method"] != "POST":
        return None
    return str(scope["path"]).removeprefix(scope.get("root_path", "")).rstrip("/")
