"""`trtllm-harmony tune`, with real starts. The speeds are made up by the rig, and say nothing of any GPU."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from cpu_rig.kernel import OF_THE_TREE, with_library
from support import hosts
from support.commands import harmony
from support.harmony import RECOVERABLE_CALL, TOOLS, WANTS_ROME
from trtllm_harmony_fix.launch.recipes import load_recipe
from trtllm_harmony_fix.tune.record import Tuning

pytestmark = pytest.mark.slow
MODEL = hosts.TESTS / "rig" / "model"
BEST_HOST = "real" if os.environ.get("TRTLLM_SRC") else "B"  # the worlds take minutes, so they run on one
KEY = "sesame-opens-it"


class Bench:
    """A folder with a start's options, in which `tune` is run."""

    def __init__(self, folder, host, kernel=OF_THE_TREE):
        self.folder, self.out = folder, folder / "out"
        (folder / "o.yml").write_text((hosts.TESTS / "rig" / "eagle3.yml").read_text().replace("MODEL", str(MODEL)))
        self.env = os.environ | hosts.environment(host, RIG_DIR=str(folder))
        self.env |= with_library(self.env, kernel)
        self.command = [sys.executable, "-m", "trtllm_harmony_fix.cli.main", "tune", MODEL, "--backend", "pytorch"]
        self.command += ["--port", "0", "--max_batch_size", "4", "--config", folder / "o.yml", "--out", self.out]

    def world(self, **script):
        (self.folder / "world.json").write_text(json.dumps(WANTS_ROME | script))
        request = {"messages": [{"role": "user", "content": "rig:world a private prompt"}], "tools": TOOLS}
        (self.folder / "requests.jsonl").write_text(json.dumps(request))
        self.command += ["--requests", self.folder / "requests.jsonl"]

    def start(self, *flags):
        return subprocess.Popen(
            [*self.command, *flags],
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )

    def run(self, *flags, status=0):
        with self.start(*flags) as process:
            said = process.communicate()[0]
        assert process.returncode == status and not self.servers(), said
        return " ".join(said.split())

    def servers(self):
        processes = psutil.process_iter(["environ"])
        return [one for one in processes if (one.info["environ"] or {}).get("RIG_DIR") == str(self.folder)]

    def winning_length(self):
        return load_recipe(str(self.out)).option_values.get("speculative_config", {}).get("max_draft_len", 0)


@pytest.mark.parametrize("host", [BEST_HOST])
@pytest.mark.parametrize(
    ("world", "lengths", "winner", "says"),
    [
        ({"accepted": [3], "draft_seconds": 0.04}, "1,3,8", 3, "Draft length 3 wins"),
        ({"accepted": [0, 1], "draft_seconds": 0.1}, "2", 0, "speculation is slower"),
        ({"accepted": [3], "damaged": {"3": RECOVERABLE_CALL}}, "1,3", 1, "more damaged, 3 of 3 against 0 of 3"),
        ({"accepted": [0], "noise": 0.3}, "2", 0, "no difference"),
    ],
    ids=["3-is-best", "speculation-loses", "the-fastest-is-damaged", "only-noise"],
)
@pytest.mark.timeout(900)
def test_it_finds_the_best_length_in_a_made_up_world(host, tmp_path, world, lengths, winner, says):
    bench = Bench(tmp_path, host)
    bench.world(**{"step_seconds": 0.1, "draft_seconds": 0} | world)
    assert says in bench.run("--draft-lengths", lengths, "--repeat", "3") and bench.winning_length() == winner


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.timeout(900)
def test_from_end_to_end_with_its_own_work_and_then_its_recipe_starts(host, tmp_path):
    bench = Bench(tmp_path, host)
    with (tmp_path / "o.yml").open("a") as options:
        options.write("enable_chunked_prefill: true\n")
    flags = ["--harmony-api-key", KEY, "--unrepaired"]
    said = bench.run(*flags, "--draft-lengths", "5", "--repeat", "2")
    assert "min left" in said and "length 5, unrepaired diverges from no speculation on 0 of 5" in said
    assert not any(KEY in file.read_text() for file in bench.out.iterdir()) and "--harmony-api-key" in said

    _, repaired, unrepaired = trials = Tuning.read(bench.out / "tune.json").trials
    assert [reply.reply_class for trial in trials for reply in trial.results().replies] == ["clean"] * 3 * 2 * 9
    assert 28_000 < max(reply.prompt_tokens for reply in repaired.results().replies) < 32_000
    if host == "real":  # the stand-in has no sampler to count them in
        assert all(one.draft_steps >= one.accepted[1] > one.accepted[5] > 0 for one in repaired.rounds)
    assert [trial.results().server["kernel"]["sinks"] for trial in (repaired, unrepaired)] == ["edited", "defective"]
    report = (bench.out / "report.md").read_text()
    assert all(
        part in report for part in ("█", "tensorrt-llm:", "gpu:", "max_batch_size: 4", "sinks: edited", "checked:")
    )
    assert harmony("compare", bench.out / "length-0.json", bench.out / "length-5.json").exit_code == 0

    with hosts.serve(host, "--harmony-recipe", str(bench.out), speculation=False) as server:
        assert server.chat("word " * 9000).content == "Done."
        assert hosts.status(server)["guard"]["speculation"] == bool(bench.winning_length())


def test_it_goes_on_after_ctrl_c_and_no_round_reuses_anothers_cache(tmp_path):
    bench, flags = Bench(tmp_path, "B"), ["--draft-lengths", "2", "--repeat", "3"]
    options = tmp_path / "o.yml"
    options.write_text(options.read_text().replace("enable_block_reuse: false", "enable_block_reuse: true"))
    bench.world(step_seconds=0.1)
    with bench.start(*flags) as process:
        next(line for line in process.stdout if "length 2: round 2 of 3" in line)
        process.send_signal(signal.SIGINT)
        assert "Run the same command again" in process.communicate()[0]
    assert process.returncode == 130 and not bench.servers()
    before = Tuning.read(bench.out / "tune.json").trials
    assert len(before[0].rounds) == 3 and 1 <= len(before[1].rounds) < 3

    assert "differ from these in concurrency" in bench.run(*flags, "--concurrency", "2", status=2)
    assert "No speculation has been measured already" in bench.run(*flags)
    after = Tuning.read(bench.out / "tune.json").trials
    assert after[0] == before[0] and after[1].rounds[0] == before[1].rounds[0] and len(after[1].rounds) == 3
    assert all(reply.cached_tokens < reply.prompt_tokens / 1.5 for reply in after[0].results().replies)
    assert "private" not in (bench.out / "report.md").read_text()


def test_a_server_does_not_outlive_a_tune_that_is_killed(tmp_path):
    bench = Bench(tmp_path, "B")
    bench.world(step_seconds=0.1)
    with bench.start() as process:
        next(line for line in process.stdout if "warming up" in line)
        process.kill()
    hosts.eventually(lambda: not bench.servers(), 60)


def test_a_length_that_cannot_be_measured_is_skipped(tmp_path):
    bench = Bench(tmp_path, "B")
    bench.world()
    said = bench.run("--draft-lengths", "1", "--no_such_flag", "1", status=1)
    assert "Length 1 was skipped: it did not start" in said and "No such option" in said
    assert "No verdict" in said and not (bench.out / "recipe.yml").exists()

    said = bench.run("--draft-lengths", "20", "--repeat", "2")  # no repair is sound at that length
    assert "Length 20 was skipped: the server turned speculation off" in said and bench.winning_length() == 0
