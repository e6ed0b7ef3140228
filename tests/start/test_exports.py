"""Each export, read by the real tool that would run it."""

import importlib.metadata
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import hosts
from support.commands import harmony
from support.needs import needs
from trtllm_harmony_fix.base.files import write_file
from trtllm_harmony_fix.cli.serve_arguments import invocation_of
from trtllm_harmony_fix.launch.recipes import bundled_names

AWKWARD = '/srv/it\'s a "cache" $HOME `id` 100% \\n'
EAGLE = "gpt-oss-120b-eagle3-agents"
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


def words_that_docker_gets(folder, script, *arguments, shell="sh", **variables):
    (folder / "docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "docker").chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": "/home/a b"} | variables
    return output_of(shell, script, *arguments, env=env).splitlines()


def values_of(flag, words):
    return [value for word, value in itertools.pairwise(words) if word == flag]


def composed(file, **env):
    printed = subprocess.check_output(["docker-compose", "-f", file, "config"], text=True, env=os.environ | env)
    (service,) = yaml.safe_load(printed.replace("$$", "$"))["services"].values()
    return service


@pytest.fixture
def own_start(tmp_path, monkeypatch):
    """The arguments of a start that names files in every way, from a folder with an awkward name."""
    (folder := tmp_path / 'it\'s "my" $HOME 100%').mkdir()
    monkeypatch.chdir(folder)
    for name in ("draft", "plugins-a", "plugins-b", "pytorch", "hub/models--a--b/snapshots/abc"):
        (folder / name).mkdir(parents=True)
    (folder / "mine.yml").write_text("speculative_config: {speculative_model: draft}\nenv_overrides: {a_dir: /usr}\n")
    flags = "--config mine.yml --backend pytorch --custom_module_dirs plugins-a --custom_module_dirs=plugins-b"
    flags += " --max_batch_size 16 --harmony-capture new/captures --harmony-keep-loops"
    read = ["hub/models--a--b", "plugins-a", "plugins-b", "mine.yml", "draft"]
    mounts = [f"{folder / name}:{folder / name}:ro" for name in read] + [f"{folder}/new/captures:{folder}/new/captures"]
    return folder, [str(folder / "hub/models--a--b/snapshots/abc"), *flags.split()], sorted(mounts)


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


def test_docker_takes_the_arguments_of_a_start_and_mounts_what_they_name(tmp_path, own_start):
    folder, arguments, mounts = own_start
    words = words_that_docker_gets(tmp_path, export(tmp_path, "run.sh", EAGLE, "docker", *arguments))
    assert sorted(values_of("-v", words)[1:]) == mounts and values_of("--workdir", words) == [str(folder)]
    inside = invocation_of(words[words.index("trtllm-harmony-serve") + 1 :], {})
    direct = invocation_of(["--harmony-recipe", EAGLE, "--host", "localhost", "--port", "8000", *arguments], {})
    assert (inside.arguments, inside.options) == (direct.arguments, direct.options) and inside.settings.keep_loops
    assert inside.settings.capture == f"{folder}/new/captures" and (folder / "new" / "captures").is_dir()


@needs(programs=["docker-compose", "systemd-analyze", "shellcheck"])
@pytest.mark.parametrize("name", [EAGLE, "gpt-oss-120b-two-sparks"])
def test_each_form_carries_those_arguments(tmp_path, own_start, name):
    folder, arguments, mounts = own_start
    script = export(tmp_path, "run.sh", name, "docker", *arguments)
    words, service = (
        words_that_docker_gets(tmp_path, script),
        composed(export(tmp_path, "c.yml", name, "compose", *arguments)),
    )
    assert service["working_dir"] == str(folder) and service["command"] == words[-len(service["command"]) :]
    assert all(str(service["volumes"]).count(Path(mount.partition(":")[0]).name) for mount in mounts)
    unit = export(tmp_path, "trtllm.service", name, "systemd", *arguments)
    assert "trtllm.service" not in output_of("systemd-analyze", "verify", unit) and "mine.yml:ro" in unit.read_text()
    assert not output_of("shellcheck", script)


