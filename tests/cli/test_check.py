import contextlib
import json
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from support import hosts, loopback
from support.commands import harmony
from support.harmony import CITY, NAMELESS_CALL, RECOVERABLE_CALL, ROME, TOOLS, WANTS_ROME, json_schema
from trtllm_harmony_fix.check.battery import battery
from trtllm_harmony_fix.check.own_requests import read_own_requests
from trtllm_harmony_fix.check.results import CheckResults, wilson

COMMAND = Path(hosts.OURS[0]).with_name("trtllm-harmony")
STORED = hosts.TESTS / "stored" / "check-v1.json"
ASK = {"messages": [{"role": "user", "content": "Hi"}]}
MAY_CALL, MUST_CALL = ASK | {"tools": TOOLS}, ASK | {"tools": TOOLS, "tool_choice": "required"}


@contextlib.contextmanager
def mock_server(answer, models=b'{"data": [{"id": "m"}]}', key=None):
    """`answer(request)` gives the status and the body; a list is a stream of events, named by `name` or `type`."""

    class Handler(loopback.QuietHandler):
        def do_GET(self):
            self.reply(*((200, models) if self.path == "/v1/models" else (404, b"")))

        def do_POST(self):
            self.reply(*answer(json.loads(self.rfile.read(int(self.headers["content-length"])))))

        def reply(self, status, body):
            self.send_response(401 if key and self.headers["authorization"] != f"Bearer {key}" else status)
            if isinstance(body, list):
                self.send_header("content-type", "text/event-stream")
                body = "".join(f"{name_line(event)}data: {json.dumps(event)}\r\n\r\n" for event in body).encode()
            with contextlib.suppress(ConnectionError):  # the client has given up
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    with loopback.address_of(Handler) as address:
        yield f"http://{address}"


def name_line(event):
    return f"event: {name}\r\n" if (name := event.get("name", event.get("type"))) else ""


def said(finish="stop", **message):
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


def called(arguments=ROME, name="get_weather"):
    return said("tool_calls", tool_calls=[{"id": "c", "function": {"name": name, "arguments": arguments}}])


def streamed(*parts, finish="tool_calls"):
    choices = [*({"delta": {"tool_calls": [part]}} for part in parts), {"delta": {}, "finish_reason": finish}]
    return 200, [{"choices": [choice]} for choice in choices]


FIRST = {"index": 0, "id": "c", "function": {"name": "get_weather", "arguments": "{"}}
REST = {"index": 0, "function": {"arguments": ROME[1:]}}


def check(tmp_path, url, request, *flags):
    (tmp_path / "requests.jsonl").write_text("\ufeff" + json.dumps(request) + "\r\n\r\n")
    return harmony("check", url, "--requests", tmp_path / "requests.jsonl", *flags)


CLAUDE = ASK | {"max_tokens": 99, "tools": [{"name": "get_weather", "input_schema": CITY}]}
USE = {"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Rome"}}
TEXT = {"type": "text", "text": "It is sunny."}
START, STOP = {"type": "message_start", "message": {}}, {"type": "message_stop"}
OPEN = {"type": "content_block_start", "index": 0, "content_block": USE | {"input": {}}}
CLOSE, ENDING = (
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
)
PIECES = [
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": letter}}
    for letter in ROME
]
CODEX = {"input": "Hi", "tools": [{"type": "function", "name": "get_weather"}]}
ITEM = {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": ROME}
DELTAS = [{"type": "response.function_call_arguments.delta", "output_index": 0, "delta": letter} for letter in ROME]
DONE = {"type": "response.output_item.done", "output_index": 0, "item": ITEM}
MAY_PATCH = ASK | {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}
PATCH = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "{}"}}
FREE_FORM = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": '"quoted"'}


def blocks(*content, reason="end_turn"):
    return 200, {"content": content, "stop_reason": reason}


def completed(*output):
    return {"type": "response.completed", "response": {"status": "completed", "output": output}}


