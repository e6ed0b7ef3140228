"""Raw greedy tokens from /v1/completions, which no parser touches."""

import json
from typing import Any

from ..harmony.tokens import CALL, RETURN
from ..serving.read_ahead import shared_length
from .client import Client

MAX_TOKENS = 256
# This preface is longer than the attention window of 128 tokens. It has no date, so runs on different days agree.
_PREFACE = (
    "<|start|>system<|message|>You are a helpful assistant.\n\nReasoning: medium\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.\n"
    "Calls to these tools must go to the commentary channel: 'functions'.<|end|>"
    "<|start|>developer<|message|># Tools\n\n## functions\n\nnamespace functions {\n\n"
    "// Get the current weather in a city.\ntype get_weather = (_: {\ncity: string,\n}) => any;\n\n"
    "// Save text to a file, replacing whatever the file held before.\n"
    "type save_file = (_: {\n// Where to save it, relative to the project.\n"
    "path: string,\ntext: string,\n}) => any;\n\n"
    "} // namespace functions<|end|>"
)
QUESTIONS = {
    "rome": "What is the weather in Rome?",
    "save": "Save a limerick about a lighthouse to poem.txt.",
    "sum": "What is 17 times 23? Explain each step.",
    "code": "Write a Python function that tests whether a number is prime.",
    "list": "Name the planets in order, with one fact about each.",
}


def greedy_tokens(client: Client, model: str, extra_fields: dict[str, Any]) -> dict[str, list[int]]:
    """The token ids of the greedy reply to each question, by its name. Empty if the server gives no token ids."""
    found = {}
    for name, question in QUESTIONS.items():
        try:
            reply = json.loads(client.post("/v1/completions", _request(model, question) | extra_fields).text)
            found[name] = [int(token) for token in reply["choices"][0]["token_ids"]]
        except (ValueError, LookupError, TypeError):
            break
    return {name: tokens for name, tokens in found.items() if tokens}


def _request(model: str, question: str) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": f"{_PREFACE}<|start|>user<|message|>{question}<|end|><|start|>assistant",
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
        "detokenize": False,
        "stop_token_ids": [RETURN, CALL],
        "include_stop_str_in_output": True,
    }


def first_difference(one: list[int], other: list[int]) -> int | None:
    return None if one == other else shared_length(one, other)
