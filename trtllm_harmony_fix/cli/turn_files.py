"""Reads turns from users' files: captures, reports, token ids, Harmony text and cases. Each becomes a capture."""

import functools
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..api.chat_request import parse_chat
from ..api.errors import BadRequest
from ..base.files import BadInput, json_values, read_json, read_text
from ..base.stored import BadStoredFile
from ..harmony.tokens import BANG, MARKERS, START, Vocabulary
from ..harmony.tools import ToolSet
from ..launch.vocabulary import SET_IT, provide_vocabulary
from ..serving.capture import Capture
from ..turn.engine import Step
from ..turn.options import TurnOptions

REPORT_FORMAT = "trtllm-harmony-report"
_TOKEN_OF = {marker: token for token, marker in MARKERS.items()}
_MARKER = "|".join(map(re.escape, _TOKEN_OF))
_PIECE = re.compile(rf"({_MARKER}|<\\\|\w+\\\|>|!{{2,}})")
_CASE_LINE = re.compile(r'^[ \t]*\{.*"output" *: *".*<\|', re.MULTILINE)
_LINE_BREAKS = re.compile(r"(?<=\|>)\s*\n\s*(?=<\|start\|>)")


class FileTurn(NamedTuple):
    id: Any
    capture: Capture
    is_case: bool = False


@functools.cache
def load_vocabulary() -> Vocabulary:
    import openai_harmony

    if (finding := provide_vocabulary(None)).level == "error":
        raise BadInput(f"{finding.message} {SET_IT}")
    try:
        return Vocabulary.of(openai_harmony.load_harmony_encoding("HarmonyGptOss"))
    except openai_harmony.HarmonyError as error:
        raise BadInput(f"The vocabulary could not be downloaded ({error}). {SET_IT}") from error


def encode_harmony(text: str, vocabulary: Vocabulary) -> list[int]:
    r"""`<|end|>` is the special token and `<\|end\|>` the same characters as text. Each `!` of a run is token 0."""
    tokens = []
    for index, piece in enumerate(_PIECE.split(text)):
        if index % 2 == 0:
            tokens += vocabulary.encode(piece)
        elif piece in _TOKEN_OF:
            tokens.append(_TOKEN_OF[piece])
        else:
            tokens += [BANG] * len(piece) if piece[0] == "!" else vocabulary.encode(piece.replace("\\", ""))
    return tokens


def _captures_in(path: Path, line: int, value: Any) -> list[Capture]:
    """The captures in a JSON value, which is either one capture or a report."""
    is_report = isinstance(value, dict) and value.get("format") == REPORT_FORMAT
    if is_report and not (isinstance(value.get("captures"), list) and value["captures"]):
        raise BadInput.at(path, line, "the report holds no capture")
    try:
        return [Capture.from_json(one) for one in (value["captures"] if is_report else [value])]
    except BadStoredFile as error:
        raise BadInput.at(path, line, str(error)) from error


def read_captures(path: Path) -> list[Capture]:
    return _captures_in(path, *read_json(path))


def read_turns(path: Path, offer: ToolSet) -> list[FileTurn]:
    """Reads every turn in a file.

    `offer` gives the tools for token ids and Harmony text, which do not list their own.
    """
    text = read_text(path)
    looks_like_json = text.lstrip()[0] in "{[" and not re.search(rf"(?:{_MARKER})\s*$", text)
    if not (looks_like_json or _CASE_LINE.search(text)) and path.suffix not in (".json", ".jsonl"):
        if not re.search(_MARKER, text):
            raise BadInput.at(
                path, 1, "not a capture, a list of token ids, a file of cases, or text with Harmony markers"
            )
        harmony = _LINE_BREAKS.sub("", re.sub(r"^\s*\n|\n\s*$|(?<=\|>)\s+$", "", text))
        return [FileTurn(path.name, _raw_turn(encode_harmony(harmony, load_vocabulary()), offer))]
    values = list(json_values(path, text))
    if len(values) == 1 and isinstance(items := values[0][1], list) and items and isinstance(items[0], dict):
        values = [(values[0][0], item) for item in items]
    return [turn for line, value in values for turn in _turns_in(path, line, value, offer)]


def _turns_in(path: Path, line: int, value: Any, offer: ToolSet) -> list[FileTurn]:
    if isinstance(value, list):
        for index, token in enumerate(value):
            if type(token) is not int or token < 0:
                raise BadInput.at(path, line, f"item {index + 1} of the list, {token!r:.40}, is not a token id")
        if not value:
            raise BadInput.at(path, line, "the list holds no token ids")
        return [FileTurn(path.name, _raw_turn(value, offer))]
    if not isinstance(value, dict):
        raise BadInput.at(path, line, "expected a capture, a case or a list of token ids")
    if "format" in value or "attempts" in value:
        return [FileTurn(path.name, capture) for capture in _captures_in(path, line, value)]
    try:
        return [FileTurn(value.get("id", f"line {line}"), _case(value), is_case=True)]
    except BadRequest as error:
        raise BadInput.at(path, line, str(error)) from error


def _case(case: dict[str, Any]) -> Capture:
    if not isinstance(output := case.get("output"), str):
        raise BadRequest("output", "is missing." if output is None else "must be a string.")
    if (finish := case.get("engine_finish", "stop")) not in ("stop", "length"):
        raise BadRequest("engine_finish", 'must be "stop" or "length".')
    request = {key: case.get(key) for key in ("tools", "tool_choice", "response_format")}
    if isinstance(tools := request["tools"], list):  # a case may leave out the `function` wrapper
        request["tools"] = [{"function": t} if isinstance(t, dict) and "function" not in t else t for t in tools]
    options = parse_chat(request | {"messages": [{"role": "user"}]}, "").request.options
    return _one_attempt(options, encode_harmony(output, load_vocabulary()), finish)


def _raw_turn(tokens: list[int], offer: ToolSet) -> Capture:
    role = [START, *load_vocabulary().encode("assistant")]  # the prompt's last tokens, which people often copy too
    return _one_attempt(TurnOptions(offer), tokens[len(role) :] if tokens[: len(role)] == role else tokens, "stop")


def _one_attempt(options: TurnOptions, tokens: list[int], finish: Literal["stop", "length"]) -> Capture:
    return Capture.of(options, [[Step(tokens, finish)]], load_vocabulary())
