"""Hook `port`: a restart can bind the port at once, though the last run's connections still linger on it."""

import socket
import types
import weakref
from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Patcher

_bound: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class _Listener(socket.socket):
    def bind(self, address: Any) -> None:
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        super().bind(address)
        # It listens only once the weights have loaded. Until then a second start must still find the port taken.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        _bound.add(self)


def install(patcher: Patcher) -> None:
    patcher.replace(*locate("command_sockets"), types.SimpleNamespace(**vars(socket) | {"socket": _Listener}))


def before_listening() -> None:
    """Connections inherit the option, and the next run can bind only if they have it."""
    for listener in _bound:
        if listener.fileno() != -1:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
