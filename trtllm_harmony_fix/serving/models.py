"""Upstream's /v1/models, with the context length, in a form that OpenAI's and Anthropic's clients both read."""

import datetime
import json
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope

from ..api.body import compact
from ..api.errors import BadRequest
from .asgi import json_response, path_of, whole_reply
from .codex import CODEX_MODELS, codex_entry

MODELS = "/v1/models"


def is_about_models(path: str) -> bool:
    return path in (MODELS, CODEX_MODELS) or path.startswith(f"{MODELS}/")


async def models_response(app: ASGIApp, context: int | None, scope: Scope, receive: Receive) -> Response:
    listing = scope.get("root_path", "") + MODELS
    for_listing = {**scope, "path": listing, "raw_path": listing.encode(), "query_string": b""}
    status, raw = await whole_reply(app, for_listing, receive)
    if status != 200:
        return Response(raw, status, media_type="application/json")
    listed, path = json.loads(raw), path_of(scope)
    models = {model["id"]: _described(model, context) for model in listed["data"]}
    if path == CODEX_MODELS:
        return json_response(compact({"models": [codex_entry(name, context) for name in models]}))
    if path == MODELS:
        page = {"has_more": False, "first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
        return json_response(compact({"object": "list", **listed, "data": list(models.values()), **page}))
    wanted = path.removeprefix(f"{MODELS}/")  # a model's name may hold slashes
    if model := next((model for name, model in models.items() if name.rstrip("/") == wanted), None):
        return json_response(compact(model))
    message = f"The model {wanted[:200]!r} is not listed. This server has {', '.join(map(repr, models))}."
    raise BadRequest("model", message, code="model_not_found", status=404)


def _described(model: dict[str, Any], context: int | None) -> dict[str, Any]:
    created = datetime.datetime.fromtimestamp(model.get("created", 0), datetime.timezone.utc)
    for_anthropic = {
        "type": "model",
        "display_name": model["id"],
        "created_at": created.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }
    return {**for_anthropic, **model, "max_model_len": context}
