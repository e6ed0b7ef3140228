"""A start that is cut short while the weights load ends, and leaves no process behind."""

import json
import signal
import sys

import pytest

from support import hosts
from support.processes import is_alive

pytestmark = pytest.mark.slow
# The worker is frozen as soon as it has reported, so its load lasts. Then `victim` gets the signal.
CUT_SHORT = """
import json, pathlib, psutil, threading, time
from trtllm_harmony_fix.app.workers import Workers

def cut_short(workers):
    while not workers.processes:
        time.sleep(0.001)
    (worker := workers.processes[0]).suspend()
    server = psutil.Process()
    pathlib.Path({family!r}).write_text(json.dumps([one.pid for one in server.children(recursive=True)]))
    {victim}.send_signal({number})

def give_orders(self, *args, give=Workers.give_orders, **more):
    give(self, *args, **more)
    threading.Thread(target=cut_short, args=[self], daemon=True).start()

Workers.give_orders = give_orders
"""
LAUNCHER = "from trtllm_harmony_fix.cli.serve import main; main()"
# The stand-in loads in no time, so here its worker only reports.
ONLY_THE_WORKERS = """
import subprocess, sys
Workers(watch_load=True).give_orders(1, [])
report = "from trtllm_harmony_fix.app import rank; rank.follow(rank.current_orders()); import time; time.sleep(99)"
subprocess.Popen([sys.executable, "-c", report])
time.sleep(99)
"""
WAYS = [
    pytest.param("worker", signal.SIGKILL, 1, id="out-of-memory"),
    pytest.param("server", signal.SIGTERM, 143, id="sigterm"),
    pytest.param("server", signal.SIGINT, 130, id="ctrl-c"),
]


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(("victim", "number", "status"), WAYS)
def test_a_load_that_is_cut_short_ends_with_its_workers(host, victim, number, status, tmp_path):
    program = CUT_SHORT.format(family=str(family := tmp_path / "family"), victim=victim, number=int(number))
    if host == "real":
        with pytest.raises(RuntimeError, match=rf"exit status {status}\b") as raised:
            hosts.serve(host, command=[sys.executable, "-c", program + LAUNCHER]).__enter__()
        log = str(raised.value)
    else:
        done = hosts.run(host, [sys.executable, "-c", program + ONLY_THE_WORKERS])
        assert done.returncode == status, done.stderr
        log = done.stderr
    assert ("memory probably ran out" in log) == (victim == "worker")
    hosts.eventually(lambda: not any(map(is_alive, json.loads(family.read_text()))), 10)
