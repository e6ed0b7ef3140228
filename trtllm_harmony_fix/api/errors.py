"""Errors, in the shape that OpenAI's clients raise on."""

from typing import Any

from fastapi.responses import JSONResponse

from ..turn.result import TurnError


class BadRequest(Exception):
    def __init__(self, param: str | None, problem: str, *, code: str = "invalid_value") -> None:
        super().__init__(f"`{param}` {problem}" if param else problem)
        self.param, self.code = param, code


def error_body(error: BadRequest | TurnError) -> dict[str, Any]:
    if isinstance(error, BadRequest):
        return {"error": _error(error, "invalid_request_error", error.param, error.code)}
    return {"error": _error(error, "server_error", None, error.fault.code)}


def error_response(error: BadRequest | TurnError) -> JSONResponse:
    is_ours = isinstance(error, TurnError)
    headers = {} if isinstance(error, TurnError) and error.retry_may_help else {"x-should-retry": "false"}
    return JSONResponse(error_body(error), 500 if is_ours else 400, headers)


def _error(error: Exception, kind: str, param: str | None, code: str) -> dict[str, Any]:
    message = str(error).encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return {"message": message, "type": kind, "param": param, "code": code}
