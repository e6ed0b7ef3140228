"""The part of bench.py on requests that are built to be costly. Given words, it runs those whose names hold one."""

import json
import os
import sys
import sysconfig
from pathlib import Path

import psutil

from support import hosts
from support.costly_requests import COSTLY, chat, outcome, saying, send

FULL_CONTEXT = 520_000  # characters of source code, or about 125,000 tokens


def processor_seconds(server, path, body):
    """Of the server and its helper processes."""
    processes = [process := psutil.Process(server.process.pid), *process.children()]
    raw = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    before = sum(sum(one.cpu_times()[:2]) for one in processes)
    response = send(server, path, raw)
    return sum(sum(one.cpu_times()[:2]) for one in {*processes, *process.children()}) - before, response


def full_context_seconds(server):
    """The mean of several, each of text that the server has not seen."""
    source = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    texts = [source[start : start + FULL_CONTEXT] for start in range(0, 6 * FULL_CONTEXT, FULL_CONTEXT)]
    measured = [processor_seconds(server, *chat(messages=saying(text))) for text in texts][1:]  # the first warms up
    return sum(seconds for seconds, _ in measured) / len(measured)


def report(host, words=()):
    with hosts.serve(host, yaml="enable_chunked_prefill: true\n") as server:
        unit = full_context_seconds(server)
        print(f"\nProcessor time of a costly request, in multiples of a full context's ({1e3 * unit:.0f} ms)")
        for name, (build, _) in COSTLY.items():
            if not words or any(word in name for word in words):
                seconds, response = processor_seconds(server, *build(server))
                print(f"  {name:<50}{seconds / unit:6.1f}  {outcome(response) or 'served'}", flush=True)


if __name__ == "__main__":
    report("real" if os.environ.get("TRTLLM_SRC") else "B", sys.argv[1:])
