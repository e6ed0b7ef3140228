"""How workers tell the server what they applied: signed datagrams, on a socket that exists only on this machine.

The engine's first rank always runs beside the server. Ranks on other machines reach that rank over MPI.
"""

import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from ..hooks.in_worker.per_request import MaskState
from ..trtllm.facts import EngineFigures

_EVERY = 1.0  # seconds
_SIGNATURE_BYTES = 32


class Orders(TypedDict):
    hooks: list[str]
    judge_kernel: bool
    ranks: int
    inbox: dict[str, str]  # the server's address


class HookState(TypedDict):
    state: str
    detail: str


class Report(TypedDict):
    """What one rank tells the server. /harmony/status shows each report unchanged."""

    rank: int
    host: str
    pid: int
    hooks: dict[str, HookState]
    is_on_every_rank: bool  # whether this package is installed on every rank
    edited: list[str]
    kernel_is_right: bool | None  # None unless the orders asked
    engine: EngineFigures | None  # None until the engine is set up
    audit: dict[str, Any] | None
    per_request: MaskState | None


class Inbox:
    def __init__(self, on_report: Callable[[dict[str, Any]], None]) -> None:
        self._on_report = on_report
        self.address = {"name": f"trtllm-harmony-{secrets.token_hex(8)}", "key": secrets.token_hex(16)}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(_path(self.address))
        threading.Thread(target=self._listen, name="harmony-inbox", daemon=True).start()

    def _listen(self) -> None:
        while True:
            datagram = self._socket.recv(1 << 16)
            signature, payload = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
            if hmac.compare_digest(signature, _sign(self.address, payload)):
                self._on_report(json.loads(payload))


def send(address: dict[str, str], report: Mapping[str, Any]) -> bool:
    """Sends a report to the server. Returns False if the server is on another machine, or has ended."""
    payload = json.dumps(report).encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        try:
            sender.sendto(_sign(address, payload) + payload, _path(address))
        except ConnectionRefusedError:
            return False
    return True


def keep_reporting(address: dict[str, str], report: Callable[[], Report]) -> None:
    def send_while_heard() -> None:
        while send(address, report()):
            time.sleep(_EVERY)

    threading.Thread(target=send_while_heard, name="harmony-reports", daemon=True).start()


def _path(address: dict[str, str]) -> str:
    return "\0" + address["name"]  # Linux's abstract namespace, which leaves no file behind


def _sign(address: dict[str, str], payload: bytes) -> bytes:
    return hmac.digest(address["key"].encode(), payload, "sha256")
