"""Keys and origins on a running server, and what belongs to a key."""

import json

import pytest

from support import hosts
from support.commands import harmony

pytestmark = pytest.mark.slow
ANN, BOB = ({"authorization": f"Bearer {name}-sesame"} for name in ("ann", "bob"))
FLAGS = ("--harmony-api-key", "ann-sesame,bob-sesame", "--harmony-allow-origin", "https://chat.example.com")
REUSE = "kv_cache_config:\n  enable_block_reuse: true\n"
TEXT = "Here is something that only Ann should know. " * 40


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def main_host(request):
    return request.param


@pytest.fixture(scope="module", params=["ours", "skip-all"])
def shared(request, main_host):
    flags = (*FLAGS, "--harmony-skip", "all") if request.param == "skip-all" else FLAGS
    with hosts.serve(main_host, *flags, speculation=False, yaml=REUSE) as server:
        server.host, server.is_ours = main_host, request.param == "ours"
        yield server
        assert "sesame" not in server.log()


def test_every_route_but_health_needs_a_key(shared):
    paths = shared.http.get("/openapi.json", headers=ANN).json()["paths"]
    ours = ["/harmony/status", "/harmony/metrics", "/v1/messages", "/v1/messages/count_tokens", "/docs", "/nothing"]
    for path in {*paths, *ours} - {"/health"}:
        assert {shared.http.request(method, path).status_code for method in ("GET", "POST", "DELETE")} == {401}
    assert shared.http.get("/health").status_code == 200
    assert shared.http.post("/kv_cache_events", headers=BOB).status_code == 403
    status = shared.http.get("/harmony/status", headers={"x-api-key": "bob-sesame"})
    assert "sesame" not in status.text
    assert status.json()["self_test"]["result"] in (("clean", "no_call") if shared.is_ours else ("skipped",))


def test_only_named_and_local_pages_get_in(shared):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    for origin, status in [("https://chat.example.com", 200), (shared.url, 200), ("https://example.com", 403)]:
        response = shared.http.post("/v1/chat/completions", json=body, headers=ANN | {"origin": origin})
        assert response.status_code == status
        assert response.headers.get("access-control-allow-origin") == (origin if status == 200 else None)


@pytest.mark.parametrize(
    ("path", "field"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input"), ("/v1/completions", "prompt")]
)
def test_a_cached_prefix_belongs_to_its_key(shared, path, field):
    text = (marker := shared.script(first="<|channel|>final<|message|>Hi.<|return|>")) + TEXT
    body = {"model": "m", field: [{"role": "user", "content": text}] if field == "messages" else text}
    for key in (ANN, ANN, BOB):
        assert shared.http.post(path, json=body, headers=key).status_code == 200
    first, again, bobs = shared.engine_requests(marker)
    assert first["salt"] == again["salt"] != bobs["salt"] and first["salt"] and bobs["salt"]
    assert again["cached_tokens"] > 200 > bobs["cached_tokens"]


def test_no_salt_of_a_clients_reaches_another_keys_cache(shared):
    if not shared.is_ours:
        pytest.skip("upstream's handler for gpt-oss passes no salt on")
    marker = shared.script()
    body = {"model": "m", "messages": [{"role": "user", "content": marker + TEXT}]}
    for key, salt in [(ANN, None), (ANN, "mine"), (BOB, "mine"), (BOB, "key-1"), (BOB, "key-1:")]:
        shared.http.post("/v1/chat/completions", json=body | {"cache_salt": salt}, headers=key).raise_for_status()
    assert len({entry["salt"] for entry in shared.engine_requests(marker)}) == 5


def test_a_stored_response_belongs_to_its_key_and_is_never_overwritten(shared):
    if shared.host != "real" and not shared.is_ours:
        pytest.skip("the stand-in's own handler stores nothing")

    def say(key, words, **fields):
        marker = shared.script(first=f"<|channel|>final<|message|>{words}<|return|>")
        return shared.http.post("/v1/responses", json={"model": "m", "input": marker, **fields}, headers=key)

    path = "/v1/responses/resp_chosen"
    assert say(ANN, "For Ann.", request_id="resp_chosen").status_code == 200
    assert shared.http.get(path, headers=BOB).status_code == shared.http.delete(path, headers=BOB).status_code == 404
    assert say(BOB, "Go on.", previous_response_id="resp_chosen").status_code == 404
    assert say(BOB, "For Bob.", request_id="resp_chosen").status_code == 200  # so he cannot even learn of hers
    second = say(ANN, "In its place.", request_id="resp_chosen")
    assert second.status_code == 400 and "never overwritten" in second.text
    kept = shared.http.get(path, headers=ANN)
    assert "For Ann." in kept.text
    assert "For Bob." in shared.http.get(path, headers=BOB).text
    assert say(ANN, "Go on.", previous_response_id="resp_chosen").status_code == 200
    if shared.is_ours:
        reference = [{"type": "item_reference", "id": kept.json()["output"][-1]["id"]}]
        assert [say(key, "", input=reference).status_code for key in (BOB, ANN)] == [404, 200]


def test_our_commands_send_the_key(shared, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "bob-sesame")
    request = {"messages": [{"role": "user", "content": "Hi"}]}
    (requests := tmp_path / "requests.jsonl").write_text(json.dumps(request))
    commands = [("check", shared.url, "--requests", requests), ("compare", *[shared.url] * 2, "--requests", requests)]
    for command in commands + [("connect", "claude", shared.url)] * shared.is_ours:
        result = harmony(*command)
        assert result.exit_code == 0 and "sesame" not in result.output, result.output
    for key in ("bob-sesame", ""):  # a server on this machine shows its own keys to whoever may read its process
        monkeypatch.setenv("OPENAI_API_KEY", key)
        report = harmony("report", "--json", "--url", shared.url).stdout
        assert json.loads(report)["status"]["hooks"] and "sesame" not in report


def test_another_model_is_guarded_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    with hosts.serve("B", *FLAGS, model=tmp_path) as server:
        assert server.chat("Hi").status == 401
        server.http.headers.update(BOB)
        assert server.chat(server.script(first="Plain text.")).content == "Plain text."


def test_a_cache_that_would_be_shared_stops_the_start():
    yaml = "kv_cache_config:\n  enable_block_reuse: true\n  use_kv_cache_manager_v2: true\n"
    with pytest.raises(RuntimeError, match="would share their cached prompts"):
        hosts.serve("B", *FLAGS, speculation=False, yaml=yaml).__enter__()
