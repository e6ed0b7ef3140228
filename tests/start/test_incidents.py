import errno
import json
import os
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from support.commands import harmony, json_lines
from support.harmony import NAMELESS_CALL, RECOVERABLE_CALL, SOUND_CALL, WANTS_ROME, tool
from support.loopback import free_port
from support.turns import play
from trtllm_harmony_fix.launch.redaction import Redactor
from trtllm_harmony_fix.serving import recorder

PRIVATE = {"type": "object", "properties": {"city": {"type": "string", "description": "confidential"}}}
HF_TOKEN = "hf_" + "a1" * 15


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_from_a_damaged_turn_to_a_report_that_decodes(host, tmp_path):
    folder, env = tmp_path / "new" / "captures", {"HF_TOKEN": "plain-looking", "NCCL_DEBUG": "INFO"}
    yaml = "env_overrides: {MY_API_KEY: hunter2222}\n"
    with hosts.serve(host, "--harmony-capture", str(folder), env=env, yaml=yaml) as server:
        for first in (SOUND_CALL, NAMELESS_CALL):
            server.chat(
                server.script(first=first, **WANTS_ROME) + "confidential", tools=[tool(parameters=PRIVATE, strict=True)]
            )
        hosts.eventually(lambda: hosts.status(server)["captures"] == {"written": 1, "lost": 0})
        assert harmony("report", "--url", server.url, "--capture", folder, "--out", tmp_path / "r.json").exit_code == 0
    (capture,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, capture)] == [0o700, 0o600]
    for file in (capture, tmp_path / "r.json"):
        (line,) = json_lines(harmony("decode", file, "--json"))
        assert (line["outcome"], line["tool_calls"]) == ("resumed", [WANTS_ROME["call"]])
        assert not any(secret in file.read_text() for secret in ("confidential", "plain-looking", "hunter2222"))
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["options"]["speculative_config"]["max_draft_len"] == 5 and "--harmony-capture" in report["command"]
    assert report["environment"]["NCCL_DEBUG"] == "INFO" and report["status"]["counters"]["resumes"] == 1


@pytest.mark.slow
def test_a_report_finds_the_server_on_its_recipes_port_and_takes_its_plan(tmp_path):
    port, recipe = free_port(), f"format: trtllm-harmony-recipe\nversion: 1\nmodel: {hosts.TESTS / 'rig' / 'model'}\n"
    (tmp_path / "mine.yml").write_text(recipe + f"flags: {{port: {port}}}\n")
    env, url = os.environ | hosts.environment("B"), f"http://localhost:{port}"
    with subprocess.Popen([*hosts.OURS, "--harmony-recipe", "mine.yml"], env=env, cwd=tmp_path) as server:
        try:
            hosts.eventually(lambda: harmony("status", url).exit_code == 0, 60)
            report = json.loads(harmony("report", "--json", "--url", url).stdout)
        finally:
            server.terminate()
    assert "mine.yml" in report["command"] and report["plan"] == report["status"]["plan"] is not None


def test_the_folder_is_capped_and_only_our_oldest_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_TOTAL_BYTES", 4000)
    (tmp_path / "capture-mine.json").write_text("x" * 9000)
    (tmp_path / "capture-20200101T000000Z-0.json").write_text("x" * 3000)
    writer, turn = recorder.Recorder(tmp_path), play(RECOVERABLE_CALL).turn
    for number in range(20):
        writer.offer(f"r{number}", turn)
    writer.close()
    kept = [path.read_text() for path in tmp_path.iterdir() if path.name != "capture-mine.json"]
    assert (tmp_path / "capture-mine.json").exists() and sum(map(len, kept)) <= 4000 and "Request r19:" in "".join(kept)


def test_a_stuck_and_then_full_disk_costs_only_captures(tmp_path, monkeypatch, caplog):
    def stuck_then_full(_):
        unstuck.wait()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    unstuck, writer, turn = threading.Event(), recorder.Recorder(tmp_path), play(RECOVERABLE_CALL).turn
    monkeypatch.setattr(recorder, "MAX_WAITING_BYTES", 50_000)
    monkeypatch.setattr(os, "fsync", stuck_then_full)
    for _ in range(200):
        writer.offer("r", turn)
    unstuck.set()
    writer.close()
    assert (writer.written, writer.lost, list(tmp_path.iterdir())) == (0, 200, [])
    assert caplog.text.count("already waiting") == caplog.text.count("No space left") == 1


def test_a_capture_that_holds_a_secret_is_left_out_of_a_report(tmp_path):
    writer = recorder.Recorder(tmp_path / "captures")
    writer.offer("r", play(RECOVERABLE_CALL.replace("Rome", HF_TOKEN)).turn)
    writer.close()
    result = harmony("report", "--json", "--capture", tmp_path / "captures", "a/model", "--port", "0")
    assert json.loads(result.stdout)["captures"] == [] and "left out" in result.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            ["--api_key", "abc", "--hf-token=xyz", "--port", "1"],
            ["--api_key", "<removed>", "--hf-token=<removed>", "--port", "1"],
        ),
        (["--x", "https://me:pw@host/a?token=abc&b=1"], ["--x", "https://<removed>@host/a?token=<removed>&b=1"]),
        (["--x", f'{{"password": "a b", "t": "{HF_TOKEN}"}}'], ["--x", '{"password": <removed>, "t": "<removed>"}']),
        (["--header", "Authorization: Bearer abc.def"], ["--header", "Authorization: <removed>"]),
        (["--max_num_tokens", "9", "--tokenizer", "a/b"], ["--max_num_tokens", "9", "--tokenizer", "a/b"]),
    ],
)
def test_redaction(words, expected):
    assert Redactor().command(words) == expected


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_counters_appear_on_upstreams_prometheus_route(host):
    with hosts.serve(host, yaml="return_perf_metrics: true\n") as server:
        server.chat("Hi")
        text = server.http.get("/prometheus/metrics", headers={"accept": "application/openmetrics-text"}).text
    assert 'trtllm_harmony_turns_total{outcome="clean"} 1\n' in text and "# EOF" not in text


def test_a_report_keeps_our_own_names_counts_and_words(tmp_path, monkeypatch):
    status = {"counters": {"faults": {"token_loop": 3, "stray_token": 0}}, "self_test": {"detail": "token_loop: 1"}}
    quoting = status | {"guard": {"reason": "it quotes hunter2222"}}
    monkeypatch.setattr("trtllm_harmony_fix.cli.report._status", lambda *_: quoting)
    (tmp_path / "o.yml").write_text("just text")
    result = harmony("report", "--json", "/m", "--port", "0", "--config", tmp_path / "o.yml", "--x=api_key=hunter2222")
    content = json.loads(result.stdout)
    assert content["status"] == status | {"guard": {"reason": "it quotes <removed>"}}
    assert "Write `key: value` lines" in result.stdout and "hunter2222" not in result.stdout


@pytest.mark.slow
def test_a_burst_of_captures_is_all_written_before_sigterm_ends_the_server(tmp_path):
    slow_disk = (
        "import os, time; os.fsync = lambda _: time.sleep(0.01); from trtllm_harmony_fix.cli.serve import main; main()"
    )
    with hosts.serve("B", "--harmony-capture", str(tmp_path), command=[sys.executable, "-c", slow_disk]) as server:
        markers = [server.script(first=RECOVERABLE_CALL) for _ in range(200)]
        with ThreadPoolExecutor(200) as pool:
            assert all(pool.map(lambda marker: server.chat(marker, tools=[tool()], stream=True).calls, markers))
        server.process.terminate()
        server.process.wait(60)
    assert len(list(tmp_path.iterdir())) == 200
