"""Start `trtllm-serve`, or a command that stands in for it, on loopback, and talk to it as a client would."""

import contextlib
import dataclasses
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from cpu_rig import journal
from cpu_rig.kernel import OF_THE_TREE, with_library

RIG = Path(__file__).resolve().parent.parent


@dataclasses.dataclass
class Reply:
    status: int = 200
    error: str | None = None  # set by an HTTP error, an error event or a broken stream
    reasoning: str = ""
    content: str = ""
    calls: list = dataclasses.field(default_factory=list)  # [name, arguments as text]
    finish: str | None = None
    usage: dict | None = None
    chunks: list = dataclasses.field(default_factory=list)


class Server:
    def __init__(self, url: str, folder: Path, process: subprocess.Popen):
        self.url, self.folder, self.process, self.names = url, folder, process, itertools.count()
        # The server closes an idle connection after 5 s, which resets a request that is sent on it just then.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60, limits=limits)

    def script(self, **script) -> str:
        """Store a script and return the marker that selects it from a user message."""
        name = f"s{next(self.names)}"
        (self.folder / f"{name}.json").write_text(json.dumps(script))
        return f"rig:{name} "

    def engine_requests(self, marker: str) -> list[dict]:
        return journal.read(self.folder, marker)

    def read_ahead_requests(self, marker: str) -> list[dict]:
        return journal.read(self.folder, marker, journal.READ_AHEAD)

    def processes(self) -> list[psutil.Process]:
        """The server and all that it started, even if it has ended and they have another parent."""
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get("RIG_DIR") == str(self.folder)]

    def log(self) -> str:
        return (self.folder / "server.log").read_text()

    def chat(self, text: str, **fields) -> Reply:
        body = {"model": "gpt-oss", "messages": [{"role": "user", "content": text}], **fields}
        try:
            response = self.http.post("/v1/chat/completions", json=body)
        except httpx.TransportError as error:
            return Reply(error=f"broken connection: {error}")
        if response.status_code != 200:
            return Reply(status=response.status_code, error=response.text)
        return _fold_stream(response.text) if fields.get("stream") else _fold_whole(response.json())


def _fold_whole(body: dict) -> Reply:
    choice = body["choices"][0]
    message = choice["message"]
    return Reply(
        reasoning=message.get("reasoning_content") or message.get("reasoning") or "",
        content=message.get("content") or "",
        calls=[[c["function"]["name"], c["function"]["arguments"]] for c in message.get("tool_calls") or []],
        finish=choice["finish_reason"],
        usage=body["usage"],
    )


def _fold_stream(text: str) -> Reply:
    reply, calls = Reply(), {}
    reply.chunks = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    for chunk in reply.chunks:
        reply.error = json.dumps(chunk["error"]) if "error" in chunk else reply.error
        reply.usage = chunk.get("usage") or reply.usage
        for choice in chunk.get("choices", []):
            delta = choice["delta"]
            reply.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            reply.content += delta.get("content") or ""
            reply.finish = choice.get("finish_reason") or reply.finish
            for part in delta.get("tool_calls") or []:
                call = calls.setdefault(part["index"], ["", ""])
                call[0] += part["function"].get("name") or ""
                call[1] += part["function"].get("arguments") or ""
    reply.calls = list(calls.values())
    return reply


@contextlib.contextmanager
def serve(
    command,
    *flags: str,
    speculation: bool = True,
    env: dict | None = None,
    yaml: str = "",
    model=RIG / "model",
    kernel=OF_THE_TREE,
    port: int = 0,
):
    """Run `command`, a script of this virtual environment or a list of words, and yield a Server.

    `kernel` is the text of mha.cu that TensorRT-LLM's library holds, or None for a start with no source.
    """
    env = os.environ | (env or {})
    env |= with_library(env, kernel)
    with tempfile.TemporaryDirectory() as name, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        folder, port = Path(name), port or probe.getsockname()[1]
        probe.close()
        options = (RIG / "eagle3.yml").read_text().replace("MODEL", str(RIG / "model"))
        (folder / "options.yml").write_text((options if speculation else "enable_autotuner: false\n") + yaml)
        words = [str(Path(sys.executable).with_name(command))] if isinstance(command, str) else command
        argv = [*words, str(model), "--backend", "pytorch"]
        argv += ["--host", "127.0.0.1", "--port", str(port), "--max_batch_size", "4"]
        argv += ["--extra_llm_api_options", str(folder / "options.yml"), *flags]
        with (folder / "server.log").open("w") as log:
            process = subprocess.Popen(argv, stdout=log, stderr=log, env={"RIG_DIR": name} | env)
        server = Server(f"http://127.0.0.1:{port}", folder, process)
        try:
            _wait_until_healthy(server, process)
            yield server
        finally:
            server.http.close()
            _end(server)


def _end(server: Server) -> None:
    server.process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.process.wait(10)
    server.process.kill()
    server.process.wait()
    while left := server.processes():
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def _wait_until_healthy(server: Server, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/health").status_code == 200:
                return
        time.sleep(0.2)
    raise RuntimeError(f"the server did not start (exit status {process.poll()}):\n{server.log()}")
