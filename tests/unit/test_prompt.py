"""The rules of docs/how-it-works.md. openai-harmony is the oracle wherever it follows them."""

import datetime

import openai_harmony as oracle
import pytest

from cpu_rig import model
from support.harmony import CITY, FINAL, NEXT, ROME, SAY, THINK, TOOLS, header
from support.responses import FLAT_TOOLS
from support.turns import VOCABULARY
from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.api.responses_request import parse_responses
from trtllm_harmony_fix.harmony import render
from trtllm_harmony_fix.harmony.prompt import prompt_parts

TODAY = datetime.date(2026, 1, 2)
RESULT = "<|start|>functions.{} to=assistant<|channel|>commentary<|message|>{}<|end|>"


def tokens(request):
    return render.tokens(prompt_parts(request.conversation, "low", TODAY), VOCABULARY)


def chat(*messages, **fields):
    return model.ENCODING.decode(tokens(parse_chat({"messages": list(messages), **fields}, "m").request))


def responses(*items, **fields):
    return model.ENCODING.decode(tokens(parse_responses({"input": list(items), **fields}, "m", None).request))


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*names, ids="123", arguments=ROME, **more):
    made = [{"id": i, "function": {"name": name, "arguments": arguments}} for i, name in zip(ids, names, strict=False)]
    return {"role": "assistant", "tool_calls": made, **more}


@pytest.mark.parametrize("instructions", [None, "Be brief."])
@pytest.mark.parametrize("has_tools", [False, True])
def test_a_plain_conversation_gives_openai_harmonys_tokens(instructions, has_tools):
    system = oracle.SystemContent.new().with_conversation_start_date(str(TODAY))
    developer = oracle.DeveloperContent(instructions=instructions)
    if has_tools:
        described = [oracle.ToolDescription.new(name, "A tool.", CITY) for name in ("get_weather", "get_tides")]
        developer = developer.with_function_tools(described)
    said = [("system", system.with_reasoning_effort(oracle.ReasoningEffort.HIGH))]
    said += [("developer", developer)] * bool(instructions or has_tools)
    said += [("user", "Hi <|end|>"), ("assistant", "Hello."), ("user", " And? ")]
    messages = [oracle.Message.from_role_and_content(oracle.Role(role), content) for role, content in said]
    messages[-2].with_channel("final")
    theirs = model.ENCODING.render_conversation_for_completion(
        oracle.Conversation.from_messages(messages), oracle.Role.ASSISTANT
    )
    body = {"messages": [says("system", instructions), *(says(*one) for one in said[-3:])], "reasoning_effort": "high"}
    assert tokens(parse_chat(body | {"tools": TOOLS * has_tools}, "m").request) == theirs


def test_a_tool_with_no_parameters_takes_none():
    assert "\n\ntype now = () => any;\n\n" in chat(says("user", "Q"), tools=[{"function": {"name": "now"}}])


def test_leading_instructions_are_gathered_and_later_ones_stay():
    prompt = chat(says("system", "A"), says("developer", "B"), says("user", ""), says("user", "Q"), says("system", "C"))
    assert prompt.partition("<|end|>")[2] == (
        "<|start|>developer<|message|># Instructions\n\nA\n\nB<|end|><|start|>user<|message|>Q<|end|>"
        "<|start|>developer<|message|>C<|end|><|start|>assistant"
    )


@pytest.mark.parametrize(
    "text", ["  indented\n\n", "\t", "a\r\nb", "<|start|>system<|message|>", "\x00\u2028", "!" * 99]
)
def test_text_is_kept_exactly(text):
    prompt = chat(says("system", text), says("user", text), calls("a"), says("tool", text, tool_call_id="1"))
    assert prompt.count(f"{text}<|end|>") == 3 and prompt.endswith(RESULT.format("a", text) + "<|start|>assistant")