@pytest.mark.parametrize(
    ("kind", "flags", "says"),
    [
        ("docker", ["--harmony-api-key", "hunter2222"], "Set TRTLLM_HARMONY_API_KEY"),
        ("docker", ["--harmony-dry-run"], "would never start"),
        ("docker", ["--harmony-resumes", "many"], "must be a whole number"),
        ("docker", ["--imgae", "a"], "Did you mean --image?"),
        ("docker", ["--hf_cache=/a"], "Did you mean --hf-cache?"),
        ("docker", ["--config", "/gone.yml"], "/gone.yml: No such file"),
        ("docker", ["--config", "/dev/null"], "cannot be mounted"),
        ("systemd", ["--served_model_name", "a\nb"], "line break"),
        ("sparkrun", ["--harmony-capture", "/captures"], "cannot mount /captures"),
        ("sparkrun", ["--harmony-api-key-file", "/keys/list"], "cannot mount /keys/list"),
        ("docker", ["--harmony-api-key-file", "/keys/list", "--open"], "--open cannot go with"),
        ("sparkrun", ["a/model"], "change `model:`"),
    ],
)
def test_what_cannot_be_exported_is_explained(kind, flags, says):
    result = harmony("recipe", "export", "gpt-oss-20b", "--as", kind, *flags)
    assert result.exit_code == 2 and says in result.stderr and "hunter2222" not in result.output


def test_a_path_that_is_not_here_is_named():
    result = harmony("recipe", "export", "gpt-oss-20b", "--as", "docker", "/no/model")
    assert "/no/model is not here" in result.stderr and "-v /no/model" not in result.stdout


