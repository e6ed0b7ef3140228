"""Hook `port`: a restart can bind the port at once, though the last run's connections still linger on it."""

import socket
import types
import weakref
from typing import Any

from ...launch.port import loading_marker
from ...trtllm.lookup import locate
from ..patcher import Patcher

_markers: "weakref.WeakKeyDictionary[socket.socket, socket.socket]" = weakref.WeakKeyDictionary()  # by listening socket


class _Listener(socket.socket):
    def bind(self, address: Any) -> None:
        if self.family == socket.AF_UNIX or self.type != socket.SOCK_STREAM or not address[1]:
            return super().bind(address)  # only a fixed TCP port is bound again by a restart
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        super().bind(address)
        # Upstream listens only once the weights have loaded, and a second start must find the port taken before that.
        # Linux lets any number of sockets with SO_REUSEADDR bind a port unless one has listened, so this one listens
        # for a moment.
        self.listen()
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self.shutdown(socket.SHUT_RD)  # the socket stays bound, and clients are refused
        _markers[self] = loading_marker(address[1])
        return None

    def close(self) -> None:
        if marker := _markers.pop(self, None):
            marker.close()
        super().close()


def install(patcher: Patcher) -> None:
    patcher.replace(*locate("command_sockets"), types.SimpleNamespace(**vars(socket) | {"socket": _Listener}))


def before_listening() -> None:
    """Turns SO_REUSEADDR back on. Connections inherit it, and the next run can bind the port only if they have it."""
    for listener in _markers:
        if listener.fileno() != -1:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
