"""The TensorRT-LLMs that tests serve through: our stand-in in each era's shape, and the real source if it is here."""

import atexit
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cpu_rig import server

TESTS = Path(__file__).parent.parent
OURS = [str(Path(sys.executable).with_name("trtllm-harmony-serve"))]
STOCK = [sys.executable, "-c", "from tensorrt_llm.commands.serve import main; main()"]  # as its script does
NEEDS_SOURCE = pytest.mark.skipif(not os.environ.get("TRTLLM_SRC"), reason="TRTLLM_SRC is not set")
REAL = pytest.param("real", marks=NEEDS_SOURCE)
RENAMED = pytest.param("renamed", marks=NEEDS_SOURCE)
A, C, D = (pytest.param(era, marks=pytest.mark.slow) for era in "ACD")  # B is nearest to what users run
ALL_HOSTS = [A, "B", C, D, REAL]
MAIN_HOSTS = ["B", REAL]
NEW_NAMES = {b"chat_harmony": b"converse", b"openai_responses": b"respond"}


@functools.cache
def renamed_source():
    """TRTLLM_SRC with other names for its two gpt-oss handlers. What does not change is a link."""
    source, copy = Path(os.environ["TRTLLM_SRC"]).absolute(), Path(tempfile.mkdtemp(prefix="renamed-trtllm-"))
    atexit.register(shutil.rmtree, copy)
    changed = {}
    for path in (source / "tensorrt_llm").rglob("*.py"):
        old = path.read_bytes()
        if (new := functools.reduce(lambda text, names: text.replace(*names), NEW_NAMES.items(), old)) != old:
            changed[path.relative_to(source)] = new
    folders = {folder for path in changed for folder in path.parents}
    for folder in sorted(folders):
        (copy / folder).mkdir(exist_ok=True)
        for path in (folder / name for name in os.listdir(source / folder) if name != "__pycache__"):
            if path in changed:
                (copy / path).write_bytes(changed[path])
            elif path not in folders:
                (copy / path).symlink_to(source / path)
    return copy


def environment(host, **more):
    """`host` None has no TensorRT-LLM at all."""
    if host == "real":
        return more
    if host == "renamed":
        return {"TRTLLM_SRC": str(renamed_source())} | more
    paths = [TESTS / "standin", TESTS / "rig"] if host else []
    return {"TRTLLM_SRC": "", "STANDIN_ERA": host or "", "PYTHONPATH": os.pathsep.join(map(str, paths))} | more


def in_every_process(host, folder, code, **env):
    """The variables under which each Python process of a start runs this code first."""
    (folder / "sitecustomize.py").write_text(code)
    paths = [str(folder), env.get("PYTHONPATH") or environment(host).get("PYTHONPATH")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def serve(host, *flags, command=OURS, env=None, **options):
    if host in ("C", "D"):
        from support import kernels

        options.setdefault("kernel", kernels.fixed(kernels.mha()))
    return server.serve(command, *flags, env=environment(host, **env or {}), **options)


@contextlib.contextmanager
def siblings(folder, env, **more):
    """Two ranks of the stand-in, started beside the server as trtllm-llmapi-launch starts them."""
    command = ["mpirun", "-n", "2", sys.executable, "-m", "tensorrt_llm.llmapi.sibling"]
    with subprocess.Popen(command, env=os.environ | environment("B", **env, **more)) as ranks:
        try:
            yield
        finally:
            (folder / "task").unlink(missing_ok=True)
            ranks.terminate()


def run(host, command, env=None, **options):
    env = os.environ | environment(host, **env or {})
    return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=180, **options)


def python(host, code, **env):
    """Run a test's code in a process that can import this host's TensorRT-LLM."""
    done = run(host, [sys.executable, "-c", f"import sys; sys.path.append({str(TESTS)!r})\n{code}"], env)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def status(running):
    return running.http.get("/harmony/status").json()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def with_children(pid):
    stats = {int(path.parent.name): path.read_text() for path in Path("/proc").glob("[0-9]*/stat") if path.exists()}
    return [pid, *(child for child, stat in stats.items() if int(stat.rpartition(")")[2].split()[1]) == pid)]
