"""The capture: one turn's rules and tokens, readable with no GPU and no vocabulary. See docs/captures.md."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jsonschema

from ..harmony.prompt import JsonFormat
from ..harmony.tokens import FIRST_SPECIAL, Vocabulary, is_ordinary
from ..harmony.tools import Tool, ToolSet
from ..turn.engine import Step
from ..turn.options import TurnOptions
from ..turn.repetition import LoopLimits

FORMAT, VERSION = "trtllm-harmony-capture", 1


def _object(required: Sequence[str] = (), /, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


def _array(items: Any, **more: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, **more}


_FLAG, _TEXT, _COUNT = {"type": "boolean"}, {"type": "string"}, {"type": ["integer", "null"], "minimum": 0}
_COUNTS = ("max_tokens", "reasoning_budget", "hold_arguments")
_TOOL = _object(["name"], name=_TEXT, parameters=_object(), strict=_FLAG, takes_text=_FLAG, built_in=_FLAG)
_RULES = _object(
    tools=_array(_TOOL | {"additionalProperties": False}),
    required=_FLAG,
    named={"type": ["string", "null"]},
    parallel=_FLAG,
    answer_format=_object(["schema"], schema=_object(), strict=_FLAG) | {"type": ["object", "null"]},
    stop=_array(_TEXT | {"minLength": 1}),
    include_stop=_FLAG,
    max_tokens=_COUNT,
    reasoning_budget=_COUNT,
    streamed=_FLAG,
    prefilled=_FLAG,
    passes_on_bad_json=_FLAG,
    hold_arguments=_COUNT,
    loop_limits=_array({"type": "integer", "minimum": 1}, minItems=2, maxItems=2) | {"type": ["array", "null"]},
)
_ATTEMPT = _object(["steps"], steps=_array({"type": "array"}), finish={"enum": ["stop", "length", None]})
_CAPTURE = _object(
    ["rules", "attempts", "bytes"], note=_TEXT, rules=_RULES, attempts=_array(_ATTEMPT, minItems=1), bytes=_object()
)


class BadCapture(ValueError):
    pass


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
        """The captured ids, and a made-up one for each text that a resume puts in."""
        known = dict(self.token_bytes)
        unused = (token for token in range(FIRST_SPECIAL - 1, 0, -1) if token not in known)
        minted: dict[str, int] = {}

        def encode(text: str) -> list[int]:
            if text not in minted:
                minted[text] = next(unused)
                known[minted[text]] = text.encode(errors="replace")
            return [minted[text]]

        return Vocabulary(known.__getitem__, encode)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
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
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise BadCapture(f'not a capture: "format" is not "{FORMAT}"')
        if data.get("version") != VERSION:
            raise BadCapture(f"capture version {data.get('version')!r} is not {VERSION}; upgrade trtllm-harmony-fix")
        if error := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(_CAPTURE).iter_errors(data)):
            raise BadCapture(f"{error.json_path}: {error.message[:200]}")
        try:
            token_bytes = {int(token): bytes.fromhex(raw) for token, raw in data["bytes"].items()}
        except (TypeError, ValueError) as problem:
            raise BadCapture(f"$.bytes must map token ids to hexadecimal: {problem}") from problem
        attempts = [_steps(attempt["steps"], attempt.get("finish")) for attempt in data["attempts"]]
        for token in _tokens(attempts):
            if type(token) is not int or token < 0:
                raise BadCapture(f"$.attempts: {token!r:.40} is not a token id")
            if is_ordinary(token) and not token_bytes.get(token):
                raise BadCapture(f"$.bytes has nothing for token {token}")
        return cls(_rules_from_json(data["rules"], len(attempts) - 1), attempts, token_bytes, data.get("note", ""))


def _tokens(attempts: Sequence[Sequence[Step]]) -> Iterable[int]:
    return itertools.chain.from_iterable(step.tokens for steps in attempts for step in steps)


def _steps(batches: list[list[int]], finish: Any) -> list[Step]:
    *earlier, last = batches or [[]]
    return [*map(Step, earlier), Step(last, finish)]


def _rules_to_json(rules: TurnOptions) -> dict[str, Any]:
    offer, answer = rules.tools, rules.answer_format
    return {
        "tools": [
            {"name": tool.name, "parameters": _needed(tool.parameters, tool.strict, "required")}
            | {flag: getattr(tool, flag) for flag in ("strict", "takes_text", "built_in")}
            for tool in offer.tools.values()
        ],
        "required": offer.required,
        "named": offer.named,
        "parallel": offer.parallel,
        "answer_format": answer and {"schema": _needed(answer.schema, answer.strict, "type"), "strict": answer.strict},
        "stop": list(rules.stop),
        "include_stop": rules.include_stop,
        "max_tokens": rules.max_tokens,
        "reasoning_budget": rules.reasoning_budget,
        "streamed": rules.streamed,
        "prefilled": bool(rules.prefill),  # its text is part of the prompt
        "passes_on_bad_json": rules.passes_on_bad_json,
        "hold_arguments": rules.hold_arguments,
        "loop_limits": rules.loop_limits and list(rules.loop_limits),
    }


def _needed(schema: Mapping[str, Any], strict: bool, otherwise: str) -> Any:
    """Schemas are part of the prompt, so keep only what decoding uses."""
    return _without_prose(schema) if strict else {key: schema[key] for key in schema.keys() & {otherwise}}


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


def _rules_from_json(data: Mapping[str, Any], resumes: int) -> TurnOptions:
    tools, answer = [Tool(**tool) for tool in data.get("tools", [])], data.get("answer_format")
    choice = {key: data[key] for key in ("required", "named", "parallel") if key in data}
    counts = {key: int(data[key]) for key in _COUNTS if data.get(key) is not None}
    # A capture without these keys was made by a server that held every call, and cut any repetition this early.
    limits = data.get("loop_limits", (1500, 1500))
    return TurnOptions(
        tools=ToolSet(tools, **choice),
        answer_format=JsonFormat(answer["schema"], answer.get("strict", False)) if answer else None,
        stop=tuple(data.get("stop", ())),
        include_stop=data.get("include_stop", False),
        max_tokens=counts.get("max_tokens"),
        reasoning_budget=counts.get("reasoning_budget"),
        streamed=data.get("streamed", False),
        prefill=" " * data.get("prefilled", False),
        passes_on_bad_json=data.get("passes_on_bad_json", True),
        resumes=resumes,
        hold_arguments=counts.get("hold_arguments"),
        loop_limits=limits and LoopLimits(*map(int, limits)),
    )
