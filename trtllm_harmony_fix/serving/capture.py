"""A capture holds one turn's rules and tokens, and can be read with no GPU and no vocabulary. See docs/reference.md."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from ..base.stored import BadStoredFile, StoredFile
from ..harmony.prompt import JsonFormat
from ..harmony.tokens import FIRST_SPECIAL, Vocabulary, is_ordinary
from ..harmony.tools import Tool, ToolSet
from ..turn.engine import Step
from ..turn.options import TurnOptions
from ..turn.repetition import LoopLimits

# The fields of TurnOptions that are stored unchanged.
_PLAIN_RULES = (
    "include_stop",
    "max_tokens",
    "reasoning_budget",
    "streamed",
    "passes_on_bad_json",
    "hold_arguments",
    "trail",
    "has_grammar",
)


class _StoredRules(BaseModel):
    """A capture's `rules`. An older capture lacks some keys, so each default is what the server did at that time."""

    edition: Literal[1, 2] = 1  # of the decoding rules
    tools: list[Tool] = []
    required: bool = False
    named: str | None = None
    parallel: bool = True
    answer_format: JsonFormat | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = []
    include_stop: bool = False
    max_tokens: NonNegativeInt | None = None
    reasoning_budget: NonNegativeInt | None = None
    streamed: bool = False
    prefilled: bool = False
    passes_on_bad_json: bool = True
    hold_arguments: NonNegativeInt | None = None
    trail: NonNegativeInt = 0
    has_grammar: bool = False
    loop_limits: tuple[PositiveInt, PositiveInt] | None = (1500, 1500)

    def options(self, resumes: int) -> TurnOptions:
        return TurnOptions(
            **{name: getattr(self, name) for name in _PLAIN_RULES},
            tools=ToolSet(self.tools, required=self.required, named=self.named, parallel=self.parallel),
            answer_format=self.answer_format,
            stop=tuple(self.stop),
            prefill=" " if self.prefilled else "",
            resumes=resumes,
            loop_limits=LoopLimits(*self.loop_limits) if self.loop_limits else None,
            legacy=self.edition == 1,
        )


class _StoredAttempt(BaseModel):
    steps: list[list[Annotated[int, Field(strict=True, ge=0)]]]
    finish: Literal["stop", "length"] | None = None

    def engine_steps(self) -> list[Step]:
        *earlier, last = self.steps or [[]]
        return [*map(Step, earlier), Step(last, self.finish)]


class _CaptureFile(StoredFile, val_json_bytes="hex"):
    KIND = "a capture"
    FORMAT = "trtllm-harmony-capture"
    VERSION = 1

    note: str = ""
    rules: _StoredRules
    attempts: list[_StoredAttempt] = Field(min_length=1)
    token_bytes: dict[int, bytes] = Field(alias="bytes")


@dataclass(frozen=True)
class Capture:
    options: TurnOptions
    attempts: Sequence[Sequence[Step]]
    token_bytes: Mapping[int, bytes]
    note: str = ""

    @classmethod
    def of(
        cls, options: TurnOptions, attempts: Sequence[Sequence[Step]], vocabulary: Vocabulary, note: str = ""
    ) -> "Capture":
        ordinary = sorted(filter(is_ordinary, set(_tokens(attempts))))
        options = dataclasses.replace(options, resumes=len(attempts) - 1)
        return cls(options, attempts, {token: vocabulary.bytes_of(token) for token in ordinary}, note)

    def vocabulary(self) -> Vocabulary:
        """A vocabulary of the captured token ids. Each text that a resume encodes gets one made-up id."""
        known = dict(self.token_bytes)
        unused = (token for token in range(FIRST_SPECIAL - 1, 0, -1) if token not in known)
        made_up: dict[str, int] = {}

        def encode(text: str) -> list[int]:
            if text not in made_up:
                made_up[text] = next(unused)
                known[made_up[text]] = text.encode(errors="replace")
            return [made_up[text]]

        return Vocabulary(known.__getitem__, encode)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _CaptureFile.FORMAT,
            "version": _CaptureFile.VERSION,
            "note": self.note,
            "rules": _rules_to_json(self.options),
            "attempts": [
                {"steps": [list(step.tokens) for step in steps], "finish": steps[-1].finish if steps else None}
                for steps in self.attempts
            ],
            "bytes": {str(token): raw.hex() for token, raw in self.token_bytes.items()},
        }

    @classmethod
    def from_json(cls, data: Any) -> "Capture":
        """Raises BadStoredFile."""
        file = _CaptureFile.from_json(data)
        attempts = [attempt.engine_steps() for attempt in file.attempts]
        for token in filter(is_ordinary, _tokens(attempts)):
            if not file.token_bytes.get(token):
                raise BadStoredFile(("bytes",), f"bytes: there is nothing for token {token}")
        return cls(file.rules.options(resumes=len(attempts) - 1), attempts, file.token_bytes, file.note)


def _tokens(attempts: Sequence[Sequence[Step]]) -> Iterable[int]:
    return itertools.chain.from_iterable(step.tokens for steps in attempts for step in steps)


def _rules_to_json(rules: TurnOptions) -> dict[str, Any]:
    offer, answer = rules.tools, rules.answer_format
    return {name: getattr(rules, name) for name in _PLAIN_RULES} | {
        "edition": 1 if rules.legacy else 2,
        "tools": [
            {"name": tool.name, "parameters": _trimmed_parameters(tool)}
            | {flag: getattr(tool, flag) for flag in ("strict", "takes_text", "built_in")}
            for tool in offer.tools.values()
        ],
        "required": offer.required,
        "named": offer.named,
        "parallel": offer.parallel,
        "answer_format": answer and {"schema": _trimmed(answer.schema, answer.strict, "type"), "strict": answer.strict},
        "stop": list(rules.stop),
        "prefilled": bool(rules.prefill),  # the prefill's text is not stored, since it is part of the prompt
        "loop_limits": rules.loop_limits and list(rules.loop_limits),
    }


def _trimmed_parameters(tool: Tool) -> Any:
    """A tool's parameters as they are stored. Of the optional ones, decoding needs to know only that some exist."""
    kept = _trimmed(tool.parameters, tool.strict, "required")
    is_lost = tool.has_parameters and not Tool(tool.name, kept).has_parameters
    return kept | {"additionalProperties": True} if is_lost else kept


def _trimmed(schema: Mapping[str, Any], strict: bool, loose_key: str) -> Any:
    """Cuts a schema down to what decoding needs, since schemas are part of the user's prompt.

    A strict schema loses its prose. Any other keeps only `loose_key`.
    """
    return _without_prose(schema) if strict else {key: schema[key] for key in schema.keys() & {loose_key}}


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_prose(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_prose(value)
        for key, value in schema.items()
        if not (key in ("description", "title", "$comment", "default", "examples") and isinstance(value, str | list))
    }