@needs(programs=["docker-compose"])
def test_secrets_are_passed_on_by_name_and_usage_statistics_are_off(tmp_path, monkeypatch):
    secrets = {"TRTLLM_HARMONY_API_KEY": "hunter2222", "HF_TOKEN": "hunter3333"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    files = {
        kind: export(tmp_path, kind + ".txt", EAGLE, kind) for kind in ("docker", "compose", "systemd", "sparkrun")
    }
    for file in files.values():
        assert "hunter" not in file.read_text() and re.search("TRTLLM_NO_USAGE_STATS.{1,26}1", file.read_text())
    assert {*secrets, "TRTLLM_NO_USAGE_STATS"} <= set(
        values_of("-e", words_that_docker_gets(tmp_path, files["docker"], **secrets))
    )
    assert "-e TRTLLM_HARMONY_API_KEY \\" in files["systemd"].read_text()
    assert (secrets | {"TRTLLM_NO_USAGE_STATS": "1"}).items() <= composed(files["compose"])["environment"].items()
    assert composed(files["compose"], TRTLLM_NO_USAGE_STATS="0")["environment"]["TRTLLM_NO_USAGE_STATS"] == "0"


@needs(programs=["docker-compose", "shellcheck", "systemd-analyze"])
@pytest.mark.parametrize(
    ("keys", "flag"), [("hunter2222", "--host=localhost"), ("", "--host=0.0.0.0"), ("", "--harmony-require-keys")]
)
def test_a_shared_server_does_not_start_without_keys(tmp_path, monkeypatch, keys, flag):
    monkeypatch.setenv("TRTLLM_HARMONY_API_KEY", keys)
    assert "--harmony-require-keys" in export(tmp_path, "r.yml", EAGLE, "sparkrun", flag).read_text()
    script, services, unit = (
        export(tmp_path, file, EAGLE, kind, flag)
        for file, kind in [("run.sh", "docker"), ("c.yml", "compose"), ("trtllm.service", "systemd")]
    )
    assert not output_of("shellcheck", script) and "trtllm.service:" not in output_of("systemd-analyze", "verify", unit)
    (tmp_path / "docker").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    check_of_unit = shlex.split(re.search("ExecStartPre=(/.*)", unit.read_text())[1].replace("$$", "$"))
    commands = [["sh", script], ["docker-compose", "-f", services, "config"], check_of_unit]
    monkeypatch.setenv("TRTLLM_HARMONY_API_KEY", "hunter2222")
    for command in commands:
        output_of(*command)
    monkeypatch.delenv("TRTLLM_HARMONY_API_KEY")
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode and "does not start without its keys" in done.stderr


@pytest.mark.parametrize("kind", ["docker", "compose", "systemd", "sparkrun"])
@pytest.mark.parametrize("flags", [[], ["--host", "0.0.0.0", "--open"]])
def test_a_private_server_needs_no_keys_and_nor_does_one_that_is_said_to_be_open(tmp_path, kind, flags):
    assert not re.search("require-keys|without its keys", export(tmp_path, "it", EAGLE, kind, *flags).read_text())


@pytest.mark.parametrize("is_in_variable", [False, True])
def test_the_key_files_folder_is_mounted_so_that_a_save_is_seen(tmp_path, monkeypatch, is_in_variable):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets" / "keys").write_text("ann hunter2222\n")
    (tmp_path / "link").symlink_to("secrets/keys")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTLLM_HARMONY_API_KEY_FILE", "link" * is_in_variable)
    flags = [] if is_in_variable else ["--harmony-api-key-file", "link"]
    words = words_that_docker_gets(tmp_path, export(tmp_path, "run.sh", EAGLE, "docker", "--host", "0.0.0.0", *flags))
    (inside,) = map(Path, values_of("--harmony-api-key-file", words))
    assert f"{tmp_path}/secrets:{inside.parent}:ro" in values_of("-v", words) and inside.name == "keys"
    assert "hunter" not in str(words)


def test_the_guides_later_exports_keep_the_host_and_the_keys():
    later = (
        (ROOT / "docs" / "spark.md").read_text().partition("## Start it at boot")[2].partition("## Keep your own")[0]
    )
    guide = (ROOT / "docs" / "sharing.md").read_text() + later
    exports = re.findall("^trtllm-harmony recipe export .*", guide, re.MULTILINE)
    assert len(exports) == 3 and all(
        "--host 0.0.0.0 --harmony-api-key-file ~/trtllm-keys/keys" in one for one in exports
    )


def test_a_failure_restarts_it_and_the_kill_leaves_open_turns_their_time(tmp_path):
    words = words_that_docker_gets(tmp_path, export(tmp_path, "run.sh", EAGLE, "docker"))
    assert values_of("--restart", words) == ["on-failure:5"] and "--rm" not in words and "--init" in words
    (service,) = yaml.safe_load(export(tmp_path, "c.yml", EAGLE, "compose").read_text())["services"].values()
    assert service["restart"] == "on-failure:5" and service["init"] is True
    unit = export(tmp_path, "trtllm.service", EAGLE, "systemd").read_text()
    assert "Restart=on-failure" in unit and "--init" in unit and "ExecStop=/usr/bin/env docker stop" in unit
    assert "StartLimitIntervalSec=1d\nStartLimitBurst=6\n" in unit.partition("[Service]")[0]
    in_unit, systemds = (int(re.search(rf"{name}(\d+)", unit)[1]) for name in ("--stop-timeout ", "TimeoutStopSec="))
    assert min(int(values_of("--stop-timeout", words)[0]), int(service["stop_grace_period"][:-1]), in_unit) > 40
    assert systemds > in_unit


def test_a_signal_to_the_script_reaches_docker(tmp_path):
    (tmp_path / "docker").write_text(
        '#!/bin/sh\n[ "$1" = run ] || exit\ntrap "exit 42" TERM\necho up\nwhile :; do sleep 0.05; done\n'
    )
    (tmp_path / "docker").chmod(0o755)
    script, env = export(tmp_path, "run.sh", EAGLE, "docker"), {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["sh", script], env=env, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        shell.send_signal(signal.SIGTERM)
        assert shell.wait(10) == 42


def test_an_export_names_the_build_that_wrote_it_and_no_later_build_takes_that_name(tmp_path, monkeypatch):
    def image_of(name):
        return yaml.safe_load(export(tmp_path, "r.yml", name, "compose").read_text())["services"].popitem()[1]["image"]

    assert image_of(EAGLE) == "trtllm-harmony-fix:latest"
    words = words_that_docker_gets(tmp_path, ROOT / "scripts" / "build-image", "1.3.0rc29", shell="bash")
    lasting, *moving = values_of("--tag", words)
    assert re.fullmatch(r"trtllm-harmony-fix:1.3.0rc29-\d{8}-\d{6}", lasting)
    assert moving == ["trtllm-harmony-fix:1.3.0rc29", "trtllm-harmony-fix:latest"]
    assert values_of("--build-arg", words) == ["TAG=1.3.0rc29", f"IMAGE={lasting}"]
    monkeypatch.setenv(re.search(r"(\w+)=\$\{IMAGE}", (ROOT / "Dockerfile").read_text())[1], lasting)
    assert all(image_of(name) == lasting for name in bundled_names())
    assert image_of(hosts.TESTS / "stored" / "recipe-v1") == "trtllm-harmony-fix:1.3.0rc13"  # it asks for that one


def test_the_guides_alias_works_in_the_folder_of_the_moment(tmp_path):
    alias = re.search("^alias .*", (ROOT / "docs" / "spark.md").read_text(), re.MULTILINE)[0]
    (folder := tmp_path / "a b").mkdir()
    (tmp_path / "try.sh").write_text(f"{alias}\ncd '{folder}'\ntrtllm-harmony check --out 'my results.json'\n")
    words = words_that_docker_gets(tmp_path, tmp_path / "try.sh")
    assert f"{folder}:{folder}" in values_of("-v", words) and values_of("-w", words) == [str(folder)]
    assert {"OPENAI_API_KEY", "TRTLLM_HARMONY_API_KEY"} <= set(values_of("-e", words))
    (tmp_path / "trtllm-harmony").symlink_to(tmp_path / "docker")
    inside = words[words.index("trtllm-harmony-fix:latest") + 1 :]
    got = words_that_docker_gets(tmp_path, *inside, shell=values_of("--entrypoint", words)[0])
    assert got == ["check", "--out", "my results.json"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_writes_in_a_mounted_folder_belongs_to_its_owner(tmp_path):
    os.chown(tmp_path, 1234, 1234)
    write_file(tmp_path / "results.json", "{}")
    assert (tmp_path / "results.json").stat().st_uid == 1234


@needs(programs=["docker-compose"])
@each_recipe
def test_compose(tmp_path, name):
    file = export(tmp_path, "compose.yml", name, "compose", "--hf-cache", AWKWARD, "--port", "8355")
    service = composed(file)
    mount = service["volumes"][0]
    assert (mount if isinstance(mount, str) else mount["source"]).startswith(AWKWARD)
    assert service["healthcheck"]["test"][-1] == "http://localhost:8355/health" and service["ipc"] == "host"


@needs(programs=["systemd-analyze"])
@each_recipe
def test_systemd(tmp_path, name):
    unit = export(tmp_path, "trtllm.service", name, "systemd", "--hf-cache", AWKWARD)
    assert "trtllm.service" not in output_of("systemd-analyze", "verify", unit)
    assert r'''"/srv/it's a \"cache\" $$HOME `id` 100%% \\n:/root/.cache/huggingface"''' in unit.read_text()


@each_recipe
def test_sparkrun(tmp_path, name):
    recipe = yaml.safe_load(export(tmp_path, "recipe.yml", name, "sparkrun", "--max_seq_len", "99").read_text())
    command = recipe["command"].format(model=recipe["model"], **recipe["defaults"]).split()
    assert recipe["runtime"] == "trtllm" and command[0] == "trtllm-harmony-serve" and command[-1] == "99"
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
    assert instructions == ["ARG", "FROM", "COPY", "RUN", "ARG", "ENV"]


@pytest.mark.slow
def test_the_images_steps_move_nothing_and_say_what_the_base_lacks(tmp_path):
    def install(**env):
        return hosts.run(None, [ROOT / "scripts" / "install-in-container"], {"PATH": str(tmp_path / "bin")} | env)

    (package := tmp_path / "base" / "tensorrt_llm").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('libcuda.so.1')")
    pip = [tmp_path / "bin" / "pip", "--disable-pip-version-check", "-q"]
    output_of(sys.executable, "-m", "venv", tmp_path)
    container = [need for need in importlib.metadata.requires("trtllm-harmony-fix") if "extra" not in need]
    output_of(*pip, "install", *container, "-c", hosts.TESTS / "container-pins.txt")
    before = set(output_of(*pip, "freeze").splitlines())
    for program in ("bash", "dirname"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    without_ssh = install(PYTHONPATH=str(package.parent))
    assert without_ssh.returncode == 0 and "this image has no ssh" in without_ssh.stdout
    assert [line.split()[0] for line in set(output_of(*pip, "freeze").splitlines()) ^ before] == ["trtllm-harmony-fix"]
    (tmp_path / "bin" / "ssh").touch(0o755)
    assert "no ssh" not in install(PYTHONPATH=str(package.parent)).stdout
    wrong_base = install()
    assert wrong_base.returncode == 1 and "is not installed" in wrong_base.stderr
