"""The real huggingface_hub against a hub of our own. It reads its address at import, so each run is a process."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import hosts
from support.hub import LOADED, SHARDS, running
from support.loopback import free_port
from trtllm_harmony_fix.base.checkpoint import local_folder, missing_weights
from trtllm_harmony_fix.launch.invocation import read_invocation
from trtllm_harmony_fix.launch.preflight import check_start

MODEL = "openai/gpt-oss-20b"
DOWNLOAD = """
import sys
from trtllm_harmony_fix.base.log import show_log
from trtllm_harmony_fix.launch import download
show_log()
{change}
try:
    print(download.download({model!r}))
except download.CannotStart as error:
    sys.exit(str(error))
"""
FULL_DISK = "download.free_disk = lambda: 1000"


@pytest.fixture
def hub():
    with running() as hub:
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        yield hub


def download(hub, change="", model=MODEL, **more):
    return hosts.run(None, [sys.executable, "-c", DOWNLOAD.format(change=change, model=model)], hub.environment | more)


def model_finding(model=MODEL):
    return next(
        str(found) for found in check_start(read_invocation([model, "--port", "0"], {})) if found.check == "model"
    )


@pytest.mark.slow
def test_only_what_is_loaded_is_fetched_and_only_once(hub):
    assert "It takes about 13 GiB" in model_finding()
    first = download(hub, "download._PROGRESS_EVERY = 0.001")
    assert sorted(hub.sent) == sorted(os.listdir(first.stdout.strip())) == sorted(LOADED)
    assert f"Downloading 0.2 MiB of {MODEL}" in first.stderr and "] 0.0 MiB of 0.2 MiB" in first.stderr
    assert model_finding().startswith("ok")
    hub.commit, hub.sent = "b" * 40, []  # a new revision with the same weights needs no room
    assert download(hub, FULL_DISK).stdout.strip().endswith(hub.commit) and hub.sent == []
    assert download(hub, HF_HUB_OFFLINE="1").stdout.strip().endswith(hub.commit)


def test_a_disk_that_is_too_small_stops_it_before_the_first_byte(hub):
    done = download(hub, FULL_DISK)
    assert done.returncode == 1 and f"{MODEL} needs 0.2 MiB more on" in done.stderr and hub.sent == []


@pytest.mark.slow
def test_a_download_that_broke_off_is_never_taken_for_whole_and_goes_on(hub):
    hub.refused = {SHARDS[1]}
    assert f"{MODEL} broke off: 403" in download(hub).stderr and "only partly downloaded" in model_finding()
    assert f"{MODEL} lacks {SHARDS[1]}" in download(hub, HF_HUB_OFFLINE="1").stderr
    hub.refused = set()
    assert download(hub).returncode == 0 and not missing_weights(local_folder(MODEL))
    assert sorted(hub.sent) == sorted(LOADED)


@pytest.mark.slow
@pytest.mark.parametrize(
    "updater", ["", "import huggingface_hub as h; h.hf_hub_download('openai/gpt-oss-20b', 'config.json')"]
)
def test_an_update_that_broke_off_leaves_the_old_revision_in_use(hub, updater):
    """Any download by branch moves that branch, so another program may have done so first."""
    old = Path(download(hub).stdout.strip())
    hub.commit, hub.refused, hub.files[SHARDS[1]] = "b" * 40, {SHARDS[1]}, b"new weights"
    assert "broke off: 403" in download(hub, updater).stderr and (updater or local_folder(MODEL) == old)
    offline = download(hub, HF_HUB_OFFLINE="1")
    assert Path(offline.stdout.strip()) == old == local_folder(MODEL)
    assert (f"uses its revision {old.name}" in offline.stderr) == bool(updater)
    hub.refused = set()
    assert Path(download(hub).stdout.strip()) == local_folder(MODEL) == old.with_name(hub.commit)


def test_a_wrong_name_is_explained(hub):
    said = download(hub, model="gone/model").stderr
    assert "gone/model is not in the cache" in said and "404" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (["model.safetensors"], "is here"),
        (["pytorch_model.bin"], "is here"),
        ([*SHARDS], "is here"),
        ([SHARDS[0]], "lacks some of its 2 files"),
        ([SHARDS[0], "model.safetensors.index.json"], f"lacks {SHARDS[1]}"),
        ([".cache/huggingface/download"], "lacks its weights"),
    ],
)
def test_a_folder_is_checked_too(tmp_path, files, says):
    for name in ("config.json", *files):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(LOADED.get(name, b""))
    assert says in model_finding(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("host", [hosts.REAL])
def test_tensorrt_llms_own_loader_gets_the_model_and_its_draft_from_us(host, hub, tmp_path):
    """The rig skips the loader, so this puts it back."""
    code = """
import sys, types
from tensorrt_llm import _utils
from tensorrt_llm.llmapi import llm
from trtllm_harmony_fix.cli.serve import main

def load(self):
    llm.BaseLLM._build_model(self)
    print("loaded", self._hf_model_dir, self.args.speculative_config.speculative_model, self.args.model)
    sys.exit(0)

llm._TorchLLM._build_model = load
_utils.comm = types.SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1)
main()
"""
    hub.files["config.json"] = (hosts.TESTS / "rig" / "model" / "config.json").read_bytes()
    # This start has no kernel to judge, so it would otherwise drop the draft.
    flags = ["--harmony-recipe", "gpt-oss-120b-eagle3", "--harmony-engine", "stock", "--port", free_port()]
    done = hosts.run(host, [sys.executable, "-c", code, *flags], hub.environment)
    assert done.returncode == 0, done.stderr[-3000:]
    model, draft, name = done.stdout.partition("loaded ")[2].split()[:3]
    assert sorted(hub.sent) == sorted([*LOADED, *LOADED]) and name == "openai/gpt-oss-120b"
    assert json.loads(Path(model, "config.json").read_bytes())["model_type"] == "gpt_oss" and "Eagle3" in draft
