"""`trtllm-harmony replay`"""

import socket
from pathlib import Path

import click
import uvicorn

from ..base.files import BadInput
from ..base.log import show_log
from ..base.terminal import printable
from ..serving.capture import Capture
from ..serving.replay import replay_app
from .turn_files import read_captures


@click.command()
@click.argument("captures", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535), help="0 picks a free one.")
def replay(captures: tuple[Path, ...], host: str, port: int) -> None:
    """Serve captures over HTTP, with no GPU.

    A request's `model` picks a capture by its file name, without .json. Any other model gets them in turn.
    """
    loaded: dict[str, Capture] = {}
    for path in captures:
        for capture in read_captures(path):
            loaded[path.stem if path.stem not in loaded else f"{path.stem}-{len(loaded) + 1}"] = capture
    show_log()
    with listen(host, port) as listener:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        click.echo(f"Replaying {printable(', '.join(loaded))} at {address}. These are recorded tokens, not a model.")
        uvicorn.Server(uvicorn.Config(replay_app(loaded), log_level="warning")).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BadInput(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from error