@pytest.mark.parametrize(
    ("request_", "reply", "expected"),
    [
        (MUST_CALL, called(), "clean"),
        (MUST_CALL, streamed(FIRST, REST), "clean"),
        (MAY_CALL, said(content="No need."), "clean"),
        (MAY_CALL | {"max_tokens": 5}, said("length", reasoning="Hm"), "clean"),
        (MUST_CALL, said(content="It is sunny."), "prose"),
        (MAY_CALL, said(content="", reasoning="Call it."), "lost_call"),
        (MAY_CALL, said("tool_calls", content="Wait."), "lost_call"),
        (MAY_CALL, said(content="<|channel|>commentary"), "garbled"),
        (MAY_CALL, called('{"city'), "garbled"),
        (MAY_CALL, called(json.dumps(ROME)), "garbled"),
        (MAY_CALL, called(json.dumps({"city": '"Rome"'})), "garbled"),
        (MAY_CALL, called({"city": "Rome"}), "garbled"),
        (MAY_CALL, called(name="get_weather<|channel|>"), "garbled"),
        (MAY_CALL, streamed(FIRST, REST | {"id": "c"}), "broken_stream"),
        (
            MAY_CALL,
            streamed(FIRST, {"index": 0, "function": {"name": "get_weather", "arguments": "}"}}),
            "broken_stream",
        ),
        (MAY_CALL, streamed(FIRST, {"index": 0, "function": {"arguments": "}{}"}}), "broken_stream"),
        (MAY_CALL, streamed(FIRST, REST, finish=None), "broken_stream"),
        (ASK | {"response_format": json_schema()}, said(content=f"**Best{ROME}"), "junk_json"),
        (ASK | {"thinking_token_budget": 3}, said(content="Hi", reasoning="one two three four"), "over_budget"),
        (ASK | {"thinking_token_budget": -1}, said(content="Hi", reasoning="one two"), "clean"),
        (ASK | {"thinking_token_budget": 0}, said(content="Hi", reasoning="one two"), "over_budget"),
        (MAY_PATCH, said("tool_calls", tool_calls=[PATCH]), "clean"),
        (MAY_PATCH, streamed(PATCH | {"index": 0}, {"index": 0, "custom": {"input": "{}"}}), "clean"),
        (MAY_CALL, said("tool_calls", tool_calls=[PATCH]), "garbled"),
        (CODEX | {"tools": [{"type": "custom", "name": "patch"}]}, (200, completed(FREE_FORM)["response"]), "clean"),
        (ASK, said(content="!" * 40), "loop"),
        (ASK, said("length", reasoning="Wait, again. " * 300), "loop"),
        (ASK, said(content=None), "empty"),
        (ASK, (500, b"boom"), "error"),
        (ASK, (200, b"<html>"), "error"),
        (ASK, (200, {"choices": "nonsense"}), "error"),
        (ASK, (200, [{"error": {"message": "boom"}}]), "error"),
        (ASK, (400, {"message": "unexpected tokens remaining in message header"}), "error"),
        (MUST_CALL, (400, {"message": "tool_choice is not supported"}), "unsupported"),
        (CODEX, (200, [*DELTAS, DONE, completed(ITEM)]), "clean"),
        (CODEX, (200, [DONE, completed(ITEM)]), "clean"),
        (CODEX, (200, [*DELTAS[:-1], DONE, completed(ITEM)]), "broken_stream"),
        (CODEX, (200, [*DELTAS, completed()]), "broken_stream"),
        (CLAUDE, blocks(USE, reason="tool_use"), "clean"),
        (CLAUDE | {"tool_choice": {"type": "auto"}}, blocks(TEXT), "clean"),
        (CLAUDE, (200, [START, {"type": "ping"}, OPEN, *PIECES, CLOSE, ENDING, STOP]), "clean"),
        (CLAUDE, (200, [START, OPEN, CLOSE, ENDING, STOP]), "clean"),
        (CLAUDE | {"tool_choice": {"type": "any"}}, blocks(TEXT), "prose"),
        (CLAUDE | {"tool_choice": {"type": "tool", "name": "get_weather"}}, blocks(TEXT), "prose"),
        (CLAUDE, blocks(TEXT, reason="tool_use"), "lost_call"),
        (CLAUDE | {"tool_choice": {"type": "none"}}, blocks(USE, reason="tool_use"), "garbled"),
        (CLAUDE, blocks(USE | {"input": ROME}, reason="tool_use"), "garbled"),
        (CLAUDE, (200, [START, OPEN, *PIECES[:-1], CLOSE, ENDING, STOP]), "garbled"),
        (CLAUDE, (200, [OPEN, *PIECES, CLOSE, ENDING, STOP]), "broken_stream"),
        (CLAUDE, (200, [START, OPEN, *PIECES, CLOSE, ENDING]), "broken_stream"),
        (CLAUDE, (200, [START, OPEN, *PIECES, ENDING, STOP]), "broken_stream"),
        (CLAUDE, (200, [START, OPEN, CLOSE, *PIECES, ENDING, STOP]), "broken_stream"),
        (CLAUDE, (200, [START, OPEN, CLOSE, OPEN, CLOSE, ENDING, STOP]), "broken_stream"),
        (CLAUDE, (200, [START, OPEN | {"content_block": TEXT}, *PIECES, CLOSE, ENDING, STOP]), "broken_stream"),
        (CLAUDE, (200, [START, OPEN | {"name": None}, CLOSE, ENDING, STOP]), "broken_stream"),
        (ASK | {"output_config": {"format": {"schema": CITY}}}, blocks(TEXT), "junk_json"),
        (
            CLAUDE | {"thinking": {"budget_tokens": 2}},
            blocks({"type": "thinking", "thinking": "a b c"}, TEXT),
            "over_budget",
        ),
        (CLAUDE, (200, [START, OPEN, {"type": "error", "error": {"message": "boom"}}]), "error"),
        (CLAUDE, called(), "error"),
        (CLAUDE, (404, {"detail": "Not Found"}), "unsupported"),
    ],
)
def test_each_reply_gets_its_class(tmp_path, request_, reply, expected):
    with mock_server(lambda _: reply) as url:
        result = check(tmp_path, url, request_, "--json", "--repeat", "2", "--concurrency", "3")
        table = check(tmp_path, url, request_).stdout
    assert [row["class"] for row in json.loads(result.stdout)["replies"]] == [expected] * 4
    assert result.exit_code == (expected != "clean") and max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize("host", ["A", hosts.REAL])
