"""What `tune` sends, and the recipes that it writes."""

import itertools
import json
import os
import socket

import pytest

from cpu_rig import model
from support import hosts
from support.commands import harmony
from trtllm_harmony_fix.check.battery import Scenario
from trtllm_harmony_fix.cli.serve_arguments import invocation_of, split_arguments
from trtllm_harmony_fix.tune.starts import Start
from trtllm_harmony_fix.tune.work import MAX_TOKENS, jobs_of_round

MODEL = str(hosts.TESTS / "rig" / "model")
EAGLE = f"speculative_config: {{decoding_type: Eagle, max_draft_len: 4, speculative_model_dir: {MODEL}}}\n"


def test_the_loops_reach_about_32000_tokens_and_each_request_extends_the_last():
    jobs = jobs_of_round(1, [], 1)
    sizes = [sum(len(model.encode(m["content"] or "")) for m in job.scenarios[-1].body["messages"]) for job in jobs]
    assert sizes[0] < 1500 and 5000 < sizes[1] < 10_000 and 26_000 < sizes[2] < 32_768 - MAX_TOKENS - 500
    for job in jobs:
        first, second, third = (request.body["messages"] for request in job.scenarios)
        assert second[: len(first)] == first and third[: len(second) - 1] == second[:-1]


def test_rounds_repeat_at_each_start_and_share_no_beginning():
    assert jobs_of_round(1, [], 2) == jobs_of_round(1, [], 2)
    jobs = list(itertools.chain(*(jobs_of_round(number, [], 2) for number in range(3))))
    assert len({job.scenarios[0].body["messages"][0]["content"] for job in jobs}) == len(jobs) == 18


@pytest.mark.parametrize(
    ("api", "body", "tagged"),
    [
        ("chat", {"messages": ["m"]}, {"messages": [{"role": "system", "content": "Session 2.0."}, "m"]}),
        ("responses", {"input": "i"}, {"input": "i", "instructions": "Session 2.0.\n"}),
        ("messages", {"system": "s"}, {"system": "Session 2.0.\ns"}),
        ("messages", {"system": ["s"]}, {"system": [{"type": "text", "text": "Session 2.0."}, "s"]}),
    ],
)
def test_a_users_request_is_tagged_and_fills_the_concurrency(api, body, tagged):
    jobs = jobs_of_round(2, [Scenario("mine", api, body)], 3)
    assert len(jobs) == 3 and jobs[0].scenarios[0].body == tagged


def start_of(*arguments):
    arguments = list(map(str, arguments))
    return Start(invocation_of(arguments), os.environ | split_arguments(arguments)[1])


def test_the_winners_recipe_is_the_users_start_at_another_length(tmp_path, monkeypatch):
    monkeypatch.chdir(hosts.TESTS)
    (tmp_path / "o.yml").write_text(EAGLE.replace(MODEL, "rig/model") + "env_overrides: {HF_TOKEN: hunter22, A: b}")
    flags = [
        "--tp_size",
        1,
        "--port=8355",
        "--trust_remote_code",
        "--harmony-resumes",
        1,
        "--harmony-api-key",
        "sesame",
    ]
    start = start_of("rig/model", "--config", tmp_path / "o.yml", *flags)
    assert start.write_winner(tmp_path, 2, ran_on_gpu=False) == ["HF_TOKEN"]
    assert start.flags_left_out == ["--harmony-api-key"]
    monkeypatch.chdir("/")
    plan = invocation_of(["--harmony-recipe", str(tmp_path)])
    assert plan.arguments == ["serve", MODEL, "--tp_size", "1", "--port", "8355", "--trust_remote_code"]
    speculation = {"decoding_type": "Eagle", "max_draft_len": 2, "speculative_model_dir": MODEL}
    assert (plan.options, plan.settings.resumes) == (
        {"speculative_config": speculation, "env_overrides": {"A": "b"}},
        1,
    )
    assert "hunter22" not in json.dumps([start.described(), start.options_to_save(2)])


def test_a_bundled_recipe_without_speculation_keeps_all_else(tmp_path):
    start_of("--harmony-recipe", "gpt-oss-120b-eagle3-agents").write_winner(tmp_path, 0, ran_on_gpu=False)
    given, winner = (
        invocation_of(["--harmony-recipe", name]) for name in ("gpt-oss-120b-eagle3-agents", str(tmp_path))
    )
    del given.options["speculative_config"]
    assert (winner.arguments, winner.options) == (given.arguments, given.options)
    assert winner.settings.reasoning_effort == "medium"


@pytest.mark.parametrize(
    ("options", "flags", "says"),
    [
        ("enable_autotuner: false", [], "no draft model"),
        (EAGLE, ["--harmony-engine", "no-speculation"], "no draft model"),
        (EAGLE, ["--port", "BUSY"], "is in use"),
        (EAGLE.replace(MODEL, "/no/draft"), [], "/no/draft is not a folder"),
        (EAGLE, ["--draft-lengths", "1,-2"], "whole numbers"),
        (EAGLE, ["--repeat", "1"], "--repeat"),
        (EAGLE, ["--middleware", "a", "--middleware", "b"], "given 2 times"),
        (EAGLE, ["--requests", "/no/file"], "No such file"),
        (EAGLE, ["--harmony-dry-run"], "real starts"),
        (EAGLE, ["--out", "HERE"], "options.yml would be overwritten"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_starts(tmp_path, options, flags, says):
    (tmp_path / "options.yml").write_text(options)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [{"BUSY": taken.getsockname()[1], "HERE": tmp_path}.get(flag, flag) for flag in flags]
        port = [] if "--port" in flags else ["--port", 0]
        start = [MODEL, "--host", "127.0.0.1", *port, "--config", tmp_path / "options.yml"]
        result = harmony("tune", *start, "--out", tmp_path / "out", *flags)
    assert result.exit_code == 2 and says in result.stderr and not (tmp_path / "out").exists()
