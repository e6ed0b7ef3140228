"""A scripted gpt-oss: decides which tokens follow a prompt. The script format is in the README."""

import collections
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from openai_harmony import HarmonyEncodingName, load_harmony_encoding

ENCODING = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
START = "<|start|>assistant"
VOCABULARY_SIZE = 201088
TOKENS_PER_SLICE = 8192
LOOP = "!" * 4096
_MARKER = re.compile(r"rig:([\w.-]+)")
_LITERAL = re.compile(r"<\\\|(\w+)\\\|>")
_CODE = re.compile(r'(?P<comment>//.*|/\*(?s:.*?)\*/)|"(?:[^"\\\n]|\\.)*"|<\|end\|>|[\w.-]+|\S')
_VALUES = {"string": "Rome", "number": 1, "integer": 1, "boolean": True}
_attempts: collections.Counter[str] = collections.Counter()


def encode(text: str) -> list[int]:
    """`<|end|>` is the special token, `<\\|end\\|>` the same characters as text; each `!` of a run is token 0."""
    tokens = []
    for i, part in enumerate(_LITERAL.split(text)):
        if i % 2:
            tokens += ENCODING.encode(f"<|{part}|>", disallowed_special=())
            continue
        for piece in re.split(r"(!{2,})", part):
            tokens += [0] * len(piece) if piece.startswith("!!") else ENCODING.encode(piece, allowed_special="all")
    return tokens


def decode(tokens: Iterable[int]) -> str:
    """Ids that are not in the vocabulary are left out. Between slices, other threads can run."""
    known = [token for token in tokens if 0 <= token < VOCABULARY_SIZE]
    slices = (known[start : start + TOKENS_PER_SLICE] for start in range(0, len(known), TOKENS_PER_SLICE))
    return b"".join(bytes(ENCODING._inner.decode_bytes(part)) for part in slices).decode(errors="replace")


def script_name(prompt: str) -> str | None:
    return next(reversed(_MARKER.findall(prompt)), None)


def plan(prompt: str) -> tuple[dict, str, list[int]]:
    """Return the script, the part of this turn already in the prompt, and the tokens that the model says next."""
    last_input = max(prompt.rfind("<|start|>user"), prompt.rfind("<|start|>functions."), 0)
    prefix = prompt[last_input:].partition(START)[2]
    if not (turn := script_name(prompt)):
        script = json.loads(os.environ.get("RIG_SCRIPT", "null")) or _default_script(prompt)
        return script, prefix, encode(_continue(script, prefix))
    script = json.loads(Path(os.environ["RIG_DIR"], turn + ".json").read_text()) | {"name": turn}
    if "turns" in script:
        index = _turn_index(prompt, turn)
        script = {"name": turn, **(script["turns"][index] if 0 <= index < len(script["turns"]) else {})}
        turn += f"/{index}"
    _attempts[turn] += 1
    if prefix and script.get("then"):
        return script, prefix, encode(script["then"][min(_attempts[turn] - 2, len(script["then"]) - 1)])
    if "first" in script and _attempts[turn] == 1 and not prefix:
        return script, prefix, encode(script["first"]) if isinstance(script["first"], str) else script["first"]
    if script.get("stubborn") or _means_its_remark(script):
        first = script["first"]
        return script, prefix, encode(write_again(first if isinstance(first, str) else decode(first), prefix))
    return script, prefix, encode(_continue(script, prefix))


def _means_its_remark(script: dict) -> bool:
    """It stops at a remark, and the script gives it no call or answer to go on to."""
    last_message = str(script.get("first")).rpartition(START)[2]
    is_remark = last_message.startswith("<|channel|>commentary<|message|>") and last_message.endswith("<|return|>")
    return is_remark and not script.keys() & {"call", "answer"}


def write_again(output: str, prefix: str) -> str:
    """What a model that means `output`, damage and all, says after `prefix`."""
    if output.startswith(prefix):
        return output[len(prefix) :]
    done, _, tail = prefix.rpartition(START)
    messages = output.split(START)
    while len(messages) > 1 and messages[0].rpartition("<|message|>")[2] in done:
        del messages[0]
    rest = START.join(messages)
    if rest.startswith(tail):
        return rest[len(tail) :]
    header, opened, body = rest.partition("<|message|>")
    given_header, is_given, given_body = tail.partition("<|message|>")
    is_same_call = opened and is_given and "to=" in header and "to=" in given_header
    return body.removeprefix(given_body) if is_same_call else rest


def plan_nothing(prompt: str) -> tuple[dict, str, list[int]]:
    """For a request that only fills the cache. It is no attempt at the script's turn."""
    return {"name": script_name(prompt)}, "", encode(".")


