"""The part of bench.py that times whole streams on TensorRT-LLM's real engine loop, with every hook of a recipe."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from support import hosts
from support.conversations import LIKE_A_RECIPE

ANSWER = "The tide turns at noon, so check whether the ferry still leaves from the old harbour. " * 25
# With no time for a step, the CPU's work is all that is timed. The other is about what a step takes on a Spark.
STEP_SECONDS = (0, 0.03)
RUNS = 7
# The rig's memory does not grow when the weights' files are released. So that our smaller fraction of it still holds
# four requests, each of which reserves a whole context, the context is short.
OPTIONS = LIKE_A_RECIPE + "max_seq_len: 32768\n"


def tokens_a_second(server, streams, step_seconds):
    markers = [server.script(answer=ANSWER, step_seconds=step_seconds) for _ in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        started = time.monotonic()
        replies = list(pool.map(lambda marker: server.chat(marker, stream=True), markers))
        seconds = time.monotonic() - started
    assert not any(reply.error for reply in replies)
    return sum(server.engine_requests(marker)[0]["generated"] for marker in markers) / seconds


def report():
    print(f"\nTokens a second from end to end under Eagle3, ours over stock's (the median of {RUNS} pairs of runs)")
    # Reading ahead would run in the other server's time.
    with (
        hosts.serve("real", "--harmony-skip", "read-ahead", yaml=OPTIONS) as ours,
        hosts.serve("real", command=hosts.STOCK, yaml=OPTIONS) as stock,
    ):
        for step_seconds in STEP_SECONDS:
            for streams in (1, 4):
                pairs = [[tokens_a_second(one, streams, step_seconds) for one in (ours, stock)] for _ in range(RUNS)]
                ratio = statistics.median(mine / theirs for mine, theirs in pairs)
                print(f"  {streams} at once, {1e3 * step_seconds:2.0f} ms a step: {ratio:.2f}")


if __name__ == "__main__":
    report()
