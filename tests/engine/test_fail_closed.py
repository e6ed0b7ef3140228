"""An unrepaired kernel never speculates."""

import sys

import pytest

from support import hosts, hub
from support.harmony import SOUND_CALL, TOOLS
from trtllm_harmony_fix.base import installed
from trtllm_harmony_fix.kernel.diagnosis import diagnose_installed

LAUNCH = "\nfrom trtllm_harmony_fix.cli.serve import main\nif __name__ == '__main__': main()"
SCAN_RAISES = "from trtllm_harmony_fix.kernel import scan; scan.installed_libraries = lambda: 1 / 0"
LATE_RELEASE = "from trtllm_harmony_fix.base import installed; installed.version = lambda: '1.3.0rc21'"
WORKER_FAILS = "from trtllm_harmony_fix.hooks.in_worker import kernel_repair; kernel_repair.install = lambda _: 1 / 0"
WORKER_IS_SILENT = "from trtllm_harmony_fix.app import rank; rank.follow = lambda *_: None"
CANNOT_ACT_EARLY = "from trtllm_harmony_fix.trtllm import names; names.PLACES['build_llm'] = ('llmapi.llm:Gone',)"
LOADS_FOR_EVER = """
import threading
from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader
ModelLoader.load = lambda self, checkpoint_dir, loader: threading.Event().wait()
"""
# The scripted engine loads nothing, so this stands for upstream's download.
FINE_TUNE = """
from tensorrt_llm.llmapi import llm
from trtllm_harmony_fix.base.checkpoint import local_folder
build = llm.BaseLLM.__init__
def __init__(self, model, *more, **settings):
    build(self, str(local_folder(model)), *more, **settings)
llm.BaseLLM.__init__ = __init__
import trtllm_harmony_fix
trtllm_harmony_fix.apply()
from tensorrt_llm.commands import serve
make = serve.OpenAIServer
serve.OpenAIServer = lambda model, **more: make(model=str(local_folder(model)), **more)
serve.main()
"""


def running(program, folder):
    """The launcher after `program`. A worker imports the server's script again, and so runs `program` too."""
    (script := folder / "serve.py").write_text(program + LAUNCH)
    return [sys.executable, str(script)]


def first_turn(server):
    """Whether it speculated, and whether its kernel had been edited."""
    marker = server.script(first=SOUND_CALL)
    assert server.chat(marker, tools=TOOLS).calls
    (entry,) = server.engine_requests(marker)
    return entry["steps"] < entry["generated"], entry["kernel_is_edited"]


@pytest.mark.parametrize("host", hosts.ALL_HOSTS)
def test_by_default_the_kernel_is_right_and_speculates(host):
    with hosts.serve(host) as server:
        assert first_turn(server) == (True, host not in ("C", "D"))


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("program", "options", "speculates", "says"),
    [
        ("", {"kernel": None}, False, "could not be judged"),
        (SCAN_RAISES, {}, False, "ZeroDivisionError"),
        (LATE_RELEASE, {"kernel": None}, True, "mended in 1.3.0rc21"),
    ],
    ids=["no-source", "check-raises", "late-release"],
)
def test_a_kernel_that_cannot_be_judged(host, program, options, speculates, says, tmp_path):
    with hosts.serve(host, command=running(program, tmp_path), **options) as server:
        assert first_turn(server) == (speculates, False) and says in server.log()
        assert hosts.status(server)["guard"]["speculation"] == speculates


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize("program", [WORKER_FAILS, WORKER_IS_SILENT, CANNOT_ACT_EARLY], ids=["fails", "silent", "late"])
def test_what_is_learnt_too_late_stops_the_start(host, program, tmp_path):
    stopped = pytest.raises(RuntimeError, match=r"exit status 1(?s:.*)not serving.*rank 0.*--harmony-engine no-spec")
    with stopped, hosts.serve(host, command=running(program, tmp_path)):
        pass


@pytest.mark.slow
def test_a_start_that_cannot_act_early_is_refused_before_the_weights_load(tmp_path):
    with pytest.raises(RuntimeError, match="Remove speculative_config") as stopped:
        hosts.serve("B", command=running(CANNOT_ACT_EARLY, tmp_path)).__enter__()
    assert "Loading weights" not in str(stopped.value)


@pytest.mark.slow
def test_a_failed_repair_stops_the_start_while_the_weights_load(tmp_path):
    with pytest.raises(RuntimeError, match=r"exit status 1(?s:.*)not serving.*rank 0 on \S+ has not repaired"):
        hosts.serve("B", command=running(WORKER_FAILS + LOADS_FOR_EVER, tmp_path)).__enter__()


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_fine_tune_is_repaired_on_its_first_start(host, tmp_path):
    with hub.running() as models:
        models.files["config.json"] = (hosts.TESTS / "rig" / "model" / "config.json").read_bytes()
        env = {"HF_ENDPOINT": models.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        with hosts.serve(host, command=[sys.executable, "-c", FINE_TUNE], model="acme/coder", env=env) as server:
            assert first_turn(server) == (True, True)


@pytest.mark.parametrize(
    ("version", "is_fixed"),
    [("1.3.0rc3", False), ("1.3.0rc20", False), ("1.2.1", False), ("next", False), (None, False)]
    + [(version, True) for version in ("1.3.0rc21", "1.3.0rc100", "1.3.0", "1.4.0rc1", "1.3.0rc25+local.1")],
)
def test_which_releases_count_as_fixed(monkeypatch, version, is_fixed):
    monkeypatch.setattr(installed, "version", lambda: version)
    assert diagnose_installed(None).is_harmless == is_fixed
