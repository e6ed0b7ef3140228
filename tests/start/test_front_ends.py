"""The newest TensorRT-LLM starts eight server processes. support/front_ends.py gives that shape to each host."""

import json
import sys

import pytest

from support import hosts
from support.commands import harmony
from support.harmony import RECOVERABLE_CALL, TOOLS
from support.loopback import free_port

pytestmark = pytest.mark.slow
COMMAND = [sys.executable, "-c", f"import runpy; runpy.run_path({str(hosts.TESTS / 'support' / 'front_ends.py')!r})"]
MODEL = hosts.TESTS / "rig" / "model"
WAYS_IN = {"launcher": {}, "variable": {"TRTLLM_HARMONY": "1"}, "apply": {}}


def count(host, way_in, *arguments):
    done = hosts.run(
        host, [*COMMAND, "serve", "--port", free_port(), *arguments], {"WAY_IN": way_in, **WAYS_IN[way_in]}
    )
    return done.stderr.partition("front ends: ")[2].split()[:1] or done.stderr


@pytest.mark.parametrize("host", ["D", hosts.REAL])
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_gpt_oss_gets_one_front_end_by_every_way_in(host, way_in):
    assert count(host, way_in, MODEL) == ["1"]


def test_a_count_that_is_asked_for_and_other_models_are_left_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert count("D", "launcher", tmp_path) == count("D", "launcher", MODEL, "--harmony-skip", "front-ends") == ["8"]
    assert count("D", "launcher", MODEL, "--num_serve_frontends", "3") == ["3"]


@pytest.mark.parametrize("host", ["C", "D", hosts.REAL])
def test_a_further_front_end_knows_the_first_ones_engine_and_says_what_it_cannot_count(host):
    flags, env = ["--num_serve_frontends", "2", "--harmony-per-request"], {"WAY_IN": "launcher"}
    with hosts.serve(host, *flags, command=COMMAND, env=env) as first:
        env |= json.loads((first.folder / "inherited").read_text()) | {"TLLM_EXECUTOR_FRONTEND_ID": "1"}
        with hosts.serve(host, *flags, command=COMMAND, env=env) as further:
            one, other = hosts.status(first), hosts.status(further)
            assert all(one[key] == other[key] for key in ("kernel", "engine", "context", "guard", "per_request"))
            assert [one["workers"][0]["pid"]] == [worker["pid"] for worker in other["workers"]]
            assert other["front_ends"] == 2
            assert "never reported" not in further.log() and other["guard"]["speculation"]
            reply = further.chat(further.script(first=RECOVERABLE_CALL), tools=TOOLS, speculation=False)
            assert reply.finish == "tool_calls"
            checked = harmony("check", further.url, "--json")
            assert checked.exit_code == 0 and json.loads(checked.stdout)["repairs"] is None
            assert "Front ends  2" in harmony("status", further.url).stdout
