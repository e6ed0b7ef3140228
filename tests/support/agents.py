"""Runs a real client apart from this machine's settings, and scripts the model's side of its tool loop."""

import contextlib
import itertools
import json
import os
import socketserver
import subprocess
import threading

from support import hosts
from support.commands import harmony
from support.harmony import NEXT, THINK, header
from support.needs import needs

CLIENTS = hosts.TESTS.parent / ".venv-clients"
NPM = CLIENTS / "npm" / "node_modules"
NEEDS_CLIENTS = needs(paths=[NPM / ".bin" / name for name in ("claude", "codex", "opencode")])
DRIVERS = hosts.TESTS / "clients"
PYTHON, NODE = [CLIENTS / "bin" / "python", DRIVERS / "drive.py"], ["node", DRIVERS / "drive.cjs"]
QUIET = {"LANGSMITH_TRACING": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "NODE_PATH": str(NPM)}
LONG_TEXT = "".join(f'Line {n} says "caffè" \\ and more.\n' for n in range(40))  # far more than is held back
ANSWER = "It is sunny."
KEY = "open-sesame"


class _Trap(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.caught.append(self.rfile.readline().decode(errors="replace").strip())


@contextlib.contextmanager
def dead_end_proxy():
    """A proxy that passes nothing on, and lists in `caught` what it was asked for."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Trap) as proxy:
        proxy.caught, proxy.daemon_threads = [], True
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class Desk:
    """An empty home, an empty project, and an environment whose every other host leads to the proxy."""

    def __init__(self, server, folder, proxy_port):
        self.server, self.home, self.work, self.exports = server, folder / "home", folder / "work", ""
        for made in (self.home, self.work, folder / "tmp"):
            made.mkdir()
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], f"http://127.0.0.1:{proxy_port}")
        proxies["no_proxy"] = "127.0.0.1"
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(folder / "tmp"),
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "OPENAI_API_KEY": KEY,
        }
        self.env |= proxies | {name.upper(): value for name, value in proxies.items()}

    def connect(self, client, file=None):
        """Paste what `connect` prints into a file under the home folder, or else into the shell."""
        result = harmony("connect", client, self.server.url, env={"OPENAI_API_KEY": KEY})
        assert result.exit_code == 0 and KEY not in result.output, result.output
        if file:
            (self.home / file).parent.mkdir(parents=True)
            (self.home / file).write_text(result.stdout)
        else:
            self.exports = result.stdout

    def run(self, *command, input="", fails=False):
        words = ["bash", "-c", f'{self.exports}exec "$@"', "bash", *map(str, command)]
        done = subprocess.run(
            words, env=self.env, cwd=self.work, input=input, capture_output=True, text=True, timeout=150
        )
        assert bool(done.returncode) == fails, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout


def events(printed):
    return [json.loads(line) for line in printed.splitlines()]


def thought(turn):
    return f"{THINK}This is the plan for step {turn}.{NEXT}"


def damaged_loop(server, recovered, resumed, long, last=f"<|channel|>final {ANSWER}<|return|>", **more):
    """Three calls, each `(name, arguments)`, and then an answer. The long one breaks off after it began to stream."""
    calls = [{"name": name, "arguments": arguments} for name, arguments in (recovered, resumed, long)]
    bodies = [json.dumps(call["arguments"], ensure_ascii=False, separators=(",", ":")) for call in calls]
    outputs = [
        f"{header(recovered[0]).removesuffix('<|message|>')}{bodies[0]}<|call|>",
        f"{header('!!!')}{bodies[1]}<|call|>",
        f"{header(long[0])}{bodies[2].partition('Line 30')[0]}\n<|call|>",
    ]
    turns = [{"first": thought(n) + output, "call": calls[n]} for n, output in enumerate(outputs)]
    turns[1] |= more
    return server.script(turns=[*turns, {"first": last}])


def step_prompts(server, marker):
    """The prompt of each step of the loop, after checking that the second and third were resumed once each."""
    entries = [entry for entry in server.engine_requests(marker) if "namespace functions {" in entry["prompt"]]
    prompts = [entry["prompt"] for entry in entries if not entry["prefix"]]
    assert (len(prompts), len(entries)) == (4, 6)
    return prompts


def assert_each_extends_the_last(prompts):
    for turn, (earlier, later) in enumerate(itertools.pairwise(prompts)):
        wanted = (earlier + thought(turn)).split("<|start|>")[:-1]
        assert later.split("<|start|>")[: len(wanted)] == wanted
