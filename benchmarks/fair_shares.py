"""The part of bench.py that floods TensorRT-LLM's real engine loop from one key. Its argument is a number of runs."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from end_to_end import OPTIONS, tokens_a_second

from support import hosts

FLOOD, OTHER_TURNS, RUNS = 64, 5, 3
FLOODING_KEY, OTHER_KEY = "the-key-that-floods", "the-other-key"
STEP_SECONDS = 0.03  # about what a step takes on a Spark


def most_turns_waited_for(server):
    """Those of the flood that end between another key's request and its first token, as the clients see it."""

    def end_of(marker, key, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": marker}], **fields}
        server.http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}).raise_for_status()
        return time.monotonic()

    # The lengths differ, as real turns' do, or all the slots would come free in one step.
    markers = [server.script(answer="word " * (90 + 37 * n % 120), step_seconds=STEP_SECONDS) for n in range(FLOOD)]
    with ThreadPoolExecutor(FLOOD) as pool:
        flood, waits = [pool.submit(end_of, marker, FLOODING_KEY) for marker in markers], []
        for _ in range(OTHER_TURNS):
            time.sleep(1)
            waits.append((time.monotonic(), end_of("Hi", OTHER_KEY, max_tokens=1)))
    return max(sum(sent < turn.result() < answered for turn in flood) for sent, answered in waits)


def report(runs=RUNS):
    print(f"\nWith {FLOOD} requests at once on one key, 4 slots and {1e3 * STEP_SECONDS:.0f} ms a step")
    flags = ["--harmony-skip", "read-ahead", "--harmony-api-key", f"{FLOODING_KEY},{OTHER_KEY}"]
    with (
        hosts.serve("real", *flags, yaml=OPTIONS) as ours,
        hosts.serve("real", command=hosts.STOCK, yaml=OPTIONS) as stock,
    ):
        for server in (ours, stock):
            server.http.headers["x-api-key"], server.http.timeout = FLOODING_KEY, 600
        mine, theirs = map(most_turns_waited_for, (ours, stock))
        print(f"  Turns that end while another key's waits, the most of {OTHER_TURNS}: {mine} (stock: {theirs})")
        pairs = [[tokens_a_second(one, FLOOD, STEP_SECONDS) for one in (ours, stock)] for _ in range(runs)]
        ratio = statistics.median(mine / theirs for mine, theirs in pairs)
        print(f"  Tokens a second, ours over stock's (the median of {runs} pairs of runs): {ratio:.3f}")


if __name__ == "__main__":
    report(*map(int, sys.argv[1:]))
