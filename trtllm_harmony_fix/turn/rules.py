"""What a request asks of a turn."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..harmony.tools import Offer


@dataclass(frozen=True)
class JsonFormat:
    schema: Mapping[str, Any]
    strict: bool = False  # the answer must fit the schema, and not only be JSON of the right type
    name: str = ""
    description: str = ""


@dataclass(frozen=True)
class Rules:
    offer: Offer = field(default_factory=Offer)
    answer_format: JsonFormat | None = None
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    max_tokens: int | None = None
    reasoning_budget: int | None = None
    streamed: bool = False
