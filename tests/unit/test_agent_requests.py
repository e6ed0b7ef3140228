"""What agents send beyond plain chat, on every route: hosted tools, untidy histories, and hidden reasoning."""

import datetime
import itertools
import json

import pytest
from starlette.testclient import TestClient

from cpu_rig import model
from support.harmony import FINAL, ROME, SAY, SOUND_CALL, THINK, TOOLS, header
from support.messages import ANTHROPIC_TOOLS
from support.responses import FLAT_TOOLS
from support.turns import VOCABULARY
from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.api.errors import BadRequest
from trtllm_harmony_fix.api.messages_request import parse_messages
from trtllm_harmony_fix.api.responses_request import parse_responses
from trtllm_harmony_fix.harmony import render
from trtllm_harmony_fix.harmony.prompt import prompt_parts
from trtllm_harmony_fix.harmony.tools import Tool, ToolSet
from trtllm_harmony_fix.serving.capture import Capture
from trtllm_harmony_fix.serving.replay import replay_app
from trtllm_harmony_fix.turn.engine import Step
from trtllm_harmony_fix.turn.options import TurnOptions

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
PARSERS = {
    "chat": parse_chat,
    "responses": lambda body, served: parse_responses(body, served, None),
    "messages": parse_messages,
}
FUNCTIONS = {"chat": TOOLS, "responses": FLAT_TOOLS, "messages": ANTHROPIC_TOOLS}
QUESTION = {"role": "user", "content": "Q"}
RESULT = "<|start|>functions.{} to=assistant<|channel|>commentary<|message|>{}<|end|>"
on_every_route = pytest.mark.parametrize("api", ROUTES)


def body_of(api, messages=(QUESTION,), **fields):
    return {"input" if api == "responses" else "messages": list(messages), "max_tokens": 500, **fields}


def read(api, messages=(QUESTION,), **fields):
    return PARSERS[api](body_of(api, messages, **fields), "m").request


def prompt(api, *messages, **fields):
    parts = prompt_parts(read(api, messages, **fields).conversation, "low", datetime.date(2026, 1, 2))
    return model.ENCODING.decode(render.tokens(parts, VOCABULARY))


def calls(api, *made):
    """Each is `(id, tool, arguments)`."""
    if api == "responses":
        return [{"type": "function_call", "call_id": i, "name": name, "arguments": text} for i, name, text in made]
    if api == "messages":
        blocks = [{"type": "tool_use", "id": i, "name": name, "input": json.loads(text)} for i, name, text in made]
        return [{"role": "assistant", "content": blocks}]
    listed = [{"id": i, "function": {"name": name, "arguments": text}} for i, name, text in made]
    return [{"role": "assistant", "tool_calls": listed}]


def result(api, call_id, text):
    return {
        "chat": {"role": "tool", "tool_call_id": call_id, "content": text},
        "responses": {"type": "function_call_output", "call_id": call_id, "output": text},
        "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]},
    }[api]


def answered(tool, arguments, text):
    return f"{header(tool)}{arguments}<|call|>{RESULT.format(tool, text)}"


@on_every_route
def test_claude_codes_attribution_is_dropped_however_a_router_passes_it_on(api):
    line = "x-anthropic-billing-header: cc_version=2.1.3a; cc_entrypoint=cli; cch=1a2b3;"
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    joined = [f"{line}{between}Be brief." for between in ("\n", "\r\n", "\n\n", " ", "")]
    wanted = prompt(api, {"role": "system", "content": "Be brief."}, QUESTION)
    for content in [blocks, *joined, f"{line[:-1]}\nBe brief.", "x-anthropic-billing-header: new form\nBe brief."]:
        assert prompt(api, {"role": "system", "content": content}, QUESTION) == wanted
    assert prompt(api, *({"role": "system", "content": text} for text in (line, "Be brief.")), QUESTION) == wanted
    if field := {"responses": "instructions", "messages": "system"}.get(api):
        assert prompt(api, QUESTION, **{field: joined[0]}) == wanted
    quoted = prompt(api, {"role": "system", "content": f"Explain {line}"}, {"role": "user", "content": line})
    assert quoted.count(line) == 2


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_model_identity_replaces_the_first_line_alone(api):
    usual = prompt(api, QUESTION)
    named = prompt(api, QUESTION, chat_template_kwargs={"model_identity": "You are Marlin."})
    assert named == "<|start|>system<|message|>You are Marlin.\n" + usual.partition("\n")[2]
    assert prompt(api, QUESTION, chat_template_kwargs={"model_identity": ""}) == usual


