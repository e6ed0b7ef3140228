"""Reads a page of a running server. Any failure is raised as BadInput, with advice on what to do."""

from typing import TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from ..base.files import BadInput
from ..check.client import Client, Exchange, Unreachable

M = TypeVar("M", bound=BaseModel)
SECONDS = 10.0


class StatusPart(BaseModel, extra="allow"):
    """A part of the status page. Keys that the class does not declare are kept, for `status --json`."""


class StatusContext(StatusPart):
    tokens: PositiveInt
    set_by: str


class StatusHook(StatusPart):
    name: str
    state: str


class StatusPage(StatusPart):
    """What every reader of /harmony/status needs."""

    hooks: list[StatusHook]
    context: StatusContext | None = None


def get_page(server: Client, path: str) -> Exchange:
    try:
        return server.get(path)
    except Unreachable as error:
        if_down = "Start trtllm-harmony-serve and wait until it is ready, or give its URL."
        raise BadInput(error.with_advice(if_down)) from error


def read_page(server: Client, path: str, shape: type[M], advice: str) -> M:
    url, exchange = server.url, get_page(server, path)
    if exchange.status == 401:
        raise BadInput(server.key_advice())
    if exchange.broken:
        raise BadInput(f"{url}{path}: {exchange.broken}. If the server is still starting, wait until it is ready.")
    try:
        return shape.model_validate_json(exchange.text)
    except ValidationError as error:
        cause = f"HTTP {exchange.status}, {exchange.text[:80]!a}"
        raise BadInput(f"{url}{path} did not answer as expected ({cause}). {advice}") from error
