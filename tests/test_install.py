"""Installed away from the checkout, with the newest releases of its dependencies."""

import shutil
import subprocess
import sys

import pytest

from support import hosts
from support.harmony import RECOVERABLE_CALL, TOOLS

pytestmark = pytest.mark.slow

ROOT = hosts.TESTS.parent


def test_wheel_from_a_git_url(tmp_path):
    def run(*command, cwd=tmp_path):
        done = hosts.run(None, command, cwd=cwd)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    clone, scripts = tmp_path / "clone", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "test")):
        subprocess.run(["git", *arguments], cwd=clone, check=True)
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", "-q", f"git+{clone.as_uri()}", "openai")
    shutil.rmtree(clone)

    assert "finish_reason=tool_calls" in run(scripts / "trtllm-harmony", "demo")
    assert "--harmony-unfixed" in run(scripts / "trtllm-harmony-serve", "--help")
    assert "gpt-oss-120b-eagle3" in run(scripts / "trtllm-harmony", "recipe", "list")
    assert '"window": "unknown"' in run(scripts / "trtllm-harmony", "doctor", "--json", "--library", sys.executable)
    stock = [scripts / "python", *hosts.STOCK[1:]]
    with hosts.serve("C", command=stock, env={"TRTLLM_HARMONY": "1"}) as server:
        assert server.chat(server.script(first=RECOVERABLE_CALL), tools=TOOLS, stream=True).finish == "tool_calls"


@pytest.mark.slow
def test_a_wheel_installs_with_no_index(tmp_path):
    """The way that docs/spark.md gives for a machine with no network."""
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    offline = ["--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl")]
    subprocess.run([*pip, "install", *offline], check=True)
    assert (tmp_path / "site" / "trtllm_harmony_fix.pth").exists()
    assert (tmp_path / "site" / "trtllm_harmony_fix" / "recipes" / "gpt-oss-120b" / "recipe.yml").exists()
