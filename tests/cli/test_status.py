import json
import re

import pytest

from support import hosts, loopback
from support.commands import harmony, json_lines
from support.harmony import RECOVERABLE_CALL, TOOLS
from trtllm_harmony_fix.cli import status

pytestmark = pytest.mark.slow
KEY = "the-one-key-of-this-server"
WITH_KEY = {"OPENAI_API_KEY": KEY}


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param, "--harmony-api-key", KEY, "--harmony-skip", "self-test") as running:
        running.host, running.http.headers["x-api-key"] = request.param, KEY
        running.chat(running.script(first=RECOVERABLE_CALL, accepted=[2, 0]), tools=TOOLS)
        yield running


def test_it_fits_one_screen(server):
    result = harmony("status", server.url, env=WITH_KEY)
    lines = result.stdout.splitlines()
    assert result.exit_code == 0 and len(lines) < 24 and max(map(len, lines)) <= 80 and KEY not in result.output
    shown = {line[:12].strip(): line[12:] for line in lines[2:]}
    assert (shown["Health"], shown["Running"]) == ("healthy; self-test: skipped", "0 requests")
    assert shown["Off"].startswith("self-test (skipped)") and shown["Context"].startswith("8,192 tokens")
    assert shown["Repairs"].startswith("1 recovered, 0 resumed") and shown[""] == "1 missing_message_token"
    assert re.match(r"first token in \d+\.\d\d s, then [\d,]+ tokens/s", shown["Speed"])


def test_accepted_drafts_are_counted_by_position(server):
    if server.host != "real":
        pytest.skip("the stand-in's sampler is not audited")
    hosts.eventually(lambda: hosts.status(server)["drafts"]["steps"] > 4)  # the worker reports once a second
    drafts = hosts.status(server)["drafts"]
    taken = (drafts["steps"] + 1) // 2  # every other step takes two
    assert drafts["accepted"] == {"1": taken, "2": taken} and taken > 2
    assert f'trtllm_harmony_accepted_drafts_total{{position="2"}} {taken}\n' in server.http.get("/harmony/metrics").text
    assert f"2: {taken / drafts['steps']:.0%}" in harmony("status", server.url, env=WITH_KEY).stdout


def test_without_the_key_it_says_where_one_goes(server):
    result = harmony("status", server.url, env={"OPENAI_API_KEY": None})
    assert result.exit_code == 2 and "OPENAI_API_KEY" in result.stderr


def test_a_server_that_is_not_healthy_is_a_fault(server):
    page = json.dumps(hosts.status(server) | {"version": "\x1b[2J"}).encode()

    class Handler(loopback.QuietHandler):
        def do_GET(self):
            self.send_response(503 if self.path == "/health" else 200)
            self.end_headers()
            self.wfile.write(page)

    with loopback.address_of(Handler) as address:
        result = harmony("status", address)
    assert result.exit_code == 1 and "NOT HEALTHY" in result.stdout and "\x1b" not in result.stdout


def test_watching_goes_on_through_a_failure_until_ctrl_c(server, monkeypatch):
    keys = ["wrong", KEY]

    def wait(_):
        if not keys:
            raise KeyboardInterrupt
        client.api_key = keys.pop(0)

    client = status.Client(server.url, KEY)
    monkeypatch.setattr(status, "Client", lambda *_, **__: client)
    monkeypatch.setattr(status.time, "sleep", wait)
    result = harmony("status", "--watch", "--json")
    assert result.exit_code == 0 and [line["healthy"] for line in json_lines(result)] == [True, False, True]


def test_every_turn_of_the_sum_is_shown(server):
    server.chat(server.script(), max_tokens=2)
    shown = {line[:12].strip(): line[12:] for line in harmony("status", server.url, env=WITH_KEY).stdout.splitlines()}
    assert shown["Turns"] == "2 in all, 0 clean, 0 failed" and shown["Repairs"].startswith("1 recovered")
    assert shown["Unfinished"] == "1 cut at a length limit, 0 abandoned"
