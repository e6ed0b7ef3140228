"""The part of bench.py that goes over HTTP: what a request costs before the engine sees it."""

import json
import random
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import hosts
from support.harmony import SOUND_CALL, tool

CHAT = "/v1/chat/completions"
LONG_PROMPTS = {
    "yaml": "enable_chunked_prefill: true\nmax_seq_len: 1000000\n",
    "env": {"TLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"},
}
SOURCE = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py")))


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
    """An agent's: a call and its result, which is source code, again and again. No two runs share their text."""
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
    return server.engine_requests(marker)[0]["received_at"] - started, response.json()["usage"]["prompt_tokens"]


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
    with hosts.serve(host, **LONG_PROMPTS) as ours, hosts.serve(host, command=hosts.STOCK, **LONG_PROMPTS) as stock:
        print("\nFrom a body to the engine's request, with 40 tools (ms, ours and stock's; times faster)")
        for messages, repeats in ((200, 9), (2000, 3)):
            runs = [
                [to_the_engine(server, lambda m: conversation(m, messages, seed)) for server in (ours, stock)]  # noqa: B023
                for seed in range(repeats)
            ]
            (mine, tokens), (theirs, _) = map(min, zip(*runs, strict=True))
            print(f"  {messages} messages, {tokens} tokens: {1e3 * mine:.0f}, {1e3 * theirs:.0f}; {theirs / mine:.1f}")
        print("A large request (seconds, and the longest wait of another request in ms; the best of three)")
        pages = [{"role": "user", "content": SOURCE[n * 100 : n * 100 + 1200]} for n in range(2000)]
        for name, said in [("2000 messages", pages), ("200,000 dashes", "-" * 200_000), ("a million a's", "a" * 10**6)]:
            messages = said if isinstance(said, list) else [{"role": "user", "content": said}]
            seconds, gap = map(min, zip(*(longest_gap(ours, messages) for _ in range(3)), strict=True))
            print(f"  {name:<16}{seconds:6.2f}{1e3 * gap:6.0f}")
        plain, strict = zip(
            *([sixteen_at_once(ours, tools(20, strict=s)) for s in (False, True)] for _ in range(9)), strict=True
        )
        print(f"16 requests with 20 strict tools over the same without strict: {min(strict) / min(plain):.2f}", end="")
        print(f" ({strict[0] / plain[0]:.2f} the first time that the schemas are seen)")
