"""How workers tell the server what they applied: signed UDP datagrams, sent again every second.

MPI would be the obvious channel, but a rank without this package would never join in, and the others would hang.
"""

import contextlib
import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

_EVERY = 1.0  # seconds
_SIGNATURE_BYTES = 32


class Inbox:
    def __init__(self, *, from_other_hosts: bool, on_first: Callable[[dict[str, Any]], None]) -> None:
        self.reports: dict[int, dict[str, Any]] = {}
        self._on_first, self._key = on_first, secrets.token_hex(16)
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("" if from_other_hosts else "127.0.0.1", 0))
        hosts = _own_addresses() if from_other_hosts else ["127.0.0.1"]
        self.address = {"hosts": hosts, "port": self._socket.getsockname()[1], "key": self._key}
        threading.Thread(target=self._listen, name="harmony-inbox", daemon=True).start()

    def _listen(self) -> None:
        while True:
            datagram = self._socket.recv(1 << 16)
            signature, payload = datagram[:_SIGNATURE_BYTES], datagram[_SIGNATURE_BYTES:]
            if hmac.compare_digest(signature, _sign(self._key, payload)):
                report = json.loads(payload)
                if report["rank"] not in self.reports:
                    self._on_first(report)
                self.reports[report["rank"]] = report


def keep_reporting(address: dict[str, Any], report: Callable[[], dict[str, Any]]) -> None:
    def send_for_ever() -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while True:
                payload = json.dumps(report()).encode()
                for host in address["hosts"]:
                    with contextlib.suppress(OSError):  # few of them are reachable; the server warns if none is
                        sender.sendto(_sign(address["key"], payload) + payload, (host, address["port"]))
                time.sleep(_EVERY)

    threading.Thread(target=send_for_ever, name="harmony-reports", daemon=True).start()


def _sign(key: str, payload: bytes) -> bytes:
    return hmac.digest(key.encode(), payload, "sha256")


def _own_addresses() -> list[str]:
    return [one.address for many in psutil.net_if_addrs().values() for one in many if one.family == socket.AF_INET]
