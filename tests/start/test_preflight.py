import base64
import json
import os
import shutil
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from support import hosts
from support.commands import harmony
from support.loopback import free_port
from trtllm_harmony_fix.base import installed
from trtllm_harmony_fix.check.client import server_url
from trtllm_harmony_fix.cli.check import check
from trtllm_harmony_fix.kernel.gpu import Gpu
from trtllm_harmony_fix.launch import engine_checks, memory, vocabulary
from trtllm_harmony_fix.launch.invocation import read_invocation
from trtllm_harmony_fix.launch.preflight import check_start
from trtllm_harmony_fix.launch.recipes import RECOMMENDED

MODEL = str(hosts.TESTS / "rig" / "model")
EAGLE = f"speculative_config:\n  decoding_type: Eagle\n  max_draft_len: 3\n  speculative_model_dir: {MODEL}\n"
VOCABULARY = Path(os.environ[vocabulary.VARIABLE], vocabulary.FILE_NAME)


def findings(tmp_path, content, *flags, **environment):
    (tmp_path / "o.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
    invocation = read_invocation(
        [MODEL, "--port", "0", "--extra_llm_api_options", str(tmp_path / "o.yml"), *flags], environment
    )
    return [str(finding) for finding in check_start(invocation) if finding.level != "ok"]


@pytest.mark.parametrize("saved", [EAGLE, "\ufeff" + EAGLE.replace("\n", "\r\n"), "---\n" + EAGLE + "\n\n# \tend"])
def test_yaml_as_people_save_it(tmp_path, saved):
    assert [finding.split()[1] for finding in findings(tmp_path, saved)] == ["prompt-limit:"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (EAGLE.replace("  max", "\tmax"), "line 3: found character '\\t'"),
        (EAGLE.replace("  max", "   max"), "line 3: mapping values are not allowed"),
        (EAGLE.replace("  ", "\xa0\xa0"), "line 2: a no-break space"),
        (EAGLE.replace("type: ", "type:\xa0"), "line 3: mapping values are not allowed"),
        (EAGLE.encode("utf-16"), "line 1: not UTF-8"),
        ("a: 1\nb: \x00", "line 2: unacceptable character"),
        ("a: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        ("a: 1\nb:\n  c: 2026-02-30", "line 3: 2026-02-30 looks like a YAML timestamp"),
        (f"```yaml\n{EAGLE}```\n", "line 1: found character '`'"),
        ("enable_autotuner:false", "not a mapping"),
        (EAGLE.replace(MODEL, "/no/such/draft"), "/no/such/draft is not a folder"),
    ],
)
def test_what_is_certain_to_fail_is_an_error_with_its_cause(tmp_path, content, says):
    assert any(finding.startswith("error") and says in finding for finding in findings(tmp_path, content))


def test_doubts_are_only_warnings(tmp_path):
    found = findings(
        tmp_path,
        "cuda_graph_config: {max_batch_size: 4}\nmax_seq_len: 1\nmax_seq_len: 4096\n",
        "--max_batch_size",
        "16",
    )
    assert all(finding.startswith("warning") for finding in found)
    for says in ("line 1: CUDA graphs cover 4", "line 3: max_seq_len is given twice", "over 4096 tokens"):
        assert says in "".join(found)


def test_quoted_values_count(tmp_path):
    found = findings(tmp_path, 'max_num_tokens: "4096"\nenable_chunked_prefill: "false"\ntensor_parallel_size: "2"\n')
    assert len(found) == 1 and "over 4096 tokens" in found[0]


@pytest.mark.parametrize(("version", "level"), [("1.3.0rc3", "error"), ("1.3.0rc13", "warning"), (None, "warning")])
@pytest.mark.parametrize(
    ("backend", "sm", "is_named"), [("TRTLLM", 121, True), ("TRTLLM", 100, False), ("CUTLASS", 121, False)]
)
def test_the_data_centres_moe_backend_is_named_on_a_spark(tmp_path, monkeypatch, version, level, backend, sm, is_named):
    """It is certain to fail only on the releases that are known to refuse it."""
    monkeypatch.setattr(installed, "version", lambda: version)
    monkeypatch.setattr(engine_checks, "first_gpu", lambda: Gpu("GPU", sm))
    found = [one for one in findings(tmp_path, f"moe_config:\n  backend: {backend}\n") if " moe: " in one]
    assert [one.split()[0] for one in found] == [level] * is_named
    assert all("line 2" in one and "CUTLASS" in one for one in found)


def test_warnings_go_when_their_cause_does(tmp_path):
    assert findings(tmp_path, EAGLE + "  allow_advanced_sampling: true\n", "--enable_chunked_prefill") == []
    missing_draft = EAGLE.replace(MODEL, "/gone")
    assert findings(tmp_path, missing_draft, "--max_num_tokens", "65536", TRTLLM_HARMONY_ENGINE="no-speculation") == []


@pytest.mark.parametrize(("command", "env"), [(hosts.OURS, {}), (hosts.STOCK, {"TRTLLM_HARMONY": "1"})])
@pytest.mark.slow
def test_a_port_in_use_stops_the_start_before_anything_loads(command, env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = hosts.run("B", [*command, MODEL, "--host", "127.0.0.1", "--port", taken.getsockname()[1]], env)
    assert done.returncode == 1 and "is in use" in done.stderr and "Loading weights" not in done.stdout


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_dry_run_and_doctor_agree_and_start_nothing(host, tmp_path):
    (tmp_path / "o.yml").write_text(EAGLE + "env_overrides: {HF_TOKEN: hunter2222}\n")
    arguments = [MODEL, "--port", free_port(), "--config", tmp_path / "o.yml"]
    dry = hosts.run(host, [*hosts.OURS, *arguments, "--harmony-dry-run"])
    assert dry.returncode == 0 and "max_draft_len: 3" in dry.stdout and "hunter2222" not in dry.stdout
    doctor = hosts.run(host, [Path(hosts.OURS[0]).with_name("trtllm-harmony"), "doctor", "--json", *arguments])
    found = json.loads(doctor.stdout)["findings"]
    assert {"hooks", "kernel", "yaml", "options", "draft", "vocabulary"} <= {finding["check"] for finding in found}
    assert all(f["message"] in dry.stdout and (f["advice"] or f["level"] == "ok") for f in found)
    assert (found[0]["check"], found[0]["level"], doctor.returncode) == ("hooks", "ok", 0)


@pytest.mark.parametrize(
    ("host", "arguments", "step"),
    [
        ("B", [], f"--harmony-recipe {RECOMMENDED}`. When it is ready, run `trtllm-harmony check`."),
        ("B", [MODEL, "--port", "0"], f"{MODEL} --port 0`. When it is ready, run `trtllm-harmony check localhost:0`."),
        ("B", [MODEL, "--port", "0", "--config", "/gone"], "do what the yaml error says"),
        (None, [], "do what the tensorrt-llm error says"),
    ],
)
@pytest.mark.slow
def test_doctor_ends_with_the_next_step(host, arguments, step):
    said = hosts.run(host, [Path(hosts.OURS[0]).with_name("trtllm-harmony"), "doctor", *arguments]).stdout
    assert said.splitlines()[-1].startswith("Next: ") and step in said.splitlines()[-1]


def test_check_goes_to_the_usual_address_unless_told():
    assert server_url(check.make_context("check", []).params["url"]) == "http://localhost:8000"


def test_doctor_refuses_an_unknown_flag():
    assert harmony("doctor", "--jsno").exit_code == 2


@pytest.mark.parametrize(
    ("total", "available", "free", "ranks", "sm", "expected"),
    [
        (120, 110, 100, 1, 121, ["ok"]),
        (120, 110, 10, 1, 121, ["warning"]),
        (120, 40, 40, 1, 121, ["warning"]),
        (50, 45, 45, 1, 121, ["error"]),
        (50, 45, 45, 2, 121, ["ok"]),
        (50, 45, 45, 1, None, ["warning"]),
        (50, 45, 45, 1, 90, []),
    ],
)
def test_memory(tmp_path, monkeypatch, total, available, free, ranks, sm, expected):
    figures = SimpleNamespace(total=total << 30, available=available << 30, free=free << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: figures)
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(61 << 30)
    assert [f.level for f in memory.check_memory(str(tmp_path), None, ranks, sm and Gpu("GPU", sm))] == expected


@pytest.fixture(scope="module")
def tokenizer_json():
    """gpt-oss's vocabulary, written as a checkpoint holds it."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in visible]
    letter = {byte: chr(byte) for byte in visible} | {byte: chr(256 + index) for index, byte in enumerate(hidden)}
    ranks = (line.split() for line in reversed(VOCABULARY.read_bytes().splitlines()))
    return json.dumps({"model": {"vocab": {"".join(map(letter.get, base64.b64decode(t))): int(r) for t, r in ranks}}})


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_the_vocabulary_is_rebuilt_from_the_checkpoint_for_upstream_too(host, tmp_path, cached, tokenizer_json):
    checkpoint = cached("openai/gpt-oss-20b", (hosts.TESTS / "rig" / "model" / "config.json").read_text())
    (checkpoint / "tokenizer.json").write_text(tokenizer_json)
    if host == "real":  # upstream loads the file too, so it must be a whole tokenizer
        shutil.copytree(VOCABULARY.parent.parent / "tokenizer", checkpoint, dirs_exist_ok=True)
    with hosts.serve(host, model=checkpoint, env={vocabulary.VARIABLE: ""}) as server:
        assert server.chat("Hi").content == "Done."
    assert [file.read_bytes() for file in (tmp_path / "hf" / "trtllm-harmony").iterdir()] == [VOCABULARY.read_bytes()]


@pytest.mark.parametrize("flag", ["--revision", "--hf_revision", "--config"])
def test_a_fine_tune_is_known_by_the_revision_that_is_given(flag, tmp_path, cached, tokenizer_json):
    (checkpoint := cached("acme/coder")).joinpath("tokenizer.json").write_text(tokenizer_json)
    (refs := checkpoint.parent.parent / "refs").joinpath("main").rename(refs / "v2")
    (options := tmp_path / "options.yml").write_text("revision: v2")
    del os.environ[vocabulary.VARIABLE]
    invocation = read_invocation(["acme/coder", "--port", "0", flag, str(options) if flag == "--config" else "v2"], {})
    levels = {finding.check: finding.level for finding in check_start(invocation)}
    assert invocation.is_gpt_oss and invocation.names_a_download and levels["model"] == levels["vocabulary"] == "ok"


@pytest.mark.slow
def test_the_vocabulary_of_a_revision_is_ready_before_the_weights_load(cached, tokenizer_json):
    (checkpoint := cached("acme/coder")).joinpath("tokenizer.json").write_text(tokenizer_json)
    (refs := checkpoint.parent.parent / "refs").joinpath("main").rename(refs / "v2")
    program = f"""
import os, trtllm_harmony_fix
from tensorrt_llm.llmapi.llm import BaseLLM
BaseLLM.__init__ = lambda self, model, **_: sys.exit(not os.environ.get({vocabulary.VARIABLE!r}))
del os.environ[{vocabulary.VARIABLE!r}]
trtllm_harmony_fix.apply()
BaseLLM("acme/coder", revision="v2")
"""
    hosts.python("B", program)


def test_a_spoilt_cache_is_rebuilt_and_a_wrong_tokenizer_is_not_used(tmp_path, cached, tokenizer_json):
    (checkpoint := cached("a/b")).joinpath("tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    (folder := tmp_path / "hf" / "trtllm-harmony").mkdir()
    (folder / vocabulary.FILE_NAME).write_text("cut sho")
    del os.environ[vocabulary.VARIABLE]
    assert "wrong hash" in vocabulary.provide_vocabulary("a/b").message and vocabulary.VARIABLE not in os.environ
    (checkpoint / "tokenizer.json").write_text(tokenizer_json)
    assert vocabulary.provide_vocabulary("a/b").level == "ok" and os.environ[vocabulary.VARIABLE] == str(folder)


def test_starts_with_a_cache_that_cannot_be_written_share_one_copy(tmp_path, monkeypatch, cached, tokenizer_json):
    cached("a/b").joinpath("tokenizer.json").write_text(tokenizer_json)
    (tmp_path / "hf" / "trtllm-harmony").touch()  # a file in the folder's place stops root too
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    for _ in range(2):
        del os.environ[vocabulary.VARIABLE]
        assert vocabulary.provide_vocabulary("a/b").level == "ok"
    (copy,) = temporary.glob("*/*")
    assert copy.read_bytes() == VOCABULARY.read_bytes() and os.environ[vocabulary.VARIABLE] == str(copy.parent)

    monkeypatch.setattr(os, "getuid", lambda: copy.stat().st_uid + 1)
    del os.environ[vocabulary.VARIABLE]
    assert "belongs to another user" in vocabulary.provide_vocabulary("a/b").message


@pytest.mark.parametrize(("content", "says"), [(None, "No such file"), ("<html>", "wrong hash")])
def test_a_wrong_vocabulary_stops_the_start(tmp_path, content, says):
    if content:
        (tmp_path / vocabulary.FILE_NAME).write_text(content)
    done = hosts.run("B", [*hosts.OURS, MODEL, "--port", "0"], {vocabulary.VARIABLE: str(tmp_path)})
    assert done.returncode == 1 and says in done.stderr and "Loading weights" not in done.stdout
