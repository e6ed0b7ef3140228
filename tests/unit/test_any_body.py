"""A spoilt request gets a reply or a 400 in its dialect's shape, and never a failure of ours."""

import copy
import json

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from support import hosts
from support.harmony import CITY, ROME, TOOLS, json_schema
from support.responses import FLAT_TOOLS
from support.turns import VOCABULARY
from trtllm_harmony_fix.serving import replay
from trtllm_harmony_fix.serving.capture import Capture

PARTS = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": ROME}}
SHARED = {"model": "m", "temperature": 0.5, "stream": False, "max_tokens": 99, "thinking": {"type": "enabled"}}
BODIES = {
    "/v1/chat/completions": SHARED
    | {
        "messages": [
            {"role": "user", "content": PARTS},
            {"role": "assistant", "content": PARTS, "reasoning_details": [{"text": "Hm"}], "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Sun"},
        ],
        "tools": [*TOOLS, {"type": "custom", "custom": {"name": "c", "format": {"grammar": {"definition": "x"}}}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}},
        "response_format": json_schema(strict=True),
        "reasoning": {"effort": "low"},
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": SHARED
    | {
        "input": [
            {"role": "user", "content": PARTS},
            {"type": "reasoning", "id": "rs_1", "summary": PARTS, "encrypted_content": "plain.v1.SG0="},
            {"type": "function_call", "call_id": "1", "name": "get_weather", "arguments": ROME},
            {"type": "function_call_output", "call_id": "1", "output": PARTS},
            {"type": "mcp_call", "id": "2", "name": "f", "arguments": "{}", "output": "r"},
        ],
        "tools": [*FLAT_TOOLS, {"type": "namespace", "name": "n", "tools": FLAT_TOOLS}, {"type": "web_search"}],
        "tool_choice": {"type": "function", "name": "get_weather"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": CITY}},
        "instructions": "Rules.",
        "metadata": {"a": "b"},
        "include": ["reasoning.encrypted_content"],
    },
    "/v1/messages": SHARED
    | {
        "system": PARTS,
        "messages": [
            {"role": "user", "content": PARTS},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": PARTS}]},
        ],
        "tools": [{"name": "get_weather", "input_schema": CITY, "strict": True}],
        "tool_choice": {"type": "tool", "name": "get_weather"},
        "output_config": {"effort": "low", "format": {"schema": CITY}},
    },
}
JUNK = [
    None,
    True,
    -1,
    0,
    1.5,
    float("nan"),
    10**30,
    "",
    "x",
    "\ud83d",
    "none",
    [],
    [None],
    ["x"],
    [[]],
    {},
    {"\ud83d": {}},
]


@pytest.fixture(scope="module")
def client():
    capture = Capture.from_json(json.loads((hosts.TESTS / "stored" / "capture-v1.json").read_text()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay._Captures, "vocabulary", VOCABULARY)  # so that the prompt is written too
        with TestClient(replay.replay_app({"m": capture})) as client:
            yield client


@st.composite
def spoilt(draw):
    route = draw(st.sampled_from(list(BODIES)))
    holder = body = json.loads(json.dumps(BODIES[route]))
    while True:
        key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and draw(st.integers(0, 4))):
            holder[key] = copy.deepcopy(draw(st.sampled_from(JUNK)))
            return route, body
        holder = holder[key]


@given(spoilt())
def test_any_spoilt_body(client, request_):
    route, body = request_
    response = client.post(route, content=json.dumps(body))
    assert "internal_error" not in response.text and "NaN" not in response.text
    if response.status_code not in (200, 500):  # the capture need not fit a request's new rules
        assert response.status_code in (400, 404) and response.json()["error"]["message"].endswith(".")
        assert (response.json().get("type") == "error") == (route == "/v1/messages")
