"""An error on its way to a client, and its shape in OpenAI's and Anthropic's APIs."""

from typing import Any

from ..turn.engine import PromptTooLong, Refusal
from ..turn.result import TurnError

_LONGEST_MESSAGE = 2_000
TOO_MANY = 429
_OPENAI_TYPES = {TOO_MANY: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    TOO_MANY: "rate_limit_error",
    500: "api_error",
}


class BadRequest(Exception):
    def __init__(self, param: str | None, problem: str, *, code: str = "invalid_value", status: int = 400) -> None:
        param = param and _shortened(param)
        super().__init__(_shortened(f"`{param}` {problem}" if param and problem[0].islower() else problem))
        self.param, self.code, self.status = param, code, status


def _shortened(text: str) -> str:
    """Cuts the middle out of a long error message. A message may quote a client's value, which can be of any length."""
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}"


Failure = BadRequest | Refusal | PromptTooLong | TurnError
FAILURES = (BadRequest, Refusal, PromptTooLong, TurnError)


def status_of(error: Failure) -> int:
    if isinstance(error, BadRequest):
        return error.status
    return 500 if isinstance(error, TurnError) else 400


def openai_error(error: Failure) -> dict[str, Any]:
    message, param = str(error), None
    if isinstance(error, PromptTooLong):
        # Agents compact their history on these very words. LangChain looks for the code in the message.
        code, param = "context_length_exceeded", "messages"
        size = f"{error.tokens} tokens or more" if error.is_estimate else f"{error.tokens} tokens"
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your messages resulted in "
            f"{size}. Please reduce the length of the messages. The server's {error.setting} sets this limit "
            f"({code}). {error.advice}"
        ).rstrip()
    elif isinstance(error, Refusal):
        code, param, message = "request_refused", error.field, f"The engine refused the request: {error}"
    elif isinstance(error, BadRequest):
        code, param = error.code, error.param
    else:
        code = error.fault.code
    kind = _OPENAI_TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(error: Failure) -> dict[str, Any]:
    details = openai_error(error)["error"]
    message, kind = details["message"], _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    if isinstance(error, PromptTooLong):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum {error.advice}".rstrip()
    elif isinstance(error, TurnError):
        message = f"{error.fault.code}: {message}"
    # Anthropic's errors have no `param`, so the message names the field.
    elif details["param"] and f"`{details['param']}`" not in message:
        message = f"`{details['param']}`: {message}"
    return {"type": "error", "error": {"type": kind, "message": message, "code": details["code"]}}


def id_in_use() -> BadRequest:
    problem = "is the id of a stored response, which is never overwritten. Choose another, or delete that one first."
    return BadRequest("request_id", problem, code="response_id_in_use")


def unsupported(field: str | None, problem: str) -> BadRequest:
    return BadRequest(field, problem, code="unsupported_parameter")


def no_compaction() -> BadRequest:
    return unsupported(
        None,
        "This server does not compact conversations. With the settings that `trtllm-harmony connect` gives, the "
        "client compacts by itself.",
    )


def too_many_waiting(most: int) -> BadRequest:
    problem = f"At most {most} turns can wait for one API key. Try again when some of yours have ended."
    return BadRequest(None, problem, code="rate_limit_exceeded", status=TOO_MANY)