def test_stock_fails_for_the_right_reasons_and_ours_passes(host, tmp_path, monkeypatch):
    with hosts.serve(host, command=hosts.STOCK) as stock, hosts.serve(host) as ours:
        with monkeypatch.context() as patch:
            # Under Eagle3, any request to stock's /v1/responses stops its engine.
            survivable = [scenario for scenario in battery() if scenario.api != "responses"]
            patch.setattr("trtllm_harmony_fix.cli.check.battery", lambda: survivable)
            assert harmony("check", stock.url, "--out", tmp_path / "stock.json").exit_code == 1
        passed = harmony("check", f"{ours.url}/v1/", "--json", "--concurrency", "4")
        compared = harmony("compare", tmp_path / "stock.json", ours.url, "--json")
    rows = json.loads((tmp_path / "stock.json").read_text())["replies"]
    found = {(row["probe"], row["stream"]): row["class"] for row in rows if row["api"] == "chat"}
    assert found["rome", False] == "clean" and found["rome", True] in (
        "garbled",
        "lost_call",
    )  # the last step is dropped
    assert found["thinking-budget", False] == "unsupported"
    assert {row["class"] for row in rows if row["api"] == "messages"} == {"unsupported"}
    assert (passed.exit_code, json.loads(passed.stdout)["summary"]["classes"]) == (0, {"clean": 3 * 24})
    assert [one["token"] for one in json.loads(compared.stdout)["divergences"]] == [None] * 5


