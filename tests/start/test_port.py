"""Two starts on one port, and a start after a server whose connections linger."""

import socket

import pytest

from support.loopback import free_port
from trtllm_harmony_fix.hooks.in_server.port import _Listener, before_listening
from trtllm_harmony_fix.launch import port
from trtllm_harmony_fix.launch.port import check_port, wait_for_old_connections


@pytest.fixture
def address():
    return "127.0.0.1", free_port()


def serve_once(listener, address):
    """The server's end of the connection closes first, so it lingers for as long as the client's end is there."""
    with listener:
        listener.bind(address)
        before_listening()
        listener.listen()
        client = socket.create_connection(address)
        listener.accept()[0].close()
    return client


@pytest.mark.parametrize("is_a_restart", [False, True])
@pytest.mark.parametrize("kind", [_Listener, socket.socket])
def test_a_second_start_finds_the_port_taken_while_the_first_loads(address, kind, is_a_restart):
    if is_a_restart:
        serve_once(_Listener(), address).close()
    with _Listener() as loading, kind() as second:
        loading.bind(address)
        with pytest.raises(OSError, match="in use"):
            second.bind(address)
        assert "Stop what holds it" in check_port(*address).advice
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_a_start_waits_for_the_connections_that_stock_left(address, monkeypatch, caplog):
    with serve_once(socket.socket(), address) as client:
        assert check_port(*address).level == "warning"
        monkeypatch.setattr(port.time, "sleep", lambda _: client.send(b"x"))  # which resets the connection
        assert wait_for_old_connections(*address).level == "ok"
    assert "old connections" in caplog.text and "Stop what" not in caplog.text


def test_that_wait_has_an_end(address, monkeypatch):
    monkeypatch.setattr(port, "_LONGEST_WAIT", 0)
    with serve_once(socket.socket(), address):
        assert wait_for_old_connections(*address).level == "error"
