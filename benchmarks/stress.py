"""Many streams at once, a third damaged, a seventh with a long call, a tenth disconnected. Exits 1 on any fault.

Each conversation is a call and then an answer, from a client that does not send its reasoning back. The KV cache is
small, and some long prompts are abandoned while the engine reads them, and then sent again. Two keys converse, while
a third floods the server.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from support import hosts
from support.conversations import Chat, Messages, Responses
from support.harmony import NEXT, THINK, header

DAMAGE = [("json<|message|>", "json"), ("get_weather", "!!!"), ("<|start|>assistant", ""), ("<|constrain|>", "!" * 99)]
KEYS, FLOODING_KEY = ("the-first-key", "the-second-key"), "the-key-that-floods"
FLOOD = 64  # requests at once, in each round
ROUNDS, WHOLE_RUN = 10, 20_000
STORES_EVERY = 10  # conversations; each of those takes one more turn first
FLAT_MEGABYTES = 10
SMALL_ENGINE = (
    "max_num_tokens: 1024\nmax_seq_len: 8192\nkv_cache_config: {enable_block_reuse: true, max_tokens: 36000}\n"
)
ABANDONED, LONG_PROMPT, PREFILL_SECONDS = 3, 6000, 0.6  # prompts a round, their tokens, and the time to read one
# Few tokens but over 4 kB in memory, so that the memory of reasoning is full after a third of a whole run.
BALLAST = "🌦" + "".join(sign * 128 for sign in "-=*_#./~")
FORECAST = " ".join(map(str, range(50)))  # long enough to be read ahead


def call_and_answer(server, number):
    """Raises AssertionError for a wrong reply."""
    chance, leaves, changes_key = random.Random(number), number % 5 == 0, number % 5 == 1
    answer = " ".join(map(str, range(2000))) if leaves else f"Remembered {number}."
    arguments, damage = f'{{"city":"City {number}"}}', DAMAGE
    if number % 7 < 2:
        arguments = arguments[:-1] + "".join(f',"day_{day}":true' for day in range(25)) + "}"
        damage = [*DAMAGE, ('20":true', '20":]'), ('20":true', '20":' + "!" * 99)]
    call = {"name": "get_weather", "arguments": json.loads(arguments)}
    # The model follows the last marker that it sees, so its answer shows whose reasoning was put back.
    later_turns = [{"call": call}, {"answer": answer, "step_seconds": 0.02 if leaves else 0.002}]
    reasoning = server.script(turns=later_turns) + BALLAST
    output = f"{THINK}{reasoning}{NEXT}{header()}{arguments}<|call|>"
    output = output.replace(*chance.choice(damage)) if number % 3 else output
    first = {"first": output, "step_seconds": 0.002}
    client = chance.choice([Chat, Chat, Responses, Messages])(server, key=KEYS[number % 2], stream=True)
    client.history.append({"role": "user", "content": server.script(turns=[first, {"answer": "Forgotten."}])})
    reply = client.step(lambda call: FORECAST)
    got = (reply.reasoning, reply.content, [made["arguments"] for made in reply.calls])
    assert got == ("" if isinstance(client, Messages) else reasoning, "", [arguments]), got
    if leaves:
        with server.http.stream("POST", client.path, json=client.body(), headers={"x-api-key": KEYS[number % 2]}) as r:
            next(line for line in r.iter_lines() if "delta" in line)
        return
    client.client.api_key = KEYS[(number + changes_key) % 2]
    assert (content := client.step().content) == ("Forgotten." if changes_key else answer), content


def store_and_pry(server, number):
    """One key stores a response, which the other can neither read, go on from, nor delete."""
    own, other = ({"x-api-key": KEYS[(number // STORES_EVERY + turn) % 2]} for turn in range(2))
    body = {"model": "m", "input": server.script(answer=f"Stored {number}.")}
    response_id = server.http.post("/v1/responses", json=body, headers=own).json()["id"]
    path, going_on = f"/v1/responses/{response_id}", body | {"previous_response_id": response_id}
    tries = [server.http.request(method, path, headers=other) for method in ("GET", "DELETE")]
    tries.append(server.http.post("/v1/responses", json=going_on, headers=other))
    assert [one.status_code for one in tries] == [404] * 3, "another key found a stored response"
    assert f"Stored {number}." in server.http.get(path, headers=own).text, "a stored response was lost"
    server.http.delete(path, headers=own)


def abandon_and_retry(server, number):
    """A model that reads a block which was never computed says so, in place of its answer."""
    text = server.script(answer="Read.", prefill_seconds=PREFILL_SECONDS / LONG_PROMPT) + " word" * LONG_PROMPT
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    with contextlib.suppress(httpx.ReadTimeout):
        server.http.post(Chat.path, json=body, timeout=PREFILL_SECONDS * random.Random(number).uniform(0.2, 0.9))
    assert (reply := server.chat(text)).content == "Read.", reply


def flood(server, number):
    marker = server.script(answer=f"Flood {number}.", step_seconds=0.002)
    body = {"model": "m", "messages": [{"role": "user", "content": marker}]}
    reply = server.http.post(Chat.path, json=body, headers={"x-api-key": FLOODING_KEY})
    assert f'"Flood {number}."' in reply.text, reply.text


def converse(server, number):
    if number % STORES_EVERY == 0:
        store_and_pry(server, number)
    call_and_answer(server, number)


def problem_in(work, server, number):
    try:
        return work(server, number)
    except AssertionError as error:
        return f"conversation {number}: {error}"


def main(streams, turns):
    host, wrong, memory, started = "real" if os.environ.get("TRTLLM_SRC") else "B", [], [], time.monotonic()
    flags, count = ["--harmony-skip", "self-test", "--harmony-api-key", ",".join([*KEYS, FLOODING_KEY])], turns // 2
    with (
        hosts.serve(host, *flags, yaml="enable_chunked_prefill: true\n" + SMALL_ENGINE) as server,
        ThreadPoolExecutor(streams) as pool,
        ThreadPoolExecutor(FLOOD) as flooders,
    ):
        server.http.headers["x-api-key"] = KEYS[0]
        for numbers in (range(count * i // ROUNDS, count * (i + 1) // ROUNDS) for i in range(ROUNDS)):
            abandoning = pool.map(functools.partial(problem_in, abandon_and_retry, server), numbers[:ABANDONED])
            wrong += filter(None, abandoning)
            flooding = flooders.map(functools.partial(problem_in, flood, server), range(FLOOD))
            wrong += filter(None, [*pool.map(functools.partial(problem_in, converse, server), numbers), *flooding])
            time.sleep(1)  # the server reads ahead, and an aborted request ends at its next step
            memory.append(hosts.resident_bytes(server.process.pid) / 1e6)
        counters, by_key = (status := hosts.status(server))["counters"], status["keys"]
        in_queue = sum(used["running"] + used["waiting"] for used in by_key.values())
        running = counters["engine_requests"] - len((server.folder / "engine.jsonl").read_text().splitlines())
        tracebacks = server.log().count("Traceback")
    # Memory is judged once the caches and the allocator's pools are full, which in a shorter run they never are.
    growth = memory[-1] - memory[ROUNDS // 3] if turns >= WHOLE_RUN else 0
    made = 2 * count + len(range(0, count, STORES_EVERY)) + 2 * ROUNDS * min(ABANDONED, count // ROUNDS)
    made += ROUNDS * FLOOD
    print(f"{made} turns, {streams} at once, on {'the rig' if host == 'real' else 'the stand-in'}", end="")
    print(f", in {time.monotonic() - started:.0f} s: {counters['turns']}", *wrong[:5], sep="\n")
    print(f"Wrong replies: {len(wrong)}. Engine requests left running: {running}. Tracebacks: {tracebacks}.")
    print(f"Reasoning put back: {counters['reasoning_restored']}. Tokens read ahead: {counters['read_ahead_tokens']}.")
    turns_by_key = {name: used["turns"] for name, used in by_key.items()}
    print(f"Turns by key: {turns_by_key}. Places left in the queue: {in_queue}.")
    print("Resident MB after each tenth:", *(f"{size:.0f}" for size in memory))
    is_miscounted = sum(counters["turns"].values()) != made or not counters["read_ahead_tokens"]
    is_miscounted |= sum(turns_by_key.values()) != made or turns_by_key["key-3"] != ROUNDS * FLOOD
    return bool(wrong or running or in_queue or tracebacks or is_miscounted or growth > FLAT_MEGABYTES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--turns", type=int, default=WHOLE_RUN)
    sys.exit(main(**vars(parser.parse_args())))
