"""Named keys on a running server with four slots, and how they share it."""

import contextlib
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from support.commands import harmony
from support.harmony import NAMELESS_CALL, TOOLS, WANTS_ROME
from trtllm_harmony_fix.serving.turn_queue import MAX_WAITING

pytestmark = pytest.mark.slow
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = "ann ann-sesame\nbob bob-sesame\nfirst-sesame\nsecond-sesame\n"
SLOW = {"answer": " ".join(map(str, range(10))), "accepted": [0], "step_seconds": 0.02}
ENDLESS = SLOW | {"answer": "word " * 3000}


def key(name):
    return {"x-api-key": f"{name}-sesame"}


def body(path, marker, **fields):
    asked = {"prompt": marker} if path == COMPLETIONS else {"messages": [{"role": "user", "content": marker}]}
    return {"model": "m", "max_tokens": 4000, **asked, **fields}


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def server(request, tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    with hosts.serve(request.param, "--harmony-api-key-file", str(file), "--harmony-stall-seconds", "5") as running:
        running.host, running.key_file = request.param, file
        running.http.headers.update(key("bob"))
        yield running
        assert "sesame" not in running.log() and "Traceback" not in running.log()


def wait_until(server, name, **wanted):
    hosts.eventually(lambda: wanted.items() <= hosts.status(server)["keys"].get(name, {}).items())


@contextlib.contextmanager
def open_requests(server, name, count, path, asked):
    """Their client leaves at the end."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
            stack.callback(connection.close)
            connection.request("POST", path, json.dumps(asked), key(name) | {"content-type": "application/json"})
        yield


@pytest.mark.parametrize("flood", ["requests", "choices", "upstream's route", "a batch of prompts"])
def test_beside_a_flood_another_key_is_next(server, flood):
    path = CHAT if flood in ("requests", "choices") else COMPLETIONS
    anns, bobs = server.script(**SLOW), server.script()
    fields = {"choices": {"n": 12}, "a batch of prompts": {"prompt": [anns] * 12}}.get(flood)
    with ThreadPoolExecutor(13) as pool:
        with open_requests(server, "ann", 4, CHAT, body(CHAT, server.script(**ENDLESS))):
            wait_until(server, "ann", running=4)
            asked = [body(path, anns, **fields or {})] * (1 if fields else 12)
            flooding = [pool.submit(server.http.post, path, json=one, headers=key("ann")) for one in asked]
            wait_until(server, "ann", waiting=4 if flood == "a batch of prompts" else 12)
            other = pool.submit(server.chat, bobs)
            wait_until(server, "bob", waiting=1)
        assert other.result().content == "Done."
        choices = [choice for reply in flooding for choice in reply.result().json()["choices"]]
    assert len(choices) == 12 and (not fields or [choice["index"] for choice in choices] == list(range(12)))
    hosts.eventually(lambda: len(server.engine_requests(anns)) == 12)
    (his,) = server.engine_requests(bobs)
    assert sum(hers["received_at"] < his["received_at"] for hers in server.engine_requests(anns)) < 4


def test_a_turn_keeps_its_place_through_a_resume(server):
    damaged, later = server.script(first=NAMELESS_CALL, **WANTS_ROME), server.script()
    with ThreadPoolExecutor() as pool, open_requests(server, "ann", 3, CHAT, body(CHAT, server.script(**ENDLESS))):
        wait_until(server, "ann", running=3)
        with open_requests(server, "ann", 1, CHAT, body(CHAT, server.script(**ENDLESS))):
            wait_until(server, "ann", running=4)
            first = pool.submit(server.chat, damaged, tools=TOOLS)
            wait_until(server, "bob", waiting=1)
            second = pool.submit(server.chat, later)
            wait_until(server, "bob", waiting=2)
        assert first.result().calls and second.result().content
    (_, resumed), (next_one,) = server.engine_requests(damaged), server.engine_requests(later)
    assert resumed["received_at"] < next_one["received_at"]


def test_a_waiting_stream_is_kept_alive_is_no_stall_and_never_reaches_the_engine_if_it_is_left(server):
    marker = server.script()
    with open_requests(server, "ann", 4, CHAT, body(CHAT, server.script(**ENDLESS))):
        wait_until(server, "ann", running=4)
        asked = {"model": "m", "input": marker, "stream": True}
        with server.http.stream("POST", "/v1/responses", json=asked) as ours:
            lines = ours.iter_lines()
            assert "response.created" in next(lines)
            with server.http.stream("POST", COMPLETIONS, json=body(COMPLETIONS, marker, stream=True)) as theirs:
                chunks = theirs.iter_raw()
                assert next(chunks) == b"\n"
                assert "trtllm_harmony_requests_waiting 2\n" in server.http.get("/harmony/metrics").text
                shown = harmony("status", server.url, env={"OPENAI_API_KEY": "bob-sesame"}).stdout
                assert re.search("Waiting +2 turns\nKeys +ann: 4 running, 0 waiting.*\n +bob: 0 running, 2 wait", shown)
        wait_until(server, "bob", waiting=0)
    wait_until(server, "ann", running=0)
    assert server.chat("Hi").content and not server.engine_requests(marker)


def test_past_the_limit_that_key_gets_429_on_every_route_and_another_key_is_served(server):
    endless = server.script(**ENDLESS)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as running:
        running.enter_context(open_requests(server, "ann", 4, CHAT, body(CHAT, endless)))
        wait_until(server, "ann", running=4)
        with open_requests(server, "ann", MAX_WAITING // 128, CHAT, body(CHAT, endless, n=128)):
            wait_until(server, "ann", waiting=MAX_WAITING)
            asked = {path: body(path, "Hi") for path in (CHAT, COMPLETIONS, "/v1/messages")}
            for path, one in (asked | {"/v1/responses": {"model": "m", "input": "Hi"}}).items():
                refused = server.http.post(path, json=one, headers=key("ann"))
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "10"), path
                assert refused.json()["error"]["type"] == "rate_limit_error"
            other = pool.submit(server.chat, "Hi")
            wait_until(server, "bob", waiting=1)
            running.close()
            assert other.result().content == "Done."
    wait_until(server, "ann", running=0, waiting=0)


def test_a_batch_of_prompts_is_answered_as_upstream_answers_it(server):
    if server.host != "real":
        pytest.skip("the stand-in's route neither streams nor counts")
    prompts = [server.script(answer=f"Number {number}.") for number in range(6)]
    alone = [server.http.post(COMPLETIONS, json=body(COMPLETIONS, one)).json() for one in prompts]
    texts, before = [one["choices"][0]["text"] for one in alone], hosts.status(server)["keys"]["bob"]
    whole = server.http.post(COMPLETIONS, json=body(COMPLETIONS, prompts)).json()
    assert [choice["text"] for choice in whole["choices"]] == texts and "Number 5." in texts[5]
    assert whole["usage"]["total_tokens"] == sum(one["usage"]["total_tokens"] for one in alone)
    generated = hosts.status(server)["keys"]["bob"]["generated_tokens"] - before["generated_tokens"]
    assert generated == whole["usage"]["completion_tokens"]
    *events, end, _ = server.http.post(COMPLETIONS, json=body(COMPLETIONS, prompts, stream=True)).text.split("\n\n")
    parts = [json.loads(event[6:])["choices"][0] for event in events]
    assert ["".join(part["text"] for part in parts if part["index"] == at) for at in range(6)] == texts
    assert end == "data: [DONE]"
    refused = server.http.post(COMPLETIONS, json=body(COMPLETIONS, prompts, no_such_field=1))
    assert refused.status_code == 400 and "no_such_field" in refused.text


def test_the_log_and_the_metrics_say_who_used_what(server):
    usage = server.http.post(CHAT, json=body(CHAT, "Hi"), headers=key("second")).json()["usage"]
    text = server.http.get("/harmony/metrics").text
    assert 'trtllm_harmony_key_turns_total{key="key-4"} 1\n' in text and " key=key-4 " in server.log()
    for kind, count in [("prompt", usage["prompt_tokens"]), ("generated", usage["completion_tokens"])]:
        assert f'trtllm_harmony_key_tokens_total{{key="key-4",kind="{kind}"}} {count}\n' in text


def test_the_waiting_turns_of_a_key_that_is_taken_away_never_run(server):
    marker, paths = server.script(), (CHAT, "/v1/messages", COMPLETIONS)
    with ThreadPoolExecutor(6) as pool:
        with open_requests(server, "bob", 4, CHAT, body(CHAT, server.script(**ENDLESS))):
            wait_until(server, "bob", running=4)
            asked = [(path, body(path, marker, stream=stream)) for path in paths for stream in (False, True)]
            waiting = [pool.submit(server.http.post, path, json=one, headers=key("ann")) for path, one in asked]
            wait_until(server, "ann", waiting=6)
            server.key_file.write_text(KEYS.replace("ann-sesame", "another-sesame"))
            hosts.eventually(lambda: server.http.get("/v1/models", headers=key("ann")).status_code == 401)
        replies = [reply.result() for reply in waiting]
    server.key_file.write_text(KEYS)
    hosts.eventually(lambda: server.http.get("/v1/models", headers=key("ann")).status_code == 200)
    assert all("invalid_api_key" in reply.text for reply in replies) and not server.engine_requests(marker)
    assert [reply.status_code for reply in replies[::2]] == [401] * 3


def test_keys_change_with_no_restart_and_inherit_nothing(server):
    def status_for(name, path="/v1/models"):
        return server.http.get(path, headers=key(name)).status_code

    stored = server.http.post("/v1/responses", json={"model": "m", "input": "Hi"}, headers=key("first")).json()["id"]
    (saved := server.key_file.with_name("new")).write_text(KEYS.replace("first-sesame\n", "") + "cy cy-sesame\n")
    saved.replace(server.key_file)
    hosts.eventually(lambda: status_for("first") == 401)
    assert status_for("cy") == 200 and status_for("second", f"/v1/responses/{stored}") == 404  # it is key-3 now
    server.key_file.write_text("")
    hosts.eventually(lambda: hosts.status(server)["key_file_problem"])
    assert [status_for(name) for name in ("cy", "first", "")] == [200, 401, 401]
    server.key_file.write_text(KEYS)
    hosts.eventually(lambda: status_for("first", f"/v1/responses/{stored}") == 200)
