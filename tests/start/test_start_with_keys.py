"""A start with keys is guarded or refused, and nothing that it prints holds a key."""

import sys

import pytest

from support import hosts
from support.commands import harmony
from trtllm_harmony_fix.cli.serve_arguments import invocation_of
from trtllm_harmony_fix.launch.access import check_access

KEYS = "open-sesame,s3"
WITH_A_NEW_SUBCOMMAND = """
from tensorrt_llm.commands import serve
serve.main.command("newer")(lambda: print("serving"))
from trtllm_harmony_fix.cli.serve import main; main()
"""
APPLY = "import trtllm_harmony_fix as fix; fix.apply(); from tensorrt_llm.commands.serve import main; main()"


def finding(*arguments):
    (found,) = check_access(invocation_of(arguments))
    return found


@pytest.mark.parametrize("arguments", ["m --grpc", "serve --grpc m", "disaggregated -c a", "disaggregated_mpi_worker"])
def test_keys_that_could_not_be_enforced_stop_the_start(arguments):
    assert finding(*arguments.split(), "--harmony-api-key", KEYS).level == "error"
    assert not list(check_access(invocation_of(arguments.split())))


@pytest.mark.parametrize("arguments", ["m", "serve m", "mm_embedding_serve m", "embeddings m", "disaggregated --help"])
def test_others_go_on(arguments):
    assert finding(*arguments.split(), "--harmony-api-key", KEYS).level == "ok"


def test_a_start_says_when_it_is_open(monkeypatch):
    assert "whoever can reach the port" in finding("m", "--host", "0.0.0.0").message
    monkeypatch.setenv("TRTLLM_HARMONY_API_KEY", "")
    assert finding("m").level == "warning"


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("command", "env"),
    [
        ([*hosts.OURS, "disaggregated"], {}),
        ([*hosts.STOCK, "m", "--grpc"], {"TRTLLM_HARMONY": "1"}),
        ([sys.executable, "-c", APPLY, "m", "--grpc"], {}),
        ([sys.executable, "-c", WITH_A_NEW_SUBCOMMAND, "newer"], {}),
    ],
    ids=["launcher", "variable", "apply", "unknown-subcommand"],
)
@pytest.mark.slow
def test_each_way_in_refuses(host, command, env):
    done = hosts.run(host, command, env | {"TRTLLM_HARMONY_API_KEY": KEYS, "HF_HUB_OFFLINE": "1"})
    assert done.returncode and "cannot be enforced" in done.stderr and "sesame" not in done.stdout + done.stderr


def test_a_repeated_flag_adds_up():
    plan = invocation_of(["--harmony-api-key", "a", "m", "--harmony_api_key=b,c", "--port", "1"])
    assert (plan.settings.api_key, plan.arguments) == (("a", "b", "c"), ["m", "--port", "1"])


@pytest.mark.parametrize(
    "words",
    [
        ["--harmony-api-key", KEYS],
        [f"--harmony-api-key={KEYS}"],
        ["--harmony_api_key", "s3,open-sesame"],
        ["--harmony-api-key", "s3,", "open-sesame"],
        ["--harmony-api-key", "s3", "open-sesame"],
        ["--harmony-api-key", "s3 open-sesame"],
        [f"--harmony-api-key {KEYS}"],
        [f"--harmony-apikey={KEYS}"],
        ["--harmony-api-key", KEYS, "--harmony-resumes", "many"],
        [],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("command", ["doctor", "doctor --json", "report --json"])
def test_no_command_prints_a_key(command, words, monkeypatch):
    monkeypatch.setenv("TRTLLM_HARMONY_API_KEY", KEYS)
    printed = harmony(*command.split(), "/m", "--port", "0", *words).output
    assert printed and "sesame" not in printed and "s3" not in printed


def test_nor_does_a_dry_run():
    done = hosts.run("B", [*hosts.OURS, "m", "--harmony-api-key", KEYS, "--harmony-dry-run"])
    assert "api_key:\n  - <removed>\n  - <removed>" in done.stdout and "sesame" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", [hosts.OURS, [sys.executable, "-c", APPLY]], ids=["launcher", "apply"])
@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({"API_KEY_FILE": "/no/keys"}, "key file cannot be used"),
        ({"API_KEY": "${KEYS}"}, "name of a variable"),
        ({"API_KEY": " ", "REQUIRE_KEYS": "1"}, "does not start without its keys"),
    ],
)
def test_a_start_that_lacks_its_keys_stops(command, env, says):
    env = {f"TRTLLM_HARMONY_{name}": value for name, value in env.items()} | {"HF_HUB_OFFLINE": "1"}
    done = hosts.run("B", [*command, "m", "--port", "0"], env)
    assert done.returncode and says in done.stderr


def test_a_key_file_counts_as_several_keys_and_as_keys_to_enforce(tmp_path):
    (file := tmp_path / "keys").write_text("ann open-sesame\n")
    assert invocation_of(["m", "--harmony-api-key-file", str(file)]).settings.has_several_keys
    assert finding("m", "--grpc", "--harmony-api-key-file", str(file)).level == "error"