def _turn_index(prompt: str, name: str) -> int:
    """The number of tool results since the marker. -1 for an agent's side request, such as for a title."""
    has_tools = "namespace functions {" in prompt
    return prompt.rpartition(f"rig:{name}")[2].count("<|start|>functions.") if has_tools else -1


def _default_script(prompt: str) -> dict:
    """With no script named: call the first tool, giving each required argument a plain value, or else answer."""
    tool = _first_tool(prompt)
    if shown := re.search(r"# Response Formats\n.*?^(\{.*?\})(?:$|<\|end\|>)", prompt, re.S | re.M):
        fields = json.loads(shown[1]).get("properties")
        answer = {key: _value_for(schema) for key, schema in fields.items()} if isinstance(fields, dict) else {}
        return {"name": None, "reasoning": "Answer in that format.", "answer": json.dumps(answer)}
    if not tool or "<|start|>functions." in prompt:
        return {"name": None, "reasoning": "Answer directly.", "answer": "Done."}
    return {"name": None, "reasoning": "Use the tool.", "call": tool}


def _value_for(schema: object) -> object:
    """A schema may be a boolean, and its type a list."""
    types = schema.get("type") if isinstance(schema, dict) else None
    return next(
        (value for name, value in _VALUES.items() if name in (types if isinstance(types, list) else [types])), []
    )


def _first_tool(prompt: str) -> dict | None:
    """A call of the first function in the prompt's TypeScript."""
    if (start := prompt.find("namespace functions {")) < 0:
        return None
    code = (match[0] for match in _CODE.finditer(prompt, start) if not match["comment"])
    for word in code:
        if word == "<|end|>":
            break
        if word == "type" and (name := next(code, "")) and [next(code, ""), next(code, "")] == ["=", "("]:
            has_fields = [next(code, ""), next(code, ""), next(code, "")] == ["_", ":", "{"]
            return {"name": name, "arguments": _required_fields(code) if has_fields else {}}
    return None


def _required_fields(code: Iterator[str]) -> dict:
    """Read up to the brace that closes an object type."""
    fields, key, before = {}, None, ""
    for word in code:
        if word == "}":
            break
        value = _required_fields(code) if word == "{" else _plain_value(word)
        if word == ":":
            key = None if before == "?" else before.strip('"')
        elif key is not None and word == "[":
            fields[key] = []
        elif key is not None and word not in "|(":
            fields.setdefault(key, value)
        before = word
    return fields


def _plain_value(type_name: str):
    if re.fullmatch(r'".*"|-?\d+(\.\d+)?|true|false', type_name):
        return type_name[1:-1] if type_name[0] == '"' else json.loads(type_name)
    return _VALUES.get(type_name, [])


def _continue(script: dict, prefix: str) -> str:
    """What a healthy model with the script's intent says after `prefix`."""
    if "!!!" in prefix:
        return LOOP
    call = script.get("call") or script.get("call_if_forced") or {"name": "unknown", "arguments": {}}
    bodies = {
        "analysis": script.get("reasoning", "Think.") + "<|end|>",
        "call": json.dumps(call["arguments"], ensure_ascii=False, separators=(",", ":")) + "<|call|>",
        "final": script.get("answer", "Done.") + "<|return|>",
    }
    headers = {
        "analysis": "<|channel|>analysis<|message|>",
        "call": f"<|channel|>commentary to=functions.{call['name']} <|constrain|>json<|message|>",
        "final": "<|channel|>final<|message|>",
    }
    goal = "call" if "call" in script else "final"
    ending = START + headers[goal] + bodies[goal]
    if prefix.endswith("<|end|>"):
        return ending
    done, _, tail = prefix.rpartition(START)
    header, opened, body = tail.partition("<|message|>")
    if opened:
        kind = "call" if "to=" in header else "analysis" if "analysis" in header else "final"
        rest = bodies[kind][len(body) :] if bodies[kind].startswith(body) else bodies[kind][bodies[kind].rindex("<|") :]
        return rest + (ending if kind == "analysis" else "")
    recipient_first = f" to=functions.{call['name']}<|channel|>commentary <|constrain|>json<|message|>"
    order = [goal, "final", "call"] if done else ["analysis", goal, "final", "call"]
    for kind, full in [*((kind, headers[kind]) for kind in order), ("call", recipient_first)]:
        if full.startswith(header):
            return full[len(header) :] + bodies[kind] + (ending if kind == "analysis" else "")
    return "<|message|>" + bodies["call" if "to=" in header else "final"]
