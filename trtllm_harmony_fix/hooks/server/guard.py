"""Where the fix is not in place, warns, and refuses tool requests that speculation could lose in silence.

It needs only `OpenAIServer.__init__` and the server's `app`, so it outlasts the internals that the hooks need.
"""

import functools
import json
import logging
from collections.abc import Collection
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ...api import body
from ...api.errors import BadRequest, error_response
from ...api.status import add_status_routes
from ...base.checkpoint import is_gpt_oss
from ..patcher import Patcher, find
from .on_server import SERVER_MODULE
from .routes import HOOK_OF_ROUTE, hooked_routes, route_of, served_routes
from .state import STATE

logger = logging.getLogger(__name__)
_REMEDY = (
    "Serve without speculative_config, or see /harmony/status for the hooks that are not in place. "
    "--harmony-unfixed warn serves such requests anyway."
)


def install(patcher: Patcher) -> None:
    server_class = find(SERVER_MODULE, "OpenAIServer")
    original = server_class.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _stand_guard(self, [*args, *kwargs.values()])

    patcher.replace(server_class, "__init__", __init__)


def check_before_loading() -> None:
    if unfixed := [route for route, hook in HOOK_OF_ROUTE.items() if not STATE.hooks.is_applied(hook)]:
        _warn_or_exit(unfixed, may_exit=True)


def _stand_guard(server: Any, arguments: list[Any]) -> None:
    if not hasattr(getattr(server, "app", None), "add_middleware"):
        raise SystemExit("trtllm-harmony: the guard cannot be installed, because OpenAIServer has no FastAPI `app`.")
    engine_args = next((value.args for value in arguments if hasattr(getattr(value, "args", None), "model")), None)
    # With no engine settings to read, assume the worst.
    speculation = engine_args is None or bool(getattr(engine_args, "speculative_config", None))
    at_risk = speculation and _serves_gpt_oss(server, getattr(engine_args, "model", getattr(server, "model", "")))
    hooked = hooked_routes(server.app) if getattr(server, "use_harmony", False) else set()
    unfixed = sorted(served_routes(server.app) - hooked) if at_risk else []
    rejects = bool(unfixed) and _action() != "warn"
    STATE.guard = {
        "mode": STATE.settings.unfixed,
        "speculation": speculation,
        "unfixed_routes": unfixed,
        "rejects_tools": rejects,
    }
    if unfixed:
        _warn_or_exit(unfixed, may_exit=bool(HOOK_OF_ROUTE.keys() & unfixed))
    if rejects:
        server.app.add_middleware(_RejectTools, except_on=hooked)
    add_status_routes(server.app, STATE.status)


def _serves_gpt_oss(server: Any, model: object) -> bool:
    model_type = getattr(getattr(server, "model_config", None), "model_type", None)
    return bool(getattr(server, "use_harmony", False)) or (model_type == "gpt_oss" if model_type else is_gpt_oss(model))


def _action() -> str:
    if STATE.settings.unfixed != "auto":
        return STATE.settings.unfixed
    return "warn" if STATE.workers.kernel_is_harmless else "reject"


def _warn_or_exit(routes: Collection[str], *, may_exit: bool) -> None:
    problem = f"Speculative decoding is on for gpt-oss, and the fix is not in place on {', '.join(routes)}."
    if _action() == "exit" and may_exit:
        raise SystemExit(f"trtllm-harmony: {problem} Not starting, as --harmony-unfixed exit asks. {_REMEDY}")
    if _action() == "warn":
        logger.warning("%s Tool calls there can be lost in silence.", problem)
    else:
        logger.warning("%s Requests with tools there get HTTP 400, speculation_fix_missing. %s", problem, _REMEDY)


class _RejectTools:
    def __init__(self, app: ASGIApp, except_on: Collection[str]) -> None:
        self._app, self._except_on = app, except_on

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope)
        if route is None or route in self._except_on or route.endswith("/count_tokens"):
            return await self._app(scope, receive, send)
        try:
            raw = await body.read_bytes(receive, limit=None)
        except body.ClientGone:
            return None
        if not _carries_tools(raw):
            return await self._app(scope, body.replaying(raw, receive), send)
        STATE.ledger.totals["guard_rejections"] += 1
        problem = f"cannot be served: with speculative decoding on, this route can lose gpt-oss tool calls. {_REMEDY}"
        return await error_response(BadRequest("tools", problem, code="speculation_fix_missing"))(scope, receive, send)


def _carries_tools(raw: bytes) -> bool:
    try:
        request = json.loads(raw)
    except (ValueError, RecursionError):
        return False  # the route will refuse it
    if not isinstance(request, dict):
        return False
    batch = request.get("requests")
    members = [item.get("params") for item in batch if isinstance(item, dict)] if isinstance(batch, list) else []
    return any(isinstance(one, dict) and (one.get("tools") or one.get("functions")) for one in (request, *members))
