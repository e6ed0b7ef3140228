"""A reading that damage may have changed is written again, once. docs/how-it-works.md lists the doubts."""

import json

import pytest

from cpu_rig import model
from support import sweep
from support.harmony import FINAL, NEXT, ROME, SAY, THINK, THOUGHT, WANTS_ROME, header, json_schema, tool
from support.turns import healthy, play, the_same_again
from trtllm_harmony_fix.cli.explain import explain
from trtllm_harmony_fix.serving.capture import Capture

SHELL = "<|channel|>commentary to=functions.shell<|message|>"
TOOLS = [
    tool(),
    tool("pay", {"type": "object", "properties": {"amount": {"type": "integer"}}}),
    tool("ping", {"type": "object", "properties": {}, "additionalProperties": False}),
    tool("exact", strict=True),
    {"type": "custom", "custom": {"name": "shell"}},
]
FRAMING = ["<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|startoftext|>"]
COMMAND = "rm -rf /tmp/build"
LONG = "a b c " * 40
# The tool, what the model writes after its header, the reading of that, and what the model may have meant.
IN_DOUBT = [
    *(("shell", f"rm -rf /tmp{token}/build<|call|>", f"rm -rf /tmp{token}/build", COMMAND) for token in FRAMING),
    *(("shell", f"{token} -rf /tmp/build<|call|>", f"{token} -rf /tmp/build", COMMAND) for token in FRAMING),
    *(("shell", f"rm -rf /tmp{token}<|call|>", f"rm -rf /tmp{token}", COMMAND) for token in FRAMING),
    *(
        ("shell", f"rm -rf /tmp{ending}", "rm -rf /tmp", COMMAND)
        for ending in ("<|return|>", "<|endoftext|>", "<|reserved_200013|><|call|>", f"{NEXT}{THINK}So.<|return|>")
    ),
    ("shell", '{"input":"rm "-rf"}<|call|>', '{"input":"rm "-rf"}', '{"input":"rm -rf"}'),
    *((name, '{"city":"R<|end|>me"}<|call|>', '{"city":"R<|end|>me"}', ROME) for name in ("get_weather", "exact")),
    ("get_weather", f'{{"city":"{LONG}<|end|>d"}}<|call|>', f'{{"city":"{LONG}<|end|>d"}}', f'{{"city":"{LONG}d"}}'),
    ("pay", '{"amount":100}}<|call|>', '{"amount":100}', '{"amount":1005}'),
    ("pay", f'{{"to":"{LONG}","n":1}}}}<|call|>', f'{{"to":"{LONG}","n":1}}', f'{{"to":"{LONG}","n":15}}'),
    ("pay", '{"amount":100}<|constrain|><|call|>', '{"amount":100}', '{"amount":1005}'),
    ("pay", "<|call|>", "{}", '{"amount":1}'),
]


def opening(name):
    return THOUGHT + (SHELL if name == "shell" else header(name))


def ask(first, later, **fields):
    return play(first, later, **{"tools": TOOLS, "resumes": 0} | fields)


def replayed(played, **rules):
    turn = played.turn
    stored = Capture.of(turn.options, turn.history.attempts, turn.vocabulary).to_json()
    stored["rules"] = {key: value for key, value in (stored["rules"] | rules).items() if value is not ...}
    return explain(Capture.from_json(json.loads(json.dumps(stored))))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "written", "reading", "meant"), IN_DOUBT, ids=range(len(IN_DOUBT)))
def test_a_sound_second_writing_wins_and_the_same_doubt_is_meant(name, written, reading, meant, stream):
    first = opening(name) + written
    for again, arguments in ((f"{opening(name)}{meant}<|call|>", meant), (first, reading)):
        played = ask(first, the_same_again(again), stream=stream)
        assert (played.calls, len(played.engine.prefixes)) == ([(name, arguments)], 2)
        assert "in_doubt" in played.faults and played.turn.history.resumes == 0
        assert replayed(played).ending.calls == played.result.calls


@pytest.mark.parametrize("why_not", [{"later": None}, {"later": None, "stream": True}, {"room": 0}])
@pytest.mark.parametrize(("name", "written", "reading", "meant"), IN_DOUBT, ids=range(len(IN_DOUBT)))
def test_where_nobody_can_be_asked_the_reading_stands_with_its_fault(name, written, reading, meant, why_not):
    played = ask(opening(name) + written, **{"later": healthy()} | why_not)
    assert (played.calls, played.turn.history.outcome) == ([(name, reading)], "recovered")
    assert "in_doubt" not in played.faults


@pytest.mark.parametrize(
    "output",
    [
        f"{header()}{ROME} \n<|call|>",
        f"{header()}{ROME}<|return|>",
        f"{header()}<|end|>{ROME}<|call|>",
        f"{header()}<|message|>{ROME}<|call|>",
        f"{header().removesuffix('<|message|>')}{ROME}<|call|>",
        f"<|channel|>ary get_weather<|message|>{ROME}<|call|>",
        f"{header('ping')}<|call|>",
        f"{header('pay')}{{}}<|call|>",
        f'{SHELL}{{"a":"b"}}\n{{"a":"c"}}<|call|>',
        f"{SHELL}echo <\\|end\\|><|call|>",
        f"<|channel|>{SHELL}{COMMAND}<|call|>",
    ],
)
def test_a_sound_call_or_one_with_a_damaged_header_is_written_once(output):
    played = ask(THOUGHT + output, healthy())
    assert (len(played.calls), played.engine.prefixes) == (1, [""])