@pytest.mark.slow
def test_damage_behind_clean_replies_is_shown(tmp_path):
    with hosts.serve("B") as ours:
        requests = [
            {"input": ours.script(first=first, **WANTS_ROME), "tools": [{"type": "function", "name": "get_weather"}]}
            for first in (RECOVERABLE_CALL, NAMELESS_CALL)
        ]
        result = check(tmp_path, ours.url, requests)
    assert result.exit_code == 0 and "recovered 1 turns and resumed 1" in result.stdout


@pytest.mark.parametrize(
    ("body", "api"),
    [
        (ASK | {"max_tokens": 5}, "chat"),
        (MAY_CALL | {"system": "Be brief."}, "chat"),
        (ASK | {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "chat"),
        ({"messages": 5, "tools": [None], "tool_choice": {"type": []}}, "chat"),
        (CLAUDE, "messages"),
        (ASK | {"system": ""}, "messages"),
        ({"messages": [{"role": "assistant", "content": [USE]}]}, "messages"),
        (CODEX, "responses"),
    ],
)
def test_a_users_request_goes_to_the_route_of_its_dialect(tmp_path, body, api):
    (tmp_path / "requests.json").write_text(json.dumps(body))
    assert [probe.api for probe in read_own_requests(tmp_path / "requests.json")] == [api]


@pytest.fixture(scope="module", params=["B", pytest.param("real", marks=[hosts.NEEDS_SOURCE, pytest.mark.slow])])
def switchable(request):
    with hosts.serve(request.param, "--harmony-per-request") as server:
        yield server


def on_each_route(text, **more):
    user = {"messages": [{"role": "user", "content": text}]}
    return [MAY_CALL | user | more, CODEX | {"input": text} | more, CLAUDE | user | {"max_tokens": 4096} | more]


@pytest.mark.slow
def test_a_long_call_is_read_whole_from_its_pieces(switchable, tmp_path):
    arguments = {"city": 'Rome, "東京" 🦩 {}\n' * 40}
    marker = switchable.script(call={"name": "get_weather", "arguments": arguments})
    rows = json.loads(check(tmp_path, switchable.url, on_each_route(marker), "--json").stdout)["replies"]
    assert [row["api"] for row in rows[::2]] == ["chat", "responses", "messages"]
    for row in rows:
        assert (row["class"], [json.loads(call["arguments"]) for call in row["calls"]]) == ("clean", [arguments])
    chat, responses, messages = on_each_route(marker)
    cut = [chat | {"max_tokens": 150}, responses | {"max_output_tokens": 150}, messages | {"max_tokens": 150}]
    rows = json.loads(check(tmp_path, switchable.url, cut, "--json").stdout)["replies"]
    assert [(row["class"], row["finish"]) for row in rows] == [("clean", "length")] * 6


def test_speculation_on_and_off_against_one_server(switchable, tmp_path):
    marker, saved = switchable.script(**WANTS_ROME), tmp_path / "both.json"
    shown = check(tmp_path, switchable.url, on_each_route(marker), "--speculation", "both", "--out", saved)
    took_drafts = [entry["steps"] < entry["generated"] for entry in switchable.engine_requests(marker)]
    assert shown.exit_code == 0 and took_drafts == [False] * 6 + [True] * 6
    assert shown.stdout.index("speculation off") < shown.stdout.index("speculation on")
    assert max(map(len, shown.stdout.splitlines())) <= 80
    compared = json.loads(harmony("compare", saved, "--json").stdout)
    assert [(run["source"], run["judged"]) for run in compared["runs"]] == [(f"{saved}, off", 6), (f"{saved}, on", 6)]
    assert "with speculation off" in " ".join(
        check(tmp_path, switchable.url, ASK, "--speculation", "off").stdout.split()
    )


@pytest.mark.slow
def test_the_battery_on_and_off_compares_with_a_result_of_the_last_release(switchable, tmp_path):
    shown = harmony(
        "check", switchable.url, "--speculation", "both", "--concurrency", "4", "--out", tmp_path / "r.json"
    )
    assert shown.exit_code == 0 and "speculation on diverges from speculation off on 0 of 5" in shown.stdout
    compared = " ".join(harmony("compare", STORED, tmp_path / "r.json").stdout.split())
    assert compared.count("on 0 of 5 prompts") == 2 and "has no judged reply on messages" in compared


def test_a_fault_with_speculation_off_alone_fails_the_check(tmp_path):
    faulty = json.loads(STORED.read_text())
    clean = faulty | {"replies": [row for row in faulty["replies"] if row["class"] == "clean"]}
    (tmp_path / "r.json").write_text(json.dumps(clean | {"baseline": faulty}))
    assert CheckResults.read(tmp_path / "r.json").failure == "with speculation off, 2 of 4 replies have a fault"


@pytest.mark.parametrize(
    ("start", "says"),
    [
        (lambda: hosts.serve("B"), "was not started with --harmony-per-request"),
        (
            lambda: hosts.serve("B", command=hosts.STOCK),
            "not a trtllm-harmony-serve that was started with --harmony-per",
        ),
        (lambda: hosts.serve("B", "--harmony-per-request", speculation=False), "does not use speculation at all"),
    ],
    ids=["no-flag", "stock", "no-speculation"],
)
@pytest.mark.slow
def test_a_server_that_cannot_turn_it_off_is_named_before_any_request(start, says):
    with start() as server:
        results = [harmony("check", server.url, "--speculation", way) for way in ("off", "both")]
    assert all(result.exit_code == 2 and says in result.stderr and not result.stdout for result in results)


def test_the_key_comes_from_the_usual_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with mock_server(lambda _: (500, b"bad key sesame"), key="sesame") as url:
        assert "OPENAI_API_KEY" in check(tmp_path, url, ASK).stderr
        monkeypatch.setenv("OPENAI_API_KEY", "sesame")
        saved = check(tmp_path, url, ASK, "--json").stdout
    assert "HTTP 500" in saved and "sesame" not in saved


@pytest.mark.slow
def test_a_server_that_is_down_slow_or_nonsense(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = harmony("check", f"127.0.0.1:{closed.getsockname()[1]}")
    with mock_server(None, models=b"<html>") as url:
        nonsense = harmony("check", url)
    released = threading.Event()
    with mock_server(lambda _: released.wait() and said()) as url:
        slow = harmony("check", url, "--timeout", "0.5")
        released.set()
    assert (down.exit_code, nonsense.exit_code, slow.exit_code, harmony("check", "ftp://x").exit_code) == (2, 2, 1, 2)
    assert "Cannot connect" in down.stderr and "lists no model" in nonsense.stderr and "too slow" in slow.stdout


def test_ctrl_c_keeps_the_results_so_far(tmp_path):
    answered, stuck, released = [], threading.Event(), threading.Event()

    def two_answers(request):
        answered.append(request)
        if len(answered) > 2:
            stuck.set()
            released.wait()
        return called()

    with mock_server(two_answers) as url:
        command = [COMMAND, "check", url, "--out", tmp_path / "r.json"]
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
            assert stuck.wait(30)
            process.send_signal(signal.SIGINT)
            assert "Stopped early" in process.communicate(timeout=30)[0]
        released.set()
    assert (
        process.returncode == 130 and json.loads((tmp_path / "r.json").read_text())["summary"]["classes"]["clean"] == 2
    )


def test_a_stored_result_opens_whole():
    stored, read = json.loads(STORED.read_text()), json.loads(json.dumps(CheckResults.read(STORED).to_json()))
    assert read.pop("summary").items() >= stored.pop("summary").items()
    assert all(
        now.items() >= then.items() for now, then in zip(read.pop("replies"), stored.pop("replies"), strict=True)
    )
    assert read.items() >= stored.items()


@pytest.mark.parametrize("tokens", [7, -1, 1e400, "many"])
def test_whatever_a_server_says_is_saved_and_opens(tmp_path, tokens):
    status, body = said(finish=["odd"], content="half a pair: \ud800")
    with mock_server(lambda _: (status, body | {"usage": {"completion_tokens": tokens}})) as url:
        check(tmp_path, url, MUST_CALL, "--out", tmp_path / "r.json")
    reply = CheckResults.read(tmp_path / "r.json").replies[0]
    assert (reply.content, reply.reply_class) == ("half a pair: \ud800", "prose" if tokens == 7 else "error")


def test_compare_shows_reading_and_writing_apart(tmp_path):
    saved = json.loads(STORED.read_text())
    timed = {"first_token_seconds": 2, "seconds": 6, "prompt_tokens": 4000, "cached_tokens": 1000, "output_tokens": 101}
    (tmp_path / "new.json").write_text(json.dumps(saved | {"replies": [saved["replies"][0] | timed]}))
    old, new = json.loads(harmony("compare", STORED, tmp_path / "new.json", "--json").stdout)["runs"]
    assert (new["prompt_tokens_per_second"], new["output_tokens_per_second"]) == (1500, 25)
    assert old["prompt_tokens_per_second"] is None and old["output_tokens_per_second"] > 0
    table = harmony("compare", STORED, tmp_path / "new.json", "--markdown").stdout
    assert "| Reading the prompt, in tokens per second | - | 1500 |" in table


def test_a_free_form_call_and_the_servers_figures_are_saved(switchable, tmp_path):
    text = switchable.script(first="<|channel|>commentary to=functions.patch<|message|>*** Begin<|call|>")
    requests = [MAY_PATCH | {"messages": [{"role": "user", "content": text}]}, CODEX, CLAUDE]
    saved = json.loads(check(tmp_path, switchable.url, requests, "--json").stdout)
    assert (saved["replies"][0]["class"], saved["replies"][0]["calls"][0]["input"]) == ("clean", "*** Begin")
    assert saved["passed"] and all(row["prompt_tokens"] > 50 for row in saved["replies"])
    assert saved["options"]["speculative_config"]["max_draft_len"] == 5 and "kernel" in saved["server"]


def test_wilson_interval():
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_compare_finds_the_first_divergence_and_keeps_text_as_text(tmp_path):
    other = json.loads(STORED.read_text()) | {"model": "<b>|x"}
    other["greedy"]["rome"][4] = 0
    other["replies"][1]["detail"] = "```\n# <script>\x1b[2J"
    (tmp_path / "b.json").write_text(json.dumps(other))
    terminal, markdown = (harmony("compare", STORED, tmp_path / "b.json", *flag) for flag in ([], ["--markdown"]))
    assert terminal.exit_code == 1 and "rome, at token 4" in terminal.stdout and "█" in terminal.stdout
    table, fence, block = markdown.stdout.partition("\n````text\n")
    assert fence and "<" not in table and len({line.count("|") for line in table.strip().splitlines()}) == 1
    assert "```\\n# <script>\\x1b[2J" in block and block.endswith("\n````\n")


@pytest.mark.parametrize(
    ("change", "says"),
    [({"format": "x"}, "not a result"), ({"version": 2}, "Upgrade"), ({"replies": [{}]}, "replies.0.probe")],
)
def test_compare_explains_a_bad_file(tmp_path, change, says):
    (tmp_path / "b.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    result = harmony("compare", STORED, tmp_path / "b.json")
    assert result.exit_code == 2 and says in result.stderr