@on_every_route
def test_results_in_any_order_stand_directly_after_their_calls(api):
    made = [(i, "f", f'{{"n":"{i}"}}') for i in "abc"]
    wanted = "<|start|>assistant".join(answered(name, text, i.upper()) for i, name, text in made)
    for order in itertools.permutations("abc"):
        assert wanted in prompt(api, QUESTION, *calls(api, *made), *(result(api, i, i.upper()) for i in order))


@on_every_route
def test_a_result_that_comes_after_the_user_spoke_still_follows_its_call(api):
    text = prompt(
        api, QUESTION, *calls(api, ("a", "f", ROME)), {"role": "user", "content": "Hurry."}, result(api, "a", "A")
    )
    assert f"{answered('f', ROME, 'A')}<|start|>user<|message|>Hurry." in text


@on_every_route
@pytest.mark.parametrize("call_id", ["same", ""])
def test_calls_that_share_an_id_are_answered_in_order_and_one_result_goes_to_the_nearest(api, call_id):
    made = calls(api, (call_id, "f", ROME), (call_id, "g", "{}"))
    both = prompt(api, QUESTION, *made, result(api, call_id, "A"), result(api, call_id, "B"))
    assert answered("f", ROME, "A") in both and answered("g", "{}", "B") in both
    assert answered("g", "{}", "A") in prompt(api, QUESTION, *made, result(api, call_id, "A"))


@pytest.mark.parametrize("key", ["name", "tool_name"])
def test_results_with_no_id_go_by_their_tool(key):
    results = [{"role": "tool", key: name, "content": name.upper()} for name in "gf"]
    text = prompt("chat", QUESTION, *calls("chat", ("1", "f", ROME), ("2", "g", ROME)), *results)
    assert answered("f", ROME, "F") in text and answered("g", ROME, "G") in text


def test_text_between_a_call_and_its_result_is_no_answer():
    thought, said = {"type": "reasoning", "content": "Hm."}, {"role": "assistant", "content": "Wait."}
    text = prompt(
        "responses", QUESTION, thought, *calls("responses", ("a", "f", ROME)), said, result("responses", "a", "A")
    )
    assert f"{THINK}Hm." in text and f"{answered('f', ROME, 'A')}<|start|>assistant{SAY}Wait." in text


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_phase_picks_the_channel_and_only_the_end_of_a_turn_drops_reasoning(api):
    def said(phase):
        return {"role": "assistant", "content": "So.", "reasoning": "Hm.", "phase": phase}

    assert f"{THINK}Hm.<|end|><|start|>assistant{SAY}So." in prompt(api, QUESTION, said("commentary"), QUESTION)
    text = prompt(api, QUESTION, said("final_answer"), *calls(api, ("a", "f", ROME)))
    assert f"{THINK}Hm.<|end|><|start|>assistant{FINAL}So." in text
    for phase in ("final_answer", "a phase of next year"):
        text = prompt(api, QUESTION, said(phase), QUESTION)
        assert f"{FINAL}So." in text and THINK not in text


@on_every_route
@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"role": "narrator", "content": "Rain."}, "<|start|>user<|message|>[narrator]\nRain.<|end|>"),
        ({"role": "developer", "content": "Rain."}, "<|start|>developer<|message|>Rain.<|end|>"),
        ({"role": "user", "content": [{"type": "memo", "text": 'A "b"\nc'}]}, '<|message|>A "b"\nc<|end|>'),
        ({"role": "user", "content": [{"type": "hologram", "bytes": "AAAA"}]}, "<|message|>[hologram omitted]<|end|>"),
        ({"role": "assistant", "content": [{"type": "memo", "content": [{"text": "Rain."}]}]}, f"{FINAL}Rain.<|end|>"),
    ],
)
def test_an_unknown_role_or_part_shows_its_text_or_a_placeholder(api, message, shown):
    assert shown in prompt(api, QUESTION, message, QUESTION)


