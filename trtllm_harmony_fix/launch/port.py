"""Whether the port is free, held by another program, or held only by the connections of a server that has stopped."""

import contextlib
import errno
import socket
import time

import psutil

from .findings import Finding, log_findings

_LONGEST_WAIT, _EVERY = 150.0, 0.5  # seconds; Linux keeps a closed connection for a minute in each of two states
_WAITS = "The start waits for them to close, which takes about a minute."
_CLOSING = {"TIME_WAIT", "FIN_WAIT1", "FIN_WAIT2", "LAST_ACK", "CLOSING"}
_EVERY_ADDRESS = {"0.0.0.0", "::"}


def check_port(host: str, port: int) -> Finding:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            return Finding("port", "warning", f"Cannot listen on {host}:{port}: {error.strerror}.", "Check --host.")
        if _has_only_old_connections(host, port):
            message = f"{host}:{port} is held only by old connections of a server that has stopped."
            return Finding("port", "warning", message, _WAITS)
        return Finding("port", "error", f"{host}:{port} is in use.", "Stop what holds it, or give another --port.")
    return Finding("port", "ok", f"{host}:{port} is free.")


def wait_for_old_connections(host: str, port: int) -> Finding:
    """Like `check_port`, but first waits for the connections of a stopped server to close."""
    deadline = time.monotonic() + _LONGEST_WAIT
    if (finding := check_port(host, port)).advice == _WAITS:
        log_findings([finding])
    while finding.advice == _WAITS:
        if time.monotonic() > deadline:
            message = f"Old connections still hold {host}:{port} after {_LONGEST_WAIT:g} s."
            return Finding("port", "error", message, "Try again later, or give another --port.")
        time.sleep(_EVERY)
        if (finding := check_port(host, port)).level == "error":
            # The last old connection may have closed between the failed bind and the listing, so check again.
            finding = check_port(host, port)
    return finding


def loading_marker(port: int) -> socket.socket:
    """A Unix socket whose name tells other starts that a server holds this port and is still loading.

    Linux does not list a TCP socket that is bound but not yet listening.
    """
    marker = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):  # a start on another address may hold this port's marker already
        marker.bind(f"\0{_marker_name(port)}")
    return marker


def _marker_name(port: int) -> str:
    return f"trtllm-harmony-port-{port}"


def _has_only_old_connections(host: str, port: int) -> bool:
    addresses = {info[4][0] for info in socket.getaddrinfo(host or "0.0.0.0", port)}
    states = {
        connection.status
        for connection in psutil.net_connections("tcp")
        if connection.laddr and connection.laddr.port == port
        if connection.laddr.ip.removeprefix("::ffff:") in addresses | _EVERY_ADDRESS or addresses & _EVERY_ADDRESS
    }
    markers = {str(connection.laddr) for connection in psutil.net_connections("unix")}
    return bool(states) and states <= _CLOSING and f"@{_marker_name(port)}" not in markers
