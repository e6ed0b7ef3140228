"""Many streams at once, a third damaged, a seventh with a long call, a tenth disconnected. Exits 1 on any fault."""

import argparse
import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from support import hosts
from support.harmony import NEXT, THINK, TOOLS, header
from trtllm_harmony_fix.check.client import Client
from trtllm_harmony_fix.check.messages_replies import read_messages
from trtllm_harmony_fix.check.replies import read_chat
from trtllm_harmony_fix.check.responses_replies import read_responses

DAMAGE = [("json<|message|>", "json"), ("get_weather", "!!!"), ("<|start|>assistant", ""), ("<|constrain|>", "!" * 99)]
ROUNDS = 10
FLAT_MEGABYTES = 10


def one_turn(server, number):
    """Returns what was wrong, if anything."""
    chance = random.Random(number)
    reasoning, arguments = f"Turn {number} needs the weather.", f'{{"city":"City {number}"}}'
    damage = DAMAGE
    if number % 7 == 0:
        arguments = arguments[:-1] + "".join(f',"day_{day}":true' for day in range(25)) + "}"
        damage = [*DAMAGE, ('20":true', '20":]'), ('20":true', '20":' + "!" * 99)]
    output = f"{THINK}{reasoning}{NEXT}{header()}{arguments}<|call|>"
    output = output.replace(*chance.choice(damage)) if number % 3 == 0 else output
    leaves = number % 10 == 0
    if leaves:
        output = THINK + " ".join(map(str, range(2000)))
    call = {"name": "get_weather", "arguments": json.loads(arguments)}
    marker = server.script(first=output, reasoning=reasoning, call=call, step_seconds=0.2 if leaves else 0.002)
    said, functions = [{"role": "user", "content": marker}], [tool["function"] for tool in TOOLS]
    as_anthropics = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
    path, read, body = chance.choice(
        [
            *[("/v1/chat/completions", read_chat, {"messages": said, "tools": TOOLS})] * 2,
            ("/v1/responses", read_responses, {"input": marker, "tools": functions, "store": False}),
            ("/v1/messages", read_messages, {"messages": said, "tools": as_anthropics, "max_tokens": 9000}),
        ]
    )
    body |= {"model": "m", "stream": True}
    if leaves:
        with server.http.stream("POST", path, json=body) as response:
            next(line for line in response.iter_lines() if "delta" in line)
        return None
    reply = read(Client(server.url, timeout=120).post(path, body))
    got = (reply.error, reply.breaches, reply.reasoning, reply.content, [made["arguments"] for made in reply.calls])
    return None if got == (None, [], reasoning, "", [arguments]) else f"turn {number}: {got}"


def main(streams, turns):
    host, wrong, memory, started = "real" if os.environ.get("TRTLLM_SRC") else "B", [], [], time.monotonic()
    with hosts.serve(host, "--harmony-skip", "self-test") as server, ThreadPoolExecutor(streams) as pool:
        for numbers in (range(turns * i // ROUNDS, turns * (i + 1) // ROUNDS) for i in range(ROUNDS)):
            wrong += filter(None, pool.map(lambda number: one_turn(server, number), numbers))
            memory.append(hosts.resident_bytes(server.process.pid) / 1e6)
        counters = hosts.eventually(
            lambda: (c := hosts.status(server)["counters"]) and sum(c["turns"].values()) == turns and c
        )
        time.sleep(1)  # an aborted request ends at its next step
        running = counters["engine_requests"] - len((server.folder / "engine.jsonl").read_text().splitlines())
        tracebacks = server.log().count("Traceback")
    growth = memory[-1] - memory[ROUNDS // 3]  # after the first rounds have filled the allocator's pools
    print(f"{turns} turns, {streams} at once, on {'the rig' if host == 'real' else 'the stand-in'}", end="")
    print(f", in {time.monotonic() - started:.0f} s: {counters['turns']}", *wrong[:5], sep="\n")
    print(f"Wrong replies: {len(wrong)}. Engine requests left running: {running}. Tracebacks: {tracebacks}.")
    print("Resident MB after each tenth:", *(f"{size:.0f}" for size in memory))
    return bool(wrong or running or tracebacks or growth > FLAT_MEGABYTES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--turns", type=int, default=20_000)
    sys.exit(main(**vars(parser.parse_args())))
