"""A spoilt capture is refused with a reason, or read and played to an end."""

import copy
import json

from hypothesis import given
from hypothesis import strategies as st

from support import hosts
from support.harmony import CITY, json_schema, tool
from support.turns import play
from trtllm_harmony_fix.base.stored import BadStoredFile
from trtllm_harmony_fix.cli.explain import explain
from trtllm_harmony_fix.serving.capture import Capture

STORED = (hosts.TESTS / "stored" / "capture-v1.json").read_text()
scalars = st.none() | st.booleans() | st.integers(-1, 10**30) | st.floats() | st.text(max_size=4)
hints = st.sampled_from([0, 1, 1.0, 200002, 200008, "stop", "length", "get_weather", "ff", "\ud800", {"schema": {}}])
values = st.recursive(
    scalars | hints, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
)


@st.composite
def spoilt(draw):
    capture = json.loads(STORED)
    for _ in range(draw(st.integers(1, 3))):
        holder = capture
        while holder:
            key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
            if isinstance(holder[key], dict | list) and draw(st.integers(0, 5)):
                holder = holder[key]
                continue
            if draw(st.integers(0, 3)):
                holder[key] = copy.deepcopy(draw(hints | values))  # a later round may spoil it too
            else:
                del holder[key]
            break
    return capture


@given(spoilt())
def test_any_spoilt_capture(data):
    try:
        capture = Capture.from_json(data)
    except BadStoredFile as refusal:
        assert str(refusal)
        return
    explanation = explain(capture)
    assert "internal_error" not in explanation.to_json()["faults"]
    "".join([*explanation.token_lines(), *explanation.result_lines()]).encode()


def test_every_rule_survives_a_capture():
    rules = {"tools": [tool(strict=True)], "tool_choice": "required", "parallel_tool_calls": False, "stop": ["x"]}
    rules |= {"response_format": json_schema(strict=True), "max_tokens": 90, "thinking_token_budget": 5, "stream": True}
    turn = play("<|channel|>analysis<|message|>🦩", **rules).turn
    written = Capture.of(turn.options, turn.history.attempts, turn.vocabulary).to_json()
    read = Capture.from_json(json.loads(json.dumps(written)))
    assert read.to_json() == written and explain(read).to_json()["faults"] == [f.code for f in turn.history.faults]
    assert read.options.tools.tools.keys() == turn.options.tools.tools.keys()
    assert [
        (o.tools.required, o.tools.parallel, o.tools["get_weather"].parameters) for o in (read.options, turn.options)
    ] == [(True, False, CITY)] * 2
