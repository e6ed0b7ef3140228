import contextlib
import json
import socket
import subprocess
import sys

import pytest

from support import hosts, loopback
from support.commands import harmony
from trtllm_harmony_fix.base.terminal import printable
from trtllm_harmony_fix.cli.client_settings import CLIENTS

HOOKS = [{"name": name, "state": "applied"} for name in ("chat", "responses", "messages")]
STATUS = {"hooks": HOOKS, "context": {"tokens": 100_000, "set_by": "max_seq_len"}}
NAMES = [
    "openai/gpt-oss-120b",
    'it\'s "a" $(echo b) `c` \\ #d; !e',
    "{env:HOME}\\{file:a}",
    "模型😀\n\x1b[2J\x7f\u2028",
]


@contextlib.contextmanager
def serving(status=STATUS, model="m", key=None):
    pages = {"/harmony/status": status, "/v1/models": {"data": [{"id": model}] if model else []}}

    class Handler(loopback.QuietHandler):
        def do_GET(self):
            is_let_in = not key or self.headers["authorization"] == f"Bearer {key}"
            self.send_response((200 if pages[self.path] else 404) if is_let_in else 401)
            self.end_headers()
            self.wfile.write(json.dumps(pages[self.path]).encode())

    with loopback.address_of(Handler) as address:
        yield address


def printed(client, name):
    with serving(model=name) as url:
        text = harmony("connect", client, url).stdout
    assert text.replace("\n", "").isprintable()
    return text


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_every_client_gets_the_servers_own_address_model_and_limit(host, tmp_path, monkeypatch):
    with hosts.serve(host, "--max_num_tokens", "9000") as server:
        monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path))
        for client, kind in CLIENTS.items():
            result = harmony("connect", client, f"{server.url}/v1/")
            facts = json.loads(harmony("connect", client, server.url, "--json").stdout)
            assert (result.exit_code, result.stdout) == (0, facts["text"] + "\n") and server.url in result.stdout
            assert (facts["model"], facts["context"]["tokens"]) == ("model", 9000)
            assert "serves model, with a context of 9000 tokens" in result.stderr
            assert ("max_num_tokens" in result.stderr) == bool(facts["warning"]) == kind.has_long_prompt
            assert not kind.has_long_prompt or "9000" in result.stdout.replace(server.url, "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_a_shell_reads_any_name_back(name):
    script = printed("claude-code", name) + "printenv ANTHROPIC_MODEL CLAUDE_CODE_MAX_CONTEXT_TOKENS"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{printable(name)}\n100000\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")
@pytest.mark.parametrize("name", NAMES)
def test_codex_reads_any_name_back_above_the_users_own_settings(name):
    import tomllib

    config = tomllib.loads(printed("codex", name) + 'mine = 1\n[model_providers.other]\nname = "Other"\n')
    assert (config["model"], config["model_context_window"], config["mine"]) == (printable(name), 100_000, 1)
    assert 60_000 < config["model_auto_compact_token_limit"] <= 75_000
    assert config["model_providers"].keys() == {"trtllm", "other"}


@pytest.mark.parametrize("name", NAMES)
def test_opencode_reads_any_name_back_and_finds_nothing_to_expand(name):
    text = printed("opencode", name)
    assert "{env:" not in text and "{file:" not in text
    assert json.loads(text)["provider"]["trtllm"]["models"][printable(name)]["limit"]["context"] == 100_000


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"status": None}, "Only a server that trtllm-harmony-serve started"),
        ({"status": "<html>\x1b"}, "Only a server that trtllm-harmony-serve started"),
        ({"status": STATUS | {"context": None}}, "must serve gpt-oss"),
        ({"status": STATUS | {"hooks": HOOKS[:2]}}, "needs the `messages` hook"),
        ({"model": None}, "should list the model"),
    ],
)
def test_a_server_that_will_not_do(server, cause):
    with serving(**server) as url:
        result = harmony("connect", "claude", url)
    assert (result.exit_code, result.stdout) == (2, "") and cause in result.stderr


def test_bad_usage_and_no_server():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unanswered.getsockname()[1]}"
        causes = {("claude", url): "Cannot connect", ("emacs", url): "'opencode'", ("codex", "a b"): "not a server's"}
        for arguments, cause in causes.items():
            result = harmony("connect", *arguments)
            assert (result.exit_code, result.stdout) == (2, "") and cause in result.stderr


@pytest.mark.parametrize("client", CLIENTS)
def test_the_settings_name_the_keys_variable_if_the_server_needs_a_key_and_never_hold_it(client, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    with serving(key="sesame") as keyed, serving() as unkeyed:
        result, as_json = harmony("connect", client, keyed), harmony("connect", client, keyed, "--json")
        without = harmony("connect", client, unkeyed).stdout
    assert "sesame" not in result.output + as_json.output and "none" not in result.stdout
    reference = {"codex": 'env_key = "OPENAI_API_KEY"', "opencode": '"{env:OPENAI_API_KEY}"'}.get(client, "$OPENAI_API")
    assert reference in result.stdout and reference not in without
    if variable := json.loads(as_json.stdout)["key_variable"]:
        assert subprocess.check_output(["sh", "-c", f"{result.stdout}printenv {variable}"], text=True) == "sesame\n"


@pytest.mark.parametrize(("key", "cause"), [("", "needs a key"), ("wrong", "does not accept the key")])
@pytest.mark.parametrize("command", [("connect", "codex"), ("check",), ("check", "--model", "m")])
def test_a_missing_or_wrong_key_is_named(command, key, cause, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with serving(key="sesame") as url:
        result = harmony(*command, url)
    assert result.exit_code == 2 and cause in result.stderr and "OPENAI_API_KEY" in result.stderr
