"""Real agents, set up by `connect`, read files until a small context is full."""

import itertools
import json

import pytest

from support import hosts
from support.agents import ANSWER, KEY, NEEDS_CLIENTS, PYTHON, QUIET, events
from support.conversations import LIKE_A_RECIPE, loop_script, plan

pytestmark = [pytest.mark.slow, NEEDS_CLIENTS]
CONTEXT = 32_768
PAGE, BOOK = 90, 1300  # lines: about 1,500 tokens, and far more than an agent should take in at once
SUMMARY = plan(99, 400)


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def server(request):
    yaml = f"{LIKE_A_RECIPE}max_seq_len: {CONTEXT}\n"
    with hosts.serve(request.param, "--harmony-api-key", KEY, yaml=yaml) as running:
        yield running


class Reading:
    """The model reads file after file. Asked for a summary, it writes a long one, reads two more and answers."""

    def __init__(self, server, desk, read, book_at=None):
        self.server, turns = server, []
        for number in range(20):
            lines = range(BOOK if number == book_at else PAGE)
            text = "".join(f"File {number}, line {line}, says that the harbour is calm today.\n" for line in lines)
            (path := desk.work / f"{number}.txt").write_text(text)
            name, arguments = read(str(path))
            turns.append({"reasoning": plan(number, 100), "call": {"name": name, "arguments": arguments}})
        self.task, self.rest = server.script(turns=turns), server.script(turns=[*turns[-2:], {"answer": ANSWER}])
        self.summary = server.script(reasoning=plan(98, 300), answer=f"<summary>{SUMMARY} {self.rest}</summary>")

    def assert_it_compacted_and_went_on(self):
        before, summaries, after = map(self.server.engine_requests, (self.task, self.summary, self.rest))
        assert len(before) >= 5 and summaries
        assert {request["finish"] for request in [*before, *summaries, *after]} <= {"STOP_WORDS", "END_ID"}
        assert SUMMARY in after[-1]["prompt"] and "File 19, line 89" in after[-1]["prompt"]


@pytest.mark.parametrize("book_at", [None, 4], ids=["small files", "a large file last"])
def test_claude_code_compacts_and_goes_on(server, desk, claude, book_at):
    work = Reading(server, desk, lambda path: ("Read", {"file_path": path}), book_at)
    names_the_script = {"PreCompact": [{"hooks": [{"type": "command", "command": f"echo {work.summary}"}]}]}
    printed = events(desk.run(*claude, "--settings", json.dumps({"hooks": names_the_script}), input=work.task))
    assert printed[-1]["result"] == ANSWER
    work.assert_it_compacted_and_went_on()


@pytest.mark.parametrize("book_at", [None, 8], ids=["small files", "a large file last"])
def test_codex_compacts_and_goes_on(server, desk, codex, book_at):
    work = Reading(server, desk, lambda path: ("exec_command", {"cmd": f"cat {path}"}), book_at)
    printed = events(desk.run(*codex, f'--config=compact_prompt="{work.summary}"', input=work.task))
    assert printed[-2]["item"]["text"] == ANSWER
    work.assert_it_compacted_and_went_on()


def test_codex_without_connects_settings_is_told_how_to_compact(server, desk, codex):
    (desk.home / ".codex" / "config.toml").write_text(
        f'model = "m"\nopenai_base_url = "{server.url}/v1"\nweb_search = "disabled"\n'
        "model_auto_compact_token_limit = 14000\nfeatures.enable_request_compression = false\n"
    )
    desk.env |= {"CODEX_API_KEY": KEY}
    work = Reading(server, desk, lambda path: ("exec_command", {"cmd": f"cat {path}"}))
    assert "trtllm-harmony connect" in events(desk.run(*codex, input=work.task, fails=True))[-1]["error"]["message"]


def test_opencode_compacts_with_room_for_a_result_and_goes_on(server, desk, opencode):
    work = Reading(server, desk, lambda path: ("read", {"filePath": path}))
    printed = events(desk.run(*opencode, input=work.task))
    steps = [request for request in server.engine_requests(work.task) if "namespace functions {" in request["prompt"]]
    assert CONTEXT // 2 < max(len(step["prompt_tokens"]) for step in steps) < CONTEXT - 10_000
    assert any(event["part"].get("synthetic") for event in printed)  # its own message, to go on after the summary
    assert printed[-1]["part"]["reason"] == "stop"


def test_langchain_keeps_its_newest_plans_until_the_server_says_that_the_context_is_full(server, desk):
    desk.connect("langchain")
    desk.env |= QUIET | {"FORECAST_WORDS": "750"}
    marker = loop_script(server, 30, words=100)
    (end,) = events(desk.run(*PYTHON, json.dumps([("langchain-until-full", marker, True)])))
    requests = server.engine_requests(marker)
    assert end["answer"] == "full" and len(end["calls"]) == len(requests)
    assert len(requests[-1]["prompt_tokens"]) > CONTEXT - 2000
    roomy = [request["prompt"] for request in requests if len(request["prompt_tokens"]) < CONTEXT - 1300]
    for steps, prompt in enumerate(roomy):
        assert all(plan(step, 100) in prompt for step in range(max(steps - 4, 0), steps))
    assert plan(0, 100) not in roomy[-1]
    assert sum(not later.startswith(earlier) for earlier, later in itertools.pairwise(roomy)) <= 3
