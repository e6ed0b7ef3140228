"""Each export, read by the real tool that would run it."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import yaml

from support import hosts
from support.commands import harmony
from support.needs import needs
from trtllm_harmony_fix.launch.recipes import bundled_names

AWKWARD = '/srv/it\'s a "cache" $HOME `id` 100% \\n'
each_recipe = pytest.mark.parametrize("name", bundled_names())
ROOT = hosts.TESTS.parent
DOCKERFILE_LINTER = ROOT / ".venv-clients" / "npm" / "node_modules" / ".bin" / "dockerfile-utils"


def export(folder, file_name, name, kind, *flags):
    result = harmony("recipe", "export", name, "--as", kind, *flags)
    assert result.exit_code == 0 and "Not run on a GPU" in result.stdout
    (folder / file_name).write_text(result.stdout)
    return folder / file_name


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def words_that_docker_gets(folder, script):
    (folder / "docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "docker").chmod(0o755)
    return output_of("sh", script, env={"PATH": f"{folder}:{os.environ['PATH']}", "HOME": "/home/a b"}).splitlines()


@each_recipe
def test_docker(tmp_path, name):
    words = words_that_docker_gets(tmp_path, export(tmp_path, "run.sh", name, "docker"))
    assert {"--gpus=all", "--ipc=host", "host", "memlock=-1", "stack=67108864", "HF_TOKEN", "1800s", name} <= set(words)
    assert "/home/a b/.cache/huggingface:/root/.cache/huggingface" in words
    assert ("trtllm-llmapi-launch" in words) == ("/dev/infiniband" in words) == name.endswith("two-sparks")
    awkward = export(tmp_path, "run.sh", name, "docker", "--hf-cache", AWKWARD)
    assert f"{AWKWARD}:/root/.cache/huggingface" in words_that_docker_gets(tmp_path, awkward)


def test_a_users_own_recipe_is_mounted(tmp_path):
    stored = hosts.TESTS / "stored" / "recipe-v1"
    words = words_that_docker_gets(tmp_path, export(tmp_path, "run.sh", stored, "docker"))
    assert {f"{stored.resolve()}:/recipe:ro", "/recipe/recipe.yml"} <= set(words)


@needs(programs=["docker-compose"])
@each_recipe
def test_compose(tmp_path, name):
    file = export(tmp_path, "compose.yml", name, "compose", "--hf-cache", AWKWARD, "--port", "8355")
    printed = subprocess.run(
        ["docker-compose", "-f", file, "config"], capture_output=True, text=True, check=True
    ).stdout
    (service,) = yaml.safe_load(printed)["services"].values()
    mount = service["volumes"][0]
    assert (mount if isinstance(mount, str) else mount["source"]).replace("$$", "$").startswith(AWKWARD)
    assert service["healthcheck"]["test"][-1] == "http://localhost:8355/health" and service["ipc"] == "host"


@needs(programs=["systemd-analyze"])
@each_recipe
def test_systemd(tmp_path, name):
    unit = export(tmp_path, "trtllm.service", name, "systemd", "--hf-cache", AWKWARD)
    assert "trtllm.service" not in output_of("systemd-analyze", "verify", unit)
    assert r'''"/srv/it's a \"cache\" $$HOME `id` 100%% \\n:/root/.cache/huggingface"''' in unit.read_text()


@each_recipe
def test_sparkrun(tmp_path, name):
    recipe = yaml.safe_load(export(tmp_path, "recipe.yml", name, "sparkrun").read_text())
    command = recipe["command"].format(model=recipe["model"], **recipe["defaults"]).split()
    assert recipe["runtime"] == "trtllm" and command[0] == "trtllm-harmony-serve"
    assert (
        "command: trtllm-serve serve --backend pytorch"
        in hosts.run("B", [*hosts.OURS, *command[1:], "--harmony-dry-run"]).stdout
    )


@pytest.mark.parametrize("flags", [["--hf-cache", "/a:b"], ["--host", "a\nb"], ["--port", "0"]])
def test_what_cannot_be_quoted_is_refused(flags):
    assert harmony("recipe", "export", "gpt-oss-20b", "--as", "systemd", *flags).exit_code == 2


@needs(programs=["shellcheck"])
def test_shell_scripts(tmp_path):
    scripts = [path for path in (*(ROOT / "scripts").iterdir(), ROOT / ".ci" / "run") if path.is_file()]
    shell = [path for path in scripts if "bash" in path.read_text().partition("\n")[0]]
    assert not output_of(
        "shellcheck", "-x", "-P", ROOT / "scripts", *shell, export(tmp_path, "run.sh", "gpt-oss-20b", "docker")
    )


@needs(paths=[DOCKERFILE_LINTER])
def test_dockerfile():
    assert not output_of(DOCKERFILE_LINTER, "lint", ROOT / "Dockerfile").strip()
    instructions = [line.split()[0] for line in (ROOT / "Dockerfile").read_text().splitlines() if line[:1].isupper()]
    assert instructions == ["ARG", "FROM", "COPY", "RUN", "ENV"]


@pytest.mark.slow
def test_the_images_steps_move_nothing_and_fail_where_the_hooks_do_not_fit(tmp_path):
    def install(era):
        env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path / era)}
        (tmp_path / era).mkdir()
        output_of("cp", "-r", hosts.TESTS / "standin" / "tensorrt_llm", tmp_path / era)
        (tmp_path / era / "tensorrt_llm" / "__init__.py").write_text("raise ImportError('libcuda.so.1')")
        llm = tmp_path / era / "tensorrt_llm" / "llmapi" / "llm.py"
        llm.write_text(
            llm.read_text().replace("def generate_async", "def moved" if era == "D" else "def generate_async")
        )
        return hosts.run(None, [ROOT / "scripts" / "install-in-container"], env)

    pip = [tmp_path / "bin" / "pip", "--disable-pip-version-check", "-q"]
    output_of(sys.executable, "-m", "venv", tmp_path)
    container = [need for need in importlib.metadata.requires("trtllm-harmony-fix") if "extra" not in need]
    output_of(*pip, "install", *container, "-c", hosts.TESTS / "container-pins.txt")
    before = set(output_of(*pip, "freeze").splitlines())
    assert install("B").returncode == 0
    assert [line.split()[0] for line in set(output_of(*pip, "freeze").splitlines()) ^ before] == ["trtllm-harmony-fix"]
    unfit = install("D")
    assert unfit.returncode == 1 and "chat does not fit" in unfit.stdout
