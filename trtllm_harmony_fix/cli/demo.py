"""`trtllm-harmony demo`"""

import contextlib
import dataclasses
import json
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import click
import uvicorn

from ..base.terminal import printable
from ..check.client import Client
from ..check.replies import read_chat
from ..serving.capture import Capture
from ..serving.replay import replay_app
from ..serving.rome import ROME_QUESTION, ROME_REQUEST
from .explain import explain
from .replay import listen
from .turn_files import read_captures

NOTICE = (
    "This is a constructed replay, not a model. The tokens were written for the demo; the code that reads them is real."
)
_CAPTURES = Path(__file__).with_name("captures")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def demo(as_json: bool) -> None:
    """Watch damaged tool calls arrive. Needs no GPU, vocabulary or network."""
    captures = {path.stem: read_captures(path)[0] for path in sorted(_CAPTURES.glob("*.json"))}
    lines, turns = [click.style(NOTICE, bold=True), f'The request: "{ROME_QUESTION}", with the tool get_weather.'], []
    with _serving(captures) as client:
        for name, capture in captures.items():
            explanation = explain(capture)
            lines += ["", click.style(capture.note, bold=True), *explanation.token_lines()]
            lines += ["The damage:", *explanation.fault_lines(), "What the client got over HTTP:"]
            replies = {}
            for way, stream in (("not streamed", False), ("streamed", True)):
                reply = read_chat(client.post("/v1/chat/completions", ROME_REQUEST | {"model": name, "stream": stream}))
                calls = "; ".join(f"{call['name']} {call['arguments']}" for call in reply.calls) or reply.error
                lines.append(f"  {way:<12}  {click.style(printable(calls), fg='green')}  finish_reason={reply.finish}")
                replies[way] = dataclasses.asdict(reply)
            turns.append({"capture": name, **explanation.to_json(), "replies": replies})
    click.echo(json.dumps({"notice": NOTICE, "turns": turns}) if as_json else "\n".join(lines))
    sys.exit(0 if all(reply["calls"] for turn in turns for reply in turn["replies"].values()) else 1)


@contextlib.contextmanager
def _serving(captures: Mapping[str, Capture]) -> Iterator[Client]:
    server = uvicorn.Server(uvicorn.Config(replay_app(captures), log_level="warning"))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}", api_key=None)
        finally:
            server.should_exit = True
            thread.join()