def test_another_doubt_in_the_second_writing_is_damage_and_uses_a_resume():
    def run(resumes):
        bodies = iter(['{"city":"Ro<|start|>e"}<|call|>', f"{ROME}<|call|>"])
        return ask(f'{header()}{{"city":"R<|end|>me"}}<|call|>', lambda _: next(bodies), resumes=resumes)

    assert (run(1).calls, run(1).turn.history.resumes) == ([("get_weather", ROME)], 1)
    assert run(0).code == replayed(run(0)).ending.fault.code == "in_doubt"


def test_a_reading_in_doubt_is_not_the_fallback_when_the_second_writing_fails():
    assert ask(f"{SHELL}rm -rf /tmp<|return|>", lambda _: model.LOOP, resumes=2).code == "token_loop"


def test_each_call_of_a_turn_is_asked_about_and_earlier_ones_are_kept():
    bodies = iter([f'{{"amount":15}}{NEXT}{header("pay")}{{"amount":2}}}}<|call|>', '{"amount":25}<|call|>'])
    played = ask(f'{header()}{ROME}{NEXT}{header("pay")}{{"amount":1}}}}<|call|>', lambda _: next(bodies))
    assert played.calls == [("get_weather", ROME), ("pay", '{"amount":15}'), ("pay", '{"amount":25}')]


def test_a_free_form_tool_whose_name_may_have_been_cut_is_not_forced():
    first, tools = f"{THOUGHT}{SHELL}_json<|message|>{ROME}<|call|>", [*TOOLS, tool("shell_json")]
    played = ask(first, healthy(call={"name": "shell_json", "arguments": {"city": "Rome"}}), tools=tools)
    assert played.calls == [("shell_json", ROME)]


def test_a_call_is_asked_about_under_ignore_eos():
    meant = f'{header("pay")}{{"amount":15}}<|call|>more'
    played = ask(meant.replace("5", "}"), the_same_again(meant), settings={"ignore_eos": True}, stops=False)
    assert (played.calls, played.result.reasoning) == ([("pay", '{"amount":15}')], "more")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("head", [FINAL, "<|channel|><|message|>"])
def test_a_framing_token_in_a_json_answer_is_kept_only_if_it_recurs(head, stream):
    first, fields = f'{THOUGHT}{head}{{"city":"R<|end|>me"}}<|return|>', {"response_format": json_schema(strict=True)}
    for answer in (ROME, '{"city":"R<|end|>me"}'):
        played = ask(first, the_same_again(f"{THOUGHT}{FINAL}{answer}<|return|>"), stream=stream, **fields)
        assert (played.result.content, len(played.engine.prefixes)) == (answer, 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize("remark", ["Let me look", "Let me look at {that} first."])
def test_after_a_remark_the_model_goes_on_once(thought, remark, stream):
    first = f"{thought}{SAY}{remark}<|return|>"
    called = ask(first, healthy(**WANTS_ROME), stream=stream)
    assert (called.result.content, called.calls) == (remark, [("get_weather", ROME)])
    for again in (f"{SAY}{remark}<|return|>", f"{FINAL}{remark}<|return|>", "<|return|>"):
        played = ask(first, lambda _, again=again: again, stream=stream)
        assert (played.result.content, played.result.finish_reason, len(played.engine.prefixes)) == (remark, "stop", 2)
        assert remark not in played.result.reasoning
    other = ask(first, lambda _: f"{SAY}Let me see.<|return|>", stream=stream)
    assert other.result.content.endswith("Let me see.") and len(other.engine.prefixes) == 2
    for fields in ({"tools": []}, {"tool_choice": "none"}, {"max_tokens": len(model.encode(first))}):
        played = ask(first, healthy(**WANTS_ROME), stream=stream, **fields)
        assert (played.result.content, played.result.finish_reason, played.engine.prefixes) == (remark, "stop", [""])


@pytest.mark.parametrize("stray", ["<|end|>", "<|start|>", "<|channel|>"])
@pytest.mark.parametrize("address", ["functions.pay with", "to=functions.pay"])
def test_reasoning_that_mentions_a_tool_is_no_call(stray, address):
    first = f'{THINK}That is risky.{stray} I must not call {address} {{"amount":1}}{NEXT}{FINAL}No.<|return|>'
    refuses = healthy(answer="No.", call_if_forced={"name": "pay", "arguments": {}})
    played = ask(first, refuses, resumes=1, settings={"has_grammar": True})
    assert (played.calls, played.result.content) == ([], "No.")
    assert "to=" in address or played.engine.prefixes == [""]


def test_a_capture_from_before_the_doubts_gives_what_it_gave():
    played = ask(f"{SHELL}rm -rf /tmp<|end|>/build<|call|>", None)
    assert replayed(played).ending.calls[0].arguments == "rm -rf /tmp<|end|>/build"
    assert replayed(played, edition=...).ending.calls[0].arguments == "rm -rf /tmp"


def test_one_wrong_token_never_loses_a_call_or_changes_it_visibly():
    """A seeded part of scripts/sweep."""
    runs = sweep.sweep(share=0.01)
    assert [run for run in runs if run.result in (sweep.SEEN, sweep.LOST)] == []
    assert len({(run.kind, run.route, run.stream) for run in runs}) == 28
    assert sum(run.result == sweep.NAMED_ERROR for run in runs) < len(runs) / 100
