import signal
import sys

import pytest

from support import hosts
from support.harmony import RECOVERABLE_CALL, ROME, TOOLS
from trtllm_harmony_fix.cli.serve_arguments import split_arguments

FROM_PYTHON = "import trtllm_harmony_fix as fix; fix.apply(); from tensorrt_llm.commands.serve import main; main()"


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("command", "env"),
    [([*hosts.OURS, "serve"], {}), (hosts.STOCK, {"TRTLLM_HARMONY": "1"}), ([sys.executable, "-c", FROM_PYTHON], {})],
    ids=["launcher", "variable", "apply"],
)
@pytest.mark.slow
def test_each_way_in_gives_the_same_protection(host, command, env):
    with hosts.serve(host, command=command, env=env) as server:
        assert server.chat(server.script(first=RECOVERABLE_CALL), tools=TOOLS).calls == [["get_weather", ROME]]
        loading = "Using LLM with PyTorch backend" if host == "real" else "Loading weights"
        assert server.log().count("Hook chat: applied") == 1
        assert "Hook chat: applied" in server.log().partition(loading)[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_signals_end_it_as_they_end_stock(number):
    statuses = []
    for command in (hosts.STOCK, hosts.OURS):
        with hosts.serve("B", command=command) as server:
            server.process.send_signal(number)
            statuses.append(server.process.wait(30))
    assert statuses[0] == statuses[1]


@pytest.mark.slow
def test_subcommands_and_their_exit_status_pass_through():
    done = hosts.run("B", [*hosts.OURS, "disaggregated", "--harmony-resumes", "1", "-c", "a b.yml"])
    assert (done.returncode, done.stdout) == (7, "routing with a b.yml\n")
    wrong = hosts.run("B", [*hosts.OURS, "model", "--no_such_flag"])
    assert wrong.returncode == 2 and "--no_such_flag" in wrong.stderr
    both = hosts.run("B", [*hosts.OURS, "serve", "--help"])
    assert "--harmony-skip" in both.stdout and "--max_batch_size" in both.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["--help"], 0, "--harmony-unfixed"),
        (["serve", "--help"], 0, "--harmony-unfixed"),
        ([], 2, "Usage:"),
        (["m", "--harmony-unfixd", "warn"], 2, "Did you mean --harmony-unfixed?"),
        (["m", "--harmony-unfixed", "maybe"], 2, "must be one of auto, reject, warn, exit"),
        (["m", "--harmony-resumes", "-1"], 2, "0 or more"),
        (["m", "--harmony-resumes", "--port", "1"], 2, "needs a value"),
        (["m", "--harmony-skip", "cht"], 2, "Did you mean chat?"),
        (["m"], 2, "TensorRT-LLM is not installed"),
    ],
)
def test_answers_with_no_tensorrt_llm(arguments, status, says):
    done = hosts.run(None, [*hosts.OURS, *arguments])
    assert done.returncode == status and says in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_only_our_flags_are_taken_out():
    arguments = ["m", "--harmony-skip=chat", "--port", "1", "--harmony-resumes", "0", "--", "--harmony-x"]
    variables = {"TRTLLM_HARMONY_SKIP": "chat", "TRTLLM_HARMONY_RESUMES": "0"}
    assert split_arguments(arguments) == (["m", "--port", "1", "--", "--harmony-x"], variables)


@pytest.mark.parametrize(("value", "expected"), [("", 0), ("0", 0), ("1", 3)])
def test_the_pth_line_loads_next_to_nothing(value, expected):
    code = "import sys; print(sum(name.startswith(('trtllm', 'fastapi', 'click', 'tensorrt')) for name in sys.modules))"
    done = hosts.run("B", [sys.executable, "-c", code], {"TRTLLM_HARMONY": value})
    assert (done.stdout, done.stderr) == (f"{expected}\n", "")


def test_the_dry_run_shows_settings_whose_values_are_falsy():
    flags = ["--harmony-dry-run", "--harmony-resumes=0", "--harmony_hold_arguments", "all"]
    printed = hosts.run("B", [*hosts.OURS, "m", *flags]).stdout
    assert "resumes: 0\n" in printed and "hold_arguments: all\n" in printed
