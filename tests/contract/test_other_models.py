import json

import pytest

from support import hosts
from support.harmony import TOOLS
from trtllm_harmony_fix.serving.other_models import lost_call_in

LOST = '<tool_call>\n{"name": "get_weather", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_a_call_left_as_text_is_counted_and_passed_on_unchanged(host, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}))
    with hosts.serve(host, model=tmp_path) as server:
        assert server.chat(server.script(first=LOST)).content.startswith(LOST) and "--tool_parser" not in server.log()
        assert server.chat(server.script(first="No call."), tools=TOOLS).content.startswith("No call.")
        for stream in (False, True):
            assert server.chat(server.script(first=LOST), tools=TOOLS, stream=stream).content.startswith(LOST)
        assert server.chat("Hi", tools=TOOLS, thinking_token_budget=5).status == 400
        assert hosts.eventually(lambda: hosts.status(server)["counters"]["faults"] == {"call_left_as_text": 2})
        assert server.log().count("no --tool_parser is set") == 1


@pytest.mark.parametrize(
    ("reply", "lost"),
    [
        ({"id": "r", "choices": [{"message": {"content": LOST, "tool_calls": [{}]}}]}, None),
        ({"id": "r", "choices": [{"message": {"reasoning_content": "<function=f>", "tool_calls": []}}]}, "r"),
        ({"id": "r", "output": [{"id": "m", "content": [{"text": "[TOOL_CALLS] f"}]}]}, "r"),
        ({"id": "r", "instructions": LOST, "output": []}, None),
    ],
)
def test_what_counts_as_a_lost_call(reply, lost):
    assert lost_call_in(json.dumps(reply).encode()) == lost
