"""Code that calls upstream's adapter itself. Each test runs in a process that imports the host."""

import pytest

from support import hosts

SET_UP = """
import json, pytest, trtllm_harmony_fix
from cpu_rig import model
from support.harmony import *
from tensorrt_llm.serve.harmony_adapter import HarmonyAdapter, HarmonyStreamState
adapter = HarmonyAdapter(harmony_input=False, harmony_output=False)

def streamed(text, tools, size, choice="auto"):
    state, tokens = HarmonyStreamState("r", adapter.encoding, tools, choice), model.encode(text)
    return [d for i in range(0, len(tokens), size) for d in state.process_token_batch(tokens[i : i + size])]

def calls(messages):
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]
"""


def test_both_entry_points_read_every_case_with_no_stop_token(host):
    hosts.python(
        host,
        SET_UP
        + """
assert set(trtllm_harmony_fix.apply().values()) == {"applied"}
for case in CASES:
    expect, tools = case["expect"], [{"type": "function", "function": tool} for tool in case["tools"]]
    if expect["outcome"] in ("clean", "recovered"):
        output = case["output"].removesuffix("<|call|>")
        whole = adapter.harmony_output_to_openai(model.encode(output), tools, case["tool_choice"])
        assert (calls([whole]), whole["content"]) == (expect["tool_calls"], expect["content"] or ""), case["id"]
        for size in (1, 6):
            has_no_object = output.endswith("<|message|>")  # then only the stop token can release the call
            deltas = streamed(case["output"] if has_no_object else output, tools, size, case["tool_choice"])
            assert calls(deltas) == expect["tool_calls"], case["id"]
            assert "".join(d.get("content", "") for d in deltas) == (expect["content"] or ""), case["id"]

def whole(text):
    return adapter.harmony_output_to_openai(model.encode(text), TOOLS)

for read in (whole, lambda text: streamed(text, TOOLS, 6)):
    with pytest.raises(Exception, match="missing_recipient") as raised:
        read(NAMELESS_CALL.removesuffix("<|call|>"))
    assert not isinstance(raised.value, (ValueError, RuntimeError))  # upstream's callers swallow those

cut = adapter.harmony_output_to_openai(model.encode(SOUND_CALL)[:-3], TOOLS)
assert cut["_harmony_parsing_failed"] and "tool_calls" not in cut and cut["content"] == ""
assert calls(streamed(SOUND_CALL, None, 6)) == [{"name": "get_weather", "arguments": {"city": "Rome"}}]
""",
    )


@pytest.mark.slow
def test_hooks_can_be_applied_twice_and_undone(host):
    hosts.python(
        host,
        SET_UP
        + """
from tensorrt_llm.llmapi.llm import BaseLLM
from tensorrt_llm.serve.openai_server import OpenAIServer
def attributes():
    return [dict(vars(owner)) for owner in (BaseLLM, OpenAIServer, HarmonyAdapter, HarmonyStreamState)]
stock = attributes()
trtllm_harmony_fix.apply()
once = attributes()
trtllm_harmony_fix.apply()
assert attributes() == once != stock
trtllm_harmony_fix.undo()
assert attributes() == stock and not calls(streamed(RECOVERABLE_CALL[:-8], TOOLS, 6))
trtllm_harmony_fix.apply()
assert calls(streamed(RECOVERABLE_CALL[:-8], TOOLS, 6))
""",
    )