def test_another_templates_words_for_the_assistant_and_a_tool():
    made = calls("chat", ("a", "f", ROME))[0] | {"role": "model"}
    assert answered("f", ROME, "A") in prompt("chat", QUESTION, made, result("chat", "a", "A") | {"role": "ipython"})


@pytest.mark.parametrize(
    ("item", "shown"),
    [
        ({"type": "memo", "content": [{"type": "input_text", "text": "Rain."}]}, "user<|message|>Rain.<|end|>"),
        ({"type": "compaction", "encrypted_content": "gAAAA"}, "user<|message|>[compaction omitted]<|end|>"),
        ({"type": "program_output", "call_id": "a", "result": "7"}, RESULT.format("unknown", "7")),
        ({"type": "agent_message", "author": "/lead", "content": "Go."}, "user<|message|>[from /lead]\nGo.<|end|>"),
    ],
)
def test_an_item_of_any_type_is_shown(item, shown):
    assert shown in prompt("responses", QUESTION, item)


def test_a_request_to_compact_is_refused_and_names_the_way_on():
    with pytest.raises(BadRequest, match="trtllm-harmony connect") as refused:
        read("responses", [QUESTION, {"type": "compaction_trigger"}])
    assert (refused.value.status, refused.value.code) == (400, "unsupported_parameter")


def test_tools_are_shown_where_they_were_added_and_only_once():
    weather, tides = FLAT_TOOLS
    more = {"type": "additional_tools", "role": "developer", "tools": FLAT_TOOLS}
    assert prompt("responses", more, QUESTION) == prompt("responses", QUESTION, tools=FLAT_TOOLS)
    before, after = (
        prompt("responses", QUESTION, tools=[weather]),
        prompt("responses", QUESTION, more, more, tools=[weather]),
    )
    assert after.startswith(before.removesuffix("assistant"))
    assert [after.count(f"type {tool['name']} ") for tool in (weather, tides)] == [1, 1]
    assert "namespace" not in prompt("responses", QUESTION, more, tool_choice="none")


def test_on_messages_a_deferred_tool_is_shown_where_it_was_found():
    weather, tides = ANTHROPIC_TOOLS
    found = result("messages", "a", [{"type": "tool_reference", "tool_name": "get_tides"}])
    later = [*calls("messages", ("a", "get_weather", ROME)), found]
    after = prompt("messages", QUESTION, *later, tools=[tides | {"defer_loading": True}, weather])
    assert after.startswith(prompt("messages", QUESTION, tools=[weather])) and after.count("type get_tides ") == 1


def test_on_messages_a_block_can_add_or_remove_a_tool():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    weather, tides = ANTHROPIC_TOOLS
    by_name = {"type": "tool_reference", "name": "get_weather"}
    history = [QUESTION, change("addition", type="tool_definition", definition=tides), change("removal", **by_name)]
    assert list(read("messages", history, tools=[weather]).options.tools.tools) == ["get_tides"]
    assert "get_weather" not in prompt("messages", *history, tools=[weather])
    text = prompt("messages", *history, change("addition", **by_name), tools=[weather])
    assert text.index(">Q<") < text.index("type get_tides") < text.index("type get_weather")


def test_a_configuration_update_changes_the_tools_the_effort_and_the_format():
    crm = {"type": "namespace", "name": "crm", "tools": FLAT_TOOLS}
    gone = [{"type": "namespace", "name": "crm"}, {"type": "function", "name": "get_tides"}]
    update = {"type": "configuration_update", "tools": {"remove": gone, "add": [{"type": "custom", "name": "sh"}]}}
    update |= {"reasoning": {"effort": "high"}, "text": {"format": {"type": "json_object"}}}
    request = read("responses", [QUESTION, update], tools=[crm, *FLAT_TOOLS], reasoning={"effort": "low"})
    assert (list(request.options.tools.tools), request.conversation.effort) == (["get_weather", "sh"], "high")
    assert request.options.answer_format.schema == {"type": "object"}
    replaced = {"type": "configuration_update", "tools": {"replace": FLAT_TOOLS[1:]}}
    assert list(read("responses", [QUESTION, replaced], tools=[crm]).options.tools.tools) == ["get_tides"]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_namespaces_description_and_a_grammar_are_shown_as_written(api):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "a" b\nb: /\\d/\n'}}
    members = [*FLAT_TOOLS, {"type": "custom", "name": "edit", "format": grammar}]
    text = prompt(api, QUESTION, tools=[{"type": "namespace", "name": "crm", "description": "Live.", "tools": members}])
    assert text.count("Live.") == 1 and "// About the tools named crm__*: Live.\n" in text
    assert '// Text in this lark grammar:\n// start: "a" b\n// b: /\\d/\ninput: string' in text


