"""Coding agents, unmodified and set up by `connect`, work on files while the scripted model damages its calls."""

import json
import shlex

import pytest

from cpu_rig import model
from support.agents import (
    ANSWER,
    LONG_TEXT,
    NEEDS_CLIENTS,
    assert_each_extends_the_last,
    damaged_loop,
    events,
    step_prompts,
)
from support.conversations import tokens_waited_for, wait_until_read_ahead
from support.harmony import header

pytestmark = [pytest.mark.slow, NEEDS_CLIENTS]
# More tokens than the context holds, in so few characters that no agent's own estimate sees it coming.
TOO_LONG = "1 " * 66_000


@pytest.fixture
def note(desk):
    (desk.work / "note.txt").write_text("The sky is green.\n")
    return desk.work / "note.txt"


def assert_the_work_is_done(server, marker, note):
    prompts = step_prompts(server, marker)
    assert "The sky is green." in prompts[1]
    assert (note.read_text(), note.with_name("long.txt").read_text()) == ("The sky is blue.\n", LONG_TEXT)
    assert_each_extends_the_last(prompts)


def test_claude_code(server, desk, claude, note):
    marker = damaged_loop(
        server,
        ("Read", {"file_path": str(note)}),
        ("Edit", {"file_path": str(note), "old_string": "green", "new_string": "blue"}),
        ("Write", {"file_path": str(note.with_name("long.txt")), "content": LONG_TEXT}),
    )
    *_, result = printed = events(desk.run(*claude, "--include-partial-messages", input=marker))
    assert (result["result"], result["modelUsage"]["model"]["contextWindow"]) == (ANSWER, 131_072)
    assert json.dumps(printed).count("input_json_delta") > 20
    assert_the_work_is_done(server, marker, note)


def test_claude_codes_follow_up_waits_only_for_its_own_tokens(server, desk, claude):
    turns = []
    for number in range(3):
        (path := desk.work / f"{number}.txt").write_text(LONG_TEXT * 4)
        turns.append(
            {"reasoning": f"Read file {number}.", "call": {"name": "Read", "arguments": {"file_path": str(path)}}}
        )
    marker, thanks = server.script(turns=[*turns, {"answer": ANSWER}]), server.script(answer="Welcome.")
    assert events(desk.run(*claude, input=marker))[-1]["result"] == ANSWER
    assert sum(map(tokens_waited_for, wait_until_read_ahead(server, marker))) > 6000
    assert events(desk.run(*claude, "--continue", input=thanks))[-1]["result"] == "Welcome."
    (follow_up,) = [
        request for request in server.engine_requests(thanks) if "namespace functions {" in request["prompt"]
    ]
    its_own = follow_up["prompt"].rpartition(f"{ANSWER}<|end|>")[2]
    assert ANSWER in follow_up["prompt"] and tokens_waited_for(follow_up) <= len(model.encode(its_own))


def test_claude_code_is_told_that_its_web_search_cannot_run(server, desk, claude):
    marker = server.script(turns=[{"first": f'{header("WebSearch")}{{"query":"tides"}}<|call|>'}])
    desk.run(*claude, "--allowedTools=WebSearch", input=marker)
    result = server.engine_requests(marker)[-1]["prompt"].rpartition("functions.WebSearch to=assistant")[2]
    assert "which this server cannot run" in result and "Web search results" not in result


def test_claude_code_sees_a_full_context(server, desk, claude):
    result = events(desk.run(*claude, input=TOO_LONG, fails=True))[-1]
    assert result["result"].startswith("Prompt is too long") and "(limit 131072)" in result["result"]


def test_claude_code_compacts_when_the_server_says_so(server, desk, claude):
    desk.exports += "unset CLAUDE_CODE_MAX_CONTEXT_TOKENS\nexport ANTHROPIC_MODEL='any[1m]'\n"  # or it would be in time
    turns = []
    for number in range(10):
        (path := desk.work / f"{number}.txt").write_text(("1 " * 200 + "\n") * 35)
        call = f"{header('Read')}{json.dumps({'file_path': str(path)})}<|call|>"
        turns.append({"first": call, "answer": "<summary>I read files.</summary>"})  # it is asked again, to summarise
    printed = events(desk.run(*claude, input=server.script(turns=turns)))
    (compaction,) = [event["compact_metadata"] for event in printed if "compact_metadata" in event]
    assert (compaction["trigger"], printed[-1]["result"]) == ("auto", "Done.")


def patch(*lines):
    return {"input": "\n".join(["*** Begin Patch", *lines, "*** End Patch"])}


def codex_loop(server, **more):
    return damaged_loop(
        server,
        ("exec_command", {"cmd": "cat note.txt"}),
        ("apply_patch", patch("*** Update File: note.txt", "@@", "-The sky is green.", "+The sky is blue.")),
        ("exec_command", {"cmd": f"printf %s {shlex.quote(LONG_TEXT)} > long.txt"}),
        **more,
    )


def test_codex(server, desk, codex, note):
    # Nothing is sent while a short call is being written. Slowly, that is over 15 s, against a timeout of 13 s.
    marker = codex_loop(server, accepted=[0], step_seconds=0.6)
    impatient = ["stream_idle_timeout_ms=13000", "stream_max_retries=0"]
    printed = events(desk.run(*codex, *(f"--config=model_providers.trtllm.{one}" for one in impatient), input=marker))
    assert printed[-2]["item"]["text"] == ANSWER
    assert_the_work_is_done(server, marker, note)
    _, damaged, resumed, *_ = server.engine_requests(marker)
    assert (damaged["steps"] + resumed["steps"] - 12) * 0.6 > 15  # the first 12 are reasoning


def test_codex_applies_a_patch_that_is_not_wrapped_in_json(server, desk, codex):
    text = patch("*** Add File: new.txt", '+Say "caffè".')["input"]
    call = f"<|channel|>commentary to=functions.apply_patch<|message|>{text}<|call|>"
    printed = desk.run(*codex, input=(marker := server.script(turns=[{"first": call}])))
    assert (desk.work / "new.txt").read_text() == 'Say "caffè".\n' and "metadata" not in printed
    assert '// begin_patch: "*** Begin Patch" LF\n' in server.engine_requests(marker)[0]["prompt"]


def test_codex_sees_a_full_context(server, desk, codex):
    last = events(desk.run(*codex, input=TOO_LONG, fails=True))[-1]
    assert "ran out of room in the model's context window" in last["error"]["message"]


def test_opencode(server, desk, opencode, note):
    marker = damaged_loop(
        server,
        ("read", {"filePath": str(note)}),
        ("edit", {"filePath": str(note), "oldString": "green", "newString": "blue"}),
        ("write", {"filePath": str(note.with_name("long.txt")), "content": LONG_TEXT}),
    )
    shown = [event["part"]["text"] for event in events(desk.run(*opencode, input=marker)) if "text" in event["part"]]
    assert shown == [*(f"This is the plan for step {turn}." for turn in range(3)), ANSWER]
    assert_the_work_is_done(server, marker, note)


def test_opencode_sees_a_full_context(server, desk, opencode):
    printed = events(desk.run(*opencode, input=TOO_LONG, fails=True))
    assert {event["error"]["name"] for event in printed if "error" in event} == {"ContextOverflowError"}
