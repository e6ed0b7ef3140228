"""The part of bench.py that goes over HTTP: what a request costs before the engine sees it."""

import json
import random
import sysconfig
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support import hosts
from support.harmony import SOUND_CALL, tool
from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.serving.admission import PREFERENCES, admit
from trtllm_harmony_fix.serving.facts import EngineFacts, SamplingFacts

CHAT = "/v1/chat/completions"
LONG_PROMPTS = {
    "yaml": "enable_chunked_prefill: true\nmax_seq_len: 1000000\n",
    "env": {"TLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"},
}
KEYS = [f"key-of-colleague-{number}" for number in range(10)]
LET_IN = {"authorization": f"Bearer {KEYS[-1]}", "origin": "http://localhost:3000"}
SOURCE = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py")))

LARGE = {
    "2000 messages": lambda n: [{"role": "user", "content": SOURCE[i * 99 + n :][:1200]} for i in range(2000)],
    "200,000 dashes": lambda n: [{"role": "user", "content": "-" * 200_000}],
    "a million letters": lambda n: [{"role": "user", "content": "abc"[n] * 10**6}],
}


def tools(count, **more):
    fields = {
        "city": {"type": "string", "description": "Where to look, as the user wrote it."},
        "limit": {"type": "integer", "description": "How many results to return.", "default": 10},
        "order": {"type": "string", "enum": ["newest", "oldest"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    schema = {"type": "object", "properties": fields, "required": ["city"], "additionalProperties": False}
    return [tool(f"tool_{n}" if n else "get_weather", schema | {"title": f"Tool {n}"}, **more) for n in range(count)]


def conversation(marker, messages, seed):
    """An agent's: a call and its result, which is source code, again and again. No two seeds share their text."""
    chance, said = random.Random(seed), [{"role": "system", "content": "You are a coding agent. " * 200}]
    for step in range(messages // 2 - 1):
        function = {"name": f"tool_{step % 39 + 1}", "arguments": json.dumps({"city": f"file_{chance.random()}.py"})}
        call = {"id": f"c{step}", "type": "function", "function": function}
        start = chance.randrange(len(SOURCE) - 2000)
        said.append({"role": "assistant", "content": None, "reasoning": "Read the next file.", "tool_calls": [call]})
        said.append({"role": "tool", "tool_call_id": f"c{step}", "content": SOURCE[start : start + 2000]})
    return [*said, {"role": "user", "content": marker}]


def to_the_engine(server, build):
    """Seconds from sending the body until the engine is called, and the prompt's length."""
    marker = server.script(answer="Done.")
    raw = json.dumps({"model": "m", "tools": tools(40), "messages": build(marker), "max_tokens": 1})
    started = time.monotonic()
    response = server.http.post(CHAT, content=raw, headers={"content-type": "application/json"})
    assert response.status_code == 200, response.text
    asked = server.engine_requests(marker)[0]
    return asked["received_at"] - started, len(asked["prompt_tokens"])


def admission_seconds():
    """For a request that sets every preference, none of which this engine reads."""
    fields = {**dict.fromkeys(PREFERENCES, 1), "temperature": 0.7, "logit_bias": {}, "tools": tools(40)}
    request = parse_chat({"messages": conversation("Hi", 200, 0), **fields}, "m").request
    return min(timeit.repeat(partial(admit, request, EngineFacts(None, SamplingFacts())), number=100)) / 100


def longest_gap(server, messages):
    """The slowest of the /health requests that are made while the body is read and its prompt counted."""
    raw, waits = json.dumps({"model": "m", "messages": messages}).encode(), []
    counting = threading.Thread(
        target=lambda: server.http.post("/v1/messages/count_tokens", content=raw).raise_for_status()
    )
    started = time.monotonic()
    counting.start()
    while counting.is_alive() or not waits:
        before = time.monotonic()
        server.http.get("/health")
        waits.append(time.monotonic() - before)
    return time.monotonic() - started, max(waits)


def sixteen_at_once(server, declared):
    markers = [server.script(first=SOUND_CALL, accepted=[5], step_seconds=0) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        started = time.monotonic()
        assert all(pool.map(lambda marker: server.chat(marker, tools=declared).calls, markers))
        return time.monotonic() - started


def report(host):
    with (
        hosts.serve(host, "--harmony-api-key", ",".join(KEYS), **LONG_PROMPTS) as ours,
        hosts.serve(host, command=hosts.STOCK, **LONG_PROMPTS) as stock,
    ):
        ours.http.headers.update(LET_IN)
        print("\nFrom a body to the engine's request, with 40 tools (ms, ours and stock's; times faster)")
        for messages, repeats in ((200, 9), (1500, 3)):  # the rig's KV cache holds no more
            new, known = [], []
            for seed in range(repeats):
                build = partial(conversation, seed=seed + messages)
                new.append([to_the_engine(server, partial(build, messages=messages - 2)) for server in (ours, stock)])
                known.append([to_the_engine(server, partial(build, messages=messages)) for server in (ours, stock)])
            for name, runs in (("never seen before", new), ("one step longer than the last", known)):
                (mine, tokens), (theirs, _) = map(min, zip(*runs, strict=True))
                print(f"  {tokens} tokens, {name}: {1e3 * mine:.0f}, {1e3 * theirs:.0f}; {theirs / mine:.1f}")
            print(f"  Admission's share of that: {admission_seconds() / mine:.3%}")
        print("A large request (seconds, and the longest wait of another request in ms; the best of three)")
        for name, runs in LARGE.items():
            seconds, gap = map(min, zip(*(longest_gap(ours, runs(n)) for n in range(3)), strict=True))
            print(f"  {name:<18}{seconds:6.2f}{1e3 * gap:6.0f}")
        plain, strict = zip(
            *([sixteen_at_once(ours, tools(20, strict=s)) for s in (False, True)] for _ in range(9)), strict=True
        )
        print(f"16 requests with 20 strict tools over the same without strict: {min(strict) / min(plain):.2f}", end="")
        print(f" ({strict[0] / plain[0]:.2f} the first time that the schemas are seen)")