HOSTED = [
    ("chat", {"tools": [{"type": "web_search"}]}),
    ("chat", {"web_search_options": {}}),
    *(("responses", {"tools": [{"type": kind}]}) for kind in ("web_search_preview", "code_interpreter", "tool_search")),
    ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ("messages", {"mcp_servers": [{"type": "url", "name": "a"}]}),
]


@pytest.mark.parametrize(("api", "fields"), HOSTED)
def test_a_hosted_tool_is_left_out_beside_others_and_refused_alone(api, fields):
    beside = fields | {"tools": fields.get("tools", []) + FUNCTIONS[api]}
    assert prompt(api, QUESTION, **beside) == prompt(api, QUESTION, tools=FUNCTIONS[api])
    assert not read(api, tool_choice={"type": "none"}, **fields).options.tools
    with pytest.raises(BadRequest, match="which this server cannot run"):
        read(api, **fields)


def test_a_choice_of_a_hosted_tool_is_refused_unless_it_allows_a_function_too():
    search = {"type": "web_search_preview"}
    fields = {"tools": [search, *FLAT_TOOLS]}
    for choice in (search, {"type": "allowed_tools", "tools": [search]}):
        with pytest.raises(BadRequest, match="'web_search_preview', which this server cannot run"):
            read("responses", tool_choice=choice, **fields)
    both = {"type": "allowed_tools", "tools": [search, {"type": "function", "name": "get_tides"}]}
    assert list(read("responses", tool_choice=both, **fields).options.tools.tools) == ["get_tides"]


@pytest.fixture(scope="module")
def replay():
    def capture(tool, output):
        made = Capture.of(TurnOptions(ToolSet([tool])), [[Step(model.encode(output), "stop")]], VOCABULARY)
        return Capture.from_json(made.to_json())

    captures = {
        "get_weather": capture(Tool("get_weather"), SOUND_CALL),
        "python": capture(
            Tool("python", takes_text=True, built_in=True), "<|channel|>analysis to=python<|message|>tides()<|call|>"
        ),
        "browser.search": capture(
            Tool("browser.search", built_in=True),
            '<|channel|>analysis to=browser.search<|message|>{"q":"tides"}<|call|>',
        ),
    }
    with TestClient(replay_app(captures)) as client:
        yield client


@on_every_route
@pytest.mark.parametrize("tool", ["python", "browser.search"])
def test_a_capture_with_a_built_in_tool_replays_as_a_plain_call(replay, api, tool):
    reply = json.dumps(replay.post(ROUTES[api], json=body_of(api, model=tool)).json())
    assert f'"name": "{tool}"' in reply and "tides" in reply and "web_search_call" not in reply


@on_every_route
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        *({"include_reasoning": False}, {"reasoning_format": "hidden"}, {"disable_reasoning": True}),
        *({"reasoning": one} for one in ({"exclude": True}, {"enabled": False}, {"effort": "none"})),
        *({"reasoning_effort": "None"}, {"think": False}, {"enable_thinking": False}),
        *({"chat_template_kwargs": {name: False}} for name in ("enable_thinking", "thinking")),
        {"thinking": {"type": "adaptive", "display": "omitted"}},
    ],
    ids=str,
)
def test_reasoning_is_hidden_in_every_spelling(replay, api, stream, fields):
    body = body_of(api, model="get_weather", stream=stream, thinking={"type": "adaptive"}) | fields
    reply = replay.post(ROUTES[api], json=body).text
    assert "Rome" in reply and ("Need" in reply) == (not fields)
