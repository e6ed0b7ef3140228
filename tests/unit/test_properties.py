"""Seeded by the profile in conftest.py. `--hypothesis-profile fuzz` runs them for minutes instead."""

import json
import re

from hypothesis import example, given
from hypothesis import strategies as st
from openai_harmony import Role

from cpu_rig import model
from support.harmony import CASES, FINAL, NEXT, ROME, SAY, THINK, TOOLS, WANTS_ROME, header, json_schema
from support.turns import VOCABULARY, healthy, play, stubborn
from trtllm_harmony_fix.harmony.eager import EagerParser
from trtllm_harmony_fix.harmony.events import Halt, Kind
from trtllm_harmony_fix.harmony.header_fragments import is_header_fragment
from trtllm_harmony_fix.harmony.tokens import MARKERS, is_ordinary
from trtllm_harmony_fix.harmony.tools import ToolSet
from trtllm_harmony_fix.turn.result import text_in

WORDS = [
    "assistant",
    "user",
    "analysis",
    "commentary",
    "final",
    " to=",
    "functions.",
    "get_weather",
    "get_tides",
    "json",
]
TEXTS = [" ", "\n", "{", "}", '"', ROME, "Some words.", "🦩", "!!!", "!" * 33, "STOP", "ha " * 800]
PIECES = [*MARKERS.values(), *WORDS, *TEXTS, NEXT, THINK, SAY, FINAL, header()]
piece = st.sampled_from([model.encode(text) for text in PIECES]) | st.integers(0, 201_100).map(lambda token: [token])
soup = st.lists(piece, max_size=20).map(lambda pieces: [token for tokens in pieces for token in tokens])


@st.composite
def mutated(draw):
    tokens = model.encode(draw(st.sampled_from(CASES))["output"])
    for _ in range(draw(st.integers(0, 3))):
        index = draw(st.integers(0, len(tokens)))
        tokens[index : index + draw(st.integers(0, 2))] = draw(piece | st.just([]))
    return tokens


outputs = soup | mutated()
sizes = st.lists(st.integers(1, 9), min_size=1, max_size=4)
later = st.sampled_from([stubborn, healthy(**WANTS_ROME), healthy(answer=ROME)]) | outputs.map(lambda t: lambda _: t)
requests = st.fixed_dictionaries(
    {},
    optional={
        "tool_choice": st.sampled_from(["none", "required", {"function": {"name": "get_weather"}}]),
        "parallel_tool_calls": st.just(False),
        "stop": st.just(["STOP", "}\n"]),
        "max_tokens": st.integers(1, 80),
        "thinking_token_budget": st.integers(0, 12),
        "response_format": st.just(json_schema()),
        "stream": st.just(True),
        "stops": st.just(False),
        "room": st.integers(0, 40),
        "settings": st.fixed_dictionaries({"hold_arguments": st.integers(0, 3)}),
    },
)


@given(outputs, later, sizes, requests)
def test_any_split_gives_the_same_result(tokens, later, sizes, request):
    split, whole = (play(tokens, later, sizes=each, **request) for each in (sizes, [10**6]))
    assert split.summary() == whole.summary()
    assert "".join(split.sent_text()) == "".join(whole.sent_text())


@given(outputs, later, requests)
def test_no_turn_is_silent_or_breaks_a_rule(tokens, later, request):
    played = play(tokens, later, **request)
    if not (result := played.result):
        assert played.code in [*played.faults]
        return
    assert result.calls or result.content.strip() or result.truncated or result.stop_string
    assert result.tokens <= request.get("max_tokens", 10**6)
    if "budget_not_enforced" not in played.faults:
        assert result.reasoning_tokens <= request.get("thinking_token_budget", 10**6)
    if request.get("tool_choice") == "none":
        assert not result.calls
    elif "tool_choice" in request:
        assert result.calls or result.truncated
    if "parallel_tool_calls" in request:
        assert len(result.calls) <= 1
    if "response_format" in request and result.content and not (result.truncated or result.stop_string):
        assert isinstance(json.loads(result.content), dict)


@given(outputs)
def test_no_call_is_invented(tokens):
    written = b"".join(VOCABULARY.bytes_of(token) for token in tokens if is_ordinary(token)).decode(errors="replace")
    quoted = re.compile("|".join(map(re.escape, MARKERS.values())))
    for name, arguments in play(tokens, resumes=0, stops=False).calls:
        assert name in {tool["function"]["name"] for tool in TOOLS}
        assert name in written and quoted.sub("", arguments) in written and isinstance(json.loads(arguments), dict)


@given(outputs, st.integers(1, 9))
@example(model.encode("assistant!!!analysis") + model.encode("assistant<|endoftext|>"), 1)
def test_eager_decoder_is_the_same_for_any_split(tokens, size):
    def read(size):
        parser = EagerParser(VOCABULARY, ToolSet(any_function=True))
        events = [event for i in range(0, len(tokens), size) for event in parser.feed(tokens[i : i + size])]
        halts = [event.fault for event in events if isinstance(event, Halt)]
        return halts or text_in(events, *Kind), parser.progress.calls

    assert read(size) == read(10**6)


prose = st.text(min_size=1, max_size=40).filter(lambda text: text.strip() and not re.search(r"^\s*\{|!!", text))
# "to" alone is taken for the rest of a header
remarks = prose.filter(lambda text: not is_header_fragment(text, ToolSet()))


@given(st.lists(prose, max_size=3), st.none() | remarks, prose, st.sampled_from([None, "first", "last"]), sizes)
def test_legal_harmony_is_read_as_openai_harmony_reads_it(thoughts, preamble, text, recipient, sizes):
    messages = [(THINK, thought) for thought in thoughts] + ([(SAY, preamble)] if preamble else [])
    call = " to=functions.get_weather<|channel|>commentary json<|message|>" if recipient == "first" else header()
    messages.append((call, json.dumps({"city": text}, ensure_ascii=False)) if recipient else (FINAL, text))
    tokens = [t for head, body in messages for t in model.encode(NEXT + head) + VOCABULARY.encode(body)][3:]
    tokens += model.encode("<|call|>" if recipient else "<|return|>")
    theirs = model.ENCODING.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
    ours = play(tokens, sizes=sizes)
    said = [(message.channel == "analysis", message.content[0].text) for message in theirs if not message.recipient]
    if preamble and not (thoughts or recipient):  # commentary that opens a turn and leads to no call
        said[0] = True, preamble
    assert ours.faults == []
    assert ours.result.reasoning == "\n".join(body for is_reasoning, body in said if is_reasoning)
    assert ours.result.content == "\n".join(body for is_reasoning, body in said if not is_reasoning)
    assert ours.calls == [(m.recipient.removeprefix("functions."), m.content[0].text) for m in theirs if m.recipient]
