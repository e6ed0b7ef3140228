"""Writes the demo's captures from the Harmony text below, in steps of the sizes that Eagle3 gives."""

import itertools
import json
from pathlib import Path

from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.cli import demo
from trtllm_harmony_fix.cli.turn_files import encode_harmony, load_vocabulary
from trtllm_harmony_fix.serving.capture import Capture
from trtllm_harmony_fix.serving.rome import ROME_REQUEST
from trtllm_harmony_fix.turn.engine import Step

OPENING = "<|channel|>analysis<|message|>Need the weather in Rome.<|end|><|start|>assistant<|channel|>commentary"
TURNS = {
    "rome-recovered": (
        "A header that lost its <|message|> token. It has one reading, so the call is recovered.",
        [(OPENING + ' to=functions.get_weather <|constrain|>json{"city":"Rome"}<|call|>', "stop")],
    ),
    "rome-resumed": (
        "A header whose tool name is overwritten. Guessing would invent a call, so the turn is resumed.",
        [
            (OPENING + " to=functions.!!! <|constrain|>json<|message|>", None),
            ('.get_weather <|constrain|>json<|message|>{"city":"Rome"}<|call|>', "stop"),
        ],
    ),
}


def steps(text, finish):
    tokens, batches = encode_harmony(text, load_vocabulary()), []
    for size in itertools.chain([1], itertools.cycle([6, 3, 5])):  # prefill gives one token
        if not tokens:
            return [*map(Step, batches[:-1]), Step(batches[-1], finish)]
        batches.append(tokens[:size])
        tokens = tokens[size:]


def captures():
    options = parse_chat(ROME_REQUEST, "").request.options
    return {
        name: Capture.of(options, [steps(*attempt) for attempt in attempts], load_vocabulary(), note)
        for name, (note, attempts) in TURNS.items()
    }


if __name__ == "__main__":
    for name, capture in captures().items():
        Path(demo.__file__).with_name("captures").joinpath(f"{name}.json").write_text(
            json.dumps(capture.to_json()) + "\n"
        )
