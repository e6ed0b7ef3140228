"""Runs what the README and the owner's pages tell their reader to type, against the stand-in."""

import json
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from support import hosts
from support.harmony import RECOVERABLE_CALL, TOOLS

ROOT = hosts.TESTS.parent
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page.stem != "architecture")]
# These need Docker, root, an agent, another machine, the network or a terminal, or do not end.
# Other tests cover most of them.
NOT_RUN = re.compile(
    r"(\w+=\S+ )*(scripts/|alias |sh serve.sh|sudo |journalctl |ssh |pip |hf download |claude$"
    r"|aider |open-webui |trtllm-harmony (replay|tune) )"
)
EXIT_STATUS = {"trtllm-harmony decode": 1, "trtllm-harmony kernel-check": 2}  # a fault is shown; there is no GPU


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = [re.sub(r"(^| +)#.*", "", line) for block in blocks for line in textwrap.dedent(block).splitlines()]
    return [line for line in lines if line and not NOT_RUN.match(line)]


def against(url, command):
    command = re.sub(r"(trtllm-harmony (check|status|connect [\w-]+))", rf"\1 {url}", command)
    command = command.replace("trtllm-harmony report", f"trtllm-harmony report --url {url}")
    command = re.sub(r"(curl .*)localhost:8000", rf"\1{url}", command).replace("curl ", "curl --fail --noproxy '*' ")
    command = re.sub(r"(trtllm-harmony-serve(?!.*dry-run).*)", r"\1 --harmony-dry-run", command)
    return command.partition(" | sudo")[0]


@pytest.fixture(scope="module")
def server():
    with hosts.serve("B", "--harmony-per-request", yaml="enable_chunked_prefill: true\n") as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_each_command_that_needs_no_gpu_works(page, server, tmp_path):
    (tmp_path / "trtllm_harmony_fix").symlink_to(ROOT / "trtllm_harmony_fix")
    (tmp_path / "captures").mkdir()
    shutil.copy(hosts.TESTS / "stored" / "capture-v1.json", tmp_path / "captures" / "capture-20260101T000000Z-0.json")
    script = ["set -o pipefail"]
    if "plain.json" in page.read_text(encoding="utf-8"):
        script += [f"trtllm-harmony check {server.url} --out plain.json && cp plain.json eagle3.json"]
    shutil.copytree(hosts.TESTS / "stored" / "recipe-v1", tmp_path / "tuned")  # in place of what `tune` writes
    for number, command in enumerate(commands(page)):
        wanted = next((status for start, status in EXIT_STATUS.items() if command.startswith(start)), 0)
        script += [against(server.url, command), f"[ $? = {wanted} ] || exit {100 + number}"]
    env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = hosts.run("B", ["bash", "-c", "\n".join(script)], env | {"no_proxy": "*"}, cwd=tmp_path)
    assert done.returncode == 0, (commands(page)[done.returncode - 100], done.stdout[-1500:], done.stderr[-1500:])


@pytest.mark.parametrize("host", [hosts.REAL])
def test_the_readmes_two_replies_are_real(host):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (?:HTTP status|`[\w.\[\]]+`) \| `(.+)` \| `(.+)` \|$", readme, re.MULTILINE)
    for command, shown in zip((hosts.STOCK, hosts.OURS), zip(*rows, strict=True), strict=True):
        with hosts.serve(host, command=command) as running:
            messages = [{"role": "user", "content": running.script(first=RECOVERABLE_CALL)}]
            reply = running.http.post("/v1/chat/completions", json={"model": "m", "messages": messages, "tools": TOOLS})
        (choice,) = reply.json()["choices"]
        calls = [call["function"] for call in choice["message"]["tool_calls"]]
        got = [reply.status_code, choice["message"]["content"], calls, choice["finish_reason"]]
        assert got == list(map(json.loads, shown))
