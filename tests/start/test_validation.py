"""doctor, a dry run and a real start agree with TensorRT-LLM about the options, and say where a mistake is."""

import functools
import json
import os
import socket
import tempfile
from pathlib import Path

import pytest

from cpu_rig.kernel import OF_THE_TREE, with_library
from support import hosts
from support.loopback import free_port
from trtllm_harmony_fix.launch.recipes import bundled_names

MODEL = str(hosts.TESTS / "rig" / "model")
DOCTOR = [Path(hosts.OURS[0]).with_name("trtllm-harmony"), "doctor"]
EAGLE = f"speculative_config:\n  decoding_type: Eagle\n  max_draft_len: 3\n  speculative_model_dir: {MODEL}\n"
RECIPE = "format: trtllm-harmony-recipe\nversion: 1\nmodel: m\n"
ACCEPTED = "ok      options: TensorRT-LLM accepts"
MISPLACED = "line 1: enable_block_reuse is in the wrong place. It belongs under kv_cache_config."
# The text of a file, the arguments that follow the model, and a part of each finding.
OPTIONS = "--config FILE"
CASES = [
    (EAGLE, OPTIONS, [ACCEPTED]),
    ("\ufeff" + EAGLE.replace("\n", "\r\n"), OPTIONS, [ACCEPTED]),
    ("cuda_graph_config: null", OPTIONS, [ACCEPTED]),
    *(("", f"--harmony-recipe {name}", [ACCEPTED]) for name in bundled_names()),
    ("cuda_graph_config: {batch_sizes: [1, 3]}", f"{OPTIONS} --harmony-recipe gpt-oss-20b", [ACCEPTED]),
    (EAGLE.rpartition("  spec")[0], f"{OPTIONS} --harmony-engine no-speculation", [ACCEPTED]),
    ("enable_block_reuse: true", OPTIONS, [MISPLACED]),
    ("enable_block_reuse: true", f"{OPTIONS} --harmony-recipe gpt-oss-20b", [f"FILE, {MISPLACED}"]),
    ("free_gpu_mem_fraction: 0.5", OPTIONS, ["Did you mean free_gpu_memory_fraction, under kv_cache_config?"]),
    (
        "enable_block_reuse: true\nkv_cache_config:\n  free_gpu_mem_fraction: 0.5\n  enable_chunked_prefill: true",
        OPTIONS,
        [MISPLACED, "line 3: kv_cache_config.free_gpu_mem_fraction is not an option", "It belongs at the top level."],
    ),
    ("cuda_graph_config:\n  max_batchsize: 4", OPTIONS, ["line 2: cuda_graph_config.max_batchsize is not an option"]),
    (EAGLE.replace("  ", ""), OPTIONS, ["It belongs under speculative_config."] * 3),
    (EAGLE.replace("Eagle", "EAGLE"), OPTIONS, ["line 2: speculative_config.decoding_type is refused"]),
    (EAGLE.replace(": 3", ": three"), OPTIONS, ["line 3: speculative_config.max_draft_len is refused"]),
    (EAGLE.replace(": 3", ": 0"), OPTIONS, ["line 3: speculative_config.max_draft_len is refused"]),
    ("cuda_graph_config: null\nkv_cache_config:", OPTIONS, ["line 2: kv_cache_config must have options under it"]),
    ("moe_config: CUTLASS", OPTIONS, ["line 1: moe_config must have options under it"]),
    ("backend: pytorch\nmoe_config:\n  backend: cutlass", OPTIONS, ["line 3: moe_config.backend is refused"]),
    ("port: 8000", OPTIONS, ["line 1: port is a flag, not an option. Give it as --port"]),
    ("pytorch_backend_config: {a: 1}", OPTIONS, ["line 1: pytorch_backend_config is not an option of this release"]),
    (
        RECIPE + "options:\n  enable_block_reuse: true",
        "--harmony-recipe FILE",
        ["line 5: enable_block_reuse is in the"],
    ),
    (RECIPE + "flags:\n  max_batchsize: 4", "--harmony-recipe FILE", ["FILE, line 5: No such option"]),
    (RECIPE + "flags:\n  max_batch_size: many", "--harmony-recipe FILE", ["FILE, line 5: Invalid value"]),
    ("", "--max_batchsize 4", ["error   flags: No such option"]),
    ("", "--port 99999", ["error   options: TensorRT-LLM refuses this start"]),
]
IN_ONE_PROCESS = """
import json, pathlib
from trtllm_harmony_fix.app.rehearsal import rehearse
from trtllm_harmony_fix.cli.serve_arguments import invocation_of

answers = []
for text, arguments, _ in {cases!r}:
    pathlib.Path({file!r}).write_text(text)
    findings, _ = rehearse(invocation_of([{model!r}, *arguments.replace("FILE", {file!r}).split()]))
    answers.append([str(finding).replace({file!r}, "FILE") for finding in findings])
print("\\n" + json.dumps(answers))
"""


@functools.cache
def answers(host):
    with tempfile.TemporaryDirectory() as folder:
        # With no kernel to repair, the plan would take out the options for speculation before they are judged.
        kernel = with_library(os.environ | hosts.environment(host), OF_THE_TREE)
        done = hosts.python(host, IN_ONE_PROCESS.format(cases=CASES, file=f"{folder}/mine.yml", model=MODEL), **kernel)
    assert "Loading weights" not in done.stdout
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("host", hosts.ALL_HOSTS)
@pytest.mark.parametrize("case", range(len(CASES)))
def test_upstream_judges_and_the_mistake_is_placed(host, case):
    found, (_, _, expected) = answers(host)[case], CASES[case]
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected)), found


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("command", "env"),
    [(DOCTOR, {}), ([*hosts.OURS, "--harmony-dry-run"], {}), (hosts.OURS, {}), (hosts.STOCK, {"TRTLLM_HARMONY": "1"})],
    ids=["doctor", "dry-run", "launcher", "variable"],
)
def test_every_way_in_names_the_mistake_and_loads_nothing(host, command, env, tmp_path):
    (tmp_path / "o.yml").write_text("enable_block_reuse: true\n" + EAGLE)
    done = hosts.run(host, [*command, MODEL, "--port", free_port(), "--config", tmp_path / "o.yml"], env)
    said = done.stdout + done.stderr
    assert done.returncode == 1 and f"o.yml, {MISPLACED}" in said
    assert not any(words in said for words in ("Traceback", "Loading weights", "failed to start"))


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_options_from_a_pipe_are_judged_while_a_server_holds_the_port(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [MODEL, "--host", "127.0.0.1", "--port", taken.getsockname()[1], "--config", "/dev/stdin"]
        done = hosts.run(host, [*DOCTOR, "--json", *arguments], input="enable_block_reuse: true")
    errors = {one["check"]: one["message"] for one in json.loads(done.stdout)["findings"] if one["level"] == "error"}
    assert errors.keys() == {"port", "options"} and "enable_block_reuse" in errors["options"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on_import", "says"),
    [
        ("raise ImportError('libcuda.so.1: no such file')", "cannot be imported here (libcuda.so.1: no such file)"),
        ("import os; print('MPI_Init failed', flush=True); os._exit(5)", "ended with status 5 (MPI_Init failed)"),
    ],
)
def test_doctor_does_not_pass_what_it_could_not_check(tmp_path, on_import, says):
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm" / "__init__.py").write_text(on_import)
    done = hosts.run(None, [*DOCTOR, MODEL], {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1 and f"were not checked, because TensorRT-LLM {says}" in done.stdout
