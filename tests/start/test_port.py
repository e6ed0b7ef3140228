"""Two starts on one port, and a start after a server whose connections linger."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from support.loopback import free_port
from trtllm_harmony_fix.hooks.in_server.port import _Listener, before_listening
from trtllm_harmony_fix.launch import port
from trtllm_harmony_fix.launch.port import check_port, wait_for_old_connections

# A start that makes the file `loading` just before it starts its workers, and goes on once that file is gone.
HELD_WHILE_LOADING = """
import pathlib, time
from trtllm_harmony_fix.app.workers import Workers
from trtllm_harmony_fix.cli.serve import main

def give_orders(*args, give=Workers.give_orders, **more):
    (loading := pathlib.Path({loading!r})).touch()
    while loading.exists():
        time.sleep(0.05)
    give(*args, **more)

Workers.give_orders = give_orders
main()
"""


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


def answer_of(host, **options):
    with hosts.serve(host, **options) as server:
        return server.chat("Hi").content


def leave_a_connection(host, **options):
    """Serves one request and stops. Returns the port, on which the server's end of that connection lingers."""
    with hosts.serve(host, **options) as server:
        assert server.http.get("/health", headers={"connection": "close"}).is_success
        return server.http.base_url.port


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_restart_binds_its_port_at_once(host):
    with hosts.serve(host, port=leave_a_connection(host)) as again:
        assert again.chat("Hi").content == "Done." and "old connections" not in again.log()


@pytest.mark.parametrize("host", [hosts.REAL])
def test_a_start_after_stock_says_that_it_waits_and_then_serves(host):
    with hosts.serve(host, port=leave_a_connection(host, command=hosts.STOCK)) as server:
        assert server.chat("Hi").content == "Done."
        assert "old connections" in server.log() and "Stop what" not in server.log()


@pytest.mark.parametrize("host", [hosts.REAL])
def test_of_two_starts_on_one_port_the_second_stops_and_the_first_serves(host, tmp_path):
    taken, loading = free_port(), tmp_path / "loading"
    held = [sys.executable, "-c", HELD_WHILE_LOADING.format(loading=str(loading))]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(answer_of, host, command=held, port=taken)
        hosts.eventually(loading.exists, 120)
        try:
            with pytest.raises(RuntimeError, match=r"(?s)exit status [1-9].*is in use"):
                answer_of(host, port=taken)
        finally:
            loading.unlink()
        assert first.result() == "Done."