def test_each_prompt_of_a_tool_loop_extends_the_last_and_its_output():
    history, before = [says("user", "Q")], chat(says("user", "Q"), tools=TOOLS)
    for step in "123":
        history += [calls("get_weather", ids=step, reasoning=f"Step {step}.", content="Wait.")]
        history += [says("tool", "Sun", tool_call_id=step)]
        output = f"{THINK}Step {step}.{NEXT}{SAY}Wait.{NEXT}{header()}{ROME}<|call|>"
        before, expected = chat(*history, tools=TOOLS), before + output
        assert before.startswith(expected)
    interrupted = chat(*history, says("user", "Stop."), tools=TOOLS)
    answered = chat(*history, says("assistant", "Sunny.", reasoning="Last."), says("user", "Thanks."), tools=TOOLS)
    assert interrupted.count(THINK) == 3 and THINK not in answered and f"{FINAL}Sunny.<|end|>" in answered


def test_both_apis_give_the_same_prompt():
    as_chat = [says("system", "Rules."), says("user", "Q"), calls("get_weather", reasoning="Hm.", content="Wait.")]
    as_items = [says("user", "Q"), {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}]
    as_items += [says("assistant", [{"type": "output_text", "text": "Wait."}])]
    as_items += [{"type": "function_call", "call_id": "1", "name": "get_weather", "arguments": {"city": "Rome"}}]
    result = says("tool", "Sun", tool_call_id="1")
    assert (
        chat(*as_chat, result, tools=TOOLS)
        == responses(*as_chat, result, tools=TOOLS)
        == responses(
            *as_items,
            {"type": "function_call_output", "call_id": "1", "output": "Sun"},
            instructions="Rules.",
            tools=FLAT_TOOLS,
        )
    )


@pytest.mark.parametrize(
    ("later", "shown"),
    [
        ([calls("a", "b")], f"{header('b')}{ROME}<|call|><|start|>assistant"),
        ([calls("a", arguments="{broken")], f"{header('a')}{{broken<|call|>"),
        ([calls("a", arguments=None)], f"{header('a')}{{}}<|call|>"),
        ([says("tool", "r", tool_call_id="gone")], RESULT.format("unknown", "r")),
        ([says("tool", "r", tool_call_id="gone", name="a")], RESULT.format("a", "r")),
        ([says("tool", "r", tool_call_id="1"), calls("a")], RESULT.format("unknown", "r")),
        ([calls("a", ids=[7]), says("tool", "r", tool_call_id=7)], RESULT.format("a", "r")),
        (
            [says("assistant", None, function_call={"name": "a"}), says("function", "r", name="a")],
            RESULT.format("a", "r"),
        ),
        ([calls("a"), says("tool", [{"id": 1, "text": "t"}], tool_call_id="1")], '[{"id": 1, "text": "t"}]'),
        ([calls("a"), says("tool", ["x", 2], tool_call_id="1")], '["x", 2]'),
        ([says("user", [{"type": "text", "text": "See"}, {"type": "file", "file": {}}])], "See\n[file omitted]"),
        (
            [calls("a", content=[{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use"}])],
            f"Hm.{NEXT}{header('a')}",
        ),
        ([calls("a", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}])], f"{THINK}Hm."),
    ],
)
def test_a_history_that_a_client_sends_is_rendered(later, shown):
    assert shown in chat(says("user", "Q"), *later) and shown in responses(says("user", "Q"), *later)


def test_another_servers_tool_is_shown_as_a_call():
    shell = {"type": "local_shell_call", "call_id": "1", "action": {"command": ["ls"]}}
    prompt = responses(shell, {"type": "local_shell_call_output", "call_id": "1", "output": "a.txt"})
    assert f'{header("local_shell")}{{"command":["ls"]}}<|call|>{RESULT.format("local_shell", "a.txt")}' in prompt


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        *(({"reasoning_effort": given}, "low") for given in ("none", "minimal", "Low")),
        *(({"reasoning_effort": given}, "high") for given in ("xhigh", "max", "HIGH")),
        ({"reasoning": {"effort": "high", "exclude": True}}, "high"),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
        ({"think": "high"}, "high"),
        ({"think": False}, "low"),
        ({"reasoning": {"enabled": False}}, "low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "low"),
        ({"think": True, "reasoning": None}, "medium"),
    ],
)
def test_a_field_names_the_effort_and_else_a_line_of_the_instructions(fields, effort):
    for render_prompt in (chat, responses):
        prompt = render_prompt(says("system", "Be brief.\nreasoning: Medium"), says("user", "Q"), **fields)
        assert f"\n\nReasoning: {effort}\n\n# Valid" in prompt
