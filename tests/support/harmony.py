"""Pieces of Harmony text, tools and cases that many tests use."""

import json
from pathlib import Path

CASES_FILE = Path(__file__).parent.parent / "cases" / "outputs.jsonl"
CASES = [json.loads(line) for line in CASES_FILE.read_text(encoding="utf-8").splitlines()]

NEXT = "<|end|><|start|>assistant"
THINK = "<|channel|>analysis<|message|>"
SAY = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
THOUGHT = f"{THINK}Need the weather.{NEXT}"
ROME = '{"city":"Rome"}'


def header(name="get_weather"):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"


SOUND_CALL = f"{THOUGHT}{header()}{ROME}<|call|>"
RECOVERABLE_CALL = SOUND_CALL.replace("json<|message|>", "json")
NAMELESS_CALL = SOUND_CALL.replace("get_weather", "!!!")
WANTS_ROME = {"reasoning": "Need the weather.", "call": {"name": "get_weather", "arguments": {"city": "Rome"}}}

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def tool(name="get_weather", parameters=CITY, **more):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **more}}


TOOLS = [tool(), tool("get_tides")]


def json_schema(schema=CITY, **more):
    return {"type": "json_schema", "json_schema": {"name": "place", "schema": schema, **more}}
