"""Every way out of the server has a deadline, and leaves no process behind."""

import contextlib
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from support.harmony import THINK
from trtllm_harmony_fix.app import watchdog

pytestmark = pytest.mark.slow
ENDLESS = {"first": THINK + " ".join(map(str, range(3000))), "step_seconds": 0.05, "accepted": [0]}
HASTY = """
from trtllm_harmony_fix.app import watchdog
watchdog.FINISHING_SECONDS, watchdog.CLOSING_SECONDS = {}, {}
from trtllm_harmony_fix.cli.serve import main; main()
"""


def hasty(finishing, closing):
    return [sys.executable, "-c", HASTY.format(finishing, closing)]


def await_running(server, count):
    hosts.eventually(lambda: f"trtllm_harmony_requests_running {count}\n" in server.http.get("/harmony/metrics").text)


def left_open(server, path, body, *, unsent=0):
    """A connection whose reply is never read."""
    connection, raw = socket.socket(), json.dumps({"model": "m"} | body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(raw)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + raw[: len(raw) - unsent])
    return connection


def test_the_deadline_is_within_what_the_manual_promises():
    assert watchdog.FINISHING_SECONDS + watchdog.CLOSING_SECONDS <= 30  # mpirun may take eight more


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_sigterm_lets_a_short_turn_finish_and_gives_a_long_one_an_error(host):
    with hosts.serve(host, command=hasty(5, 20)) as server, ThreadPoolExecutor() as pool:
        long = [pool.submit(server.chat, server.script(**ENDLESS), stream=stream) for stream in (False, True)]
        await_running(server, 2)
        short = pool.submit(server.chat, server.script(step_seconds=0.3))
        await_running(server, 3)
        server.process.terminate()
        assert short.result().content == "Done." and all("server_stopping" in one.result().error for one in long)
        assert server.process.wait(40) != 1 and "engine is dead" not in server.log()
        hosts.eventually(lambda: not server.processes())


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["sigterm", "ctrl-c"])
def test_the_server_ends_with_its_workers_whatever_is_open(host, number):
    flags = ("--num_postprocess_workers", "1") if number == signal.SIGTERM else ()
    with hosts.serve(host, *flags, command=hasty(1, 2)) as server, contextlib.ExitStack() as connections:
        chat = {"messages": [{"role": "user", "content": server.script(**ENDLESS)}]}
        for connection in (
            left_open(server, "/v1/completions", {"prompt": server.script(**ENDLESS), "stream": True}),
            left_open(server, "/v1/chat/completions", chat, unsent=10),
            left_open(server, "/v1/chat/completions", chat | {"stream": True}),
        ):
            connections.enter_context(connection)
        await_running(server, 2)  # half an upload is not one
        server.process.send_signal(number)
        assert server.process.wait(20) == 128 + number and "without waiting any longer" in server.log()
        hosts.eventually(lambda: not server.processes())


@pytest.mark.parametrize("host", [hosts.REAL])
def test_an_engine_that_never_shuts_down_does_not_hold_the_server(host):
    with hosts.serve(host, command=hasty(1, 2)) as server:
        os.kill(hosts.status(server)["workers"][0]["pid"], signal.SIGSTOP)
        server.process.terminate()
        assert server.process.wait(20) == 128 + signal.SIGTERM
        hosts.eventually(lambda: not server.processes())


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_second_ctrl_c_ends_it_at_once(host):
    with hosts.serve(host, command=hasty(600, 600)) as server, left_open(server, "/v1/completions", {}, unsent=1):
        assert server.chat("Hi").content == "Done."  # so the upload has been seen
        server.process.send_signal(signal.SIGINT)
        hosts.eventually(lambda: server.chat("Hi").error)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 128 + signal.SIGINT
        hosts.eventually(lambda: not server.processes())
