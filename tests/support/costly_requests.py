"""Requests that are built to cost the server as much as they can. Each gives a path and a body, from a server."""

import functools
import json
import random
import string

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT = f"{MESSAGES}/count_tokens"
TOO_LARGE, TOO_LONG, INVALID, SERVED = "request_too_large", "context_length_exceeded", "invalid_value", None
HI = {"role": "user", "content": "Hi"}
MEGABYTE = 10**6


def chat(**fields):
    return CHAT, {"model": "m", "messages": [HI], "max_tokens": 1, **fields}


def responses(**fields):
    return RESPONSES, {"model": "m", "input": "Hi", "max_output_tokens": 1, **fields}


def messages(path=MESSAGES, **fields):
    return path, {"model": "m", "messages": [HI], "max_tokens": 1, **fields}


def completions(**fields):
    return "/v1/completions", {"model": "m", "max_tokens": 1, **fields}


def saying(text):
    return [{"role": "user", "content": text}]


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def nested(schema, depth, wrap=lambda inner: {"type": "object", "properties": {"a": inner}}):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), schema)


def jumble(alphabet, length):
    return "".join(random.Random(length).choices(alphabet, k=length))


def runs(alphabet, length, word):
    """Long words, each of a few long runs, and no two alike."""
    chance = random.Random(length)
    text = "".join(chance.choice(alphabet) * chance.randint(30, 90) for _ in range(length // 60))
    return " ".join(text[start : start + word] for start in range(0, len(text), word))


def references(server, count):
    answer = f"<|channel|>final<|message|>{' '.join(map(str, range(2000)))}<|return|>"
    marker = server.script(first=answer, accepted=[5], step_seconds=0)
    stored = server.http.post(RESPONSES, json={"model": "m", "input": marker}).json()["output"][-1]
    return responses(input=[{"type": "item_reference", "id": stored["id"]}] * count)


def long_chain(server):
    """Each link is full of reasoning that the prompt leaves out."""
    items, last = [{"type": "reasoning", "text": "a"}] * 15_000, None
    for _ in range(8):
        last = send(
            server, *responses(input=[*items, HI | {"role": "assistant"}, HI], previous_response_id=last)
        ).json()["id"]
    return responses(previous_response_id=last)


def many_tools(count, **fields):
    named = [{"type": "function", "function": {"name": f"t{number}"}} for number in range(count)]
    return chat(tools=named, tool_choice={"type": "allowed_tools", "allowed_tools": {"tools": named}}, **fields)


def calls(count, name="f"):
    made = [{"id": "abcd-" * 20, "function": {"name": name, "arguments": "{}"}}] * count
    return {"role": "assistant", "tool_calls": made}


def properties(count):
    return {"type": "object", "properties": {f"p{number}": True for number in range(count)}}


def slow_schemas(count):
    """Each takes the checker of schemas a long time."""
    schemas = [{"type": "object", "$defs": {f"d{n}_{m}": {"not": {}} for m in range(count)}} for n in range(64)]
    return chat(tools=[tool(schema, f"t{n}", strict=True) for n, schema in enumerate(schemas)])


def at_every_limit():
    """The slowest text, schemas to print, schemas to check and values to mend, in a body near the largest."""
    merged = tool(nested(properties(4_000), 45, lambda inner: {"allOf": [inner]}))
    tools = [merged, *slow_schemas(399)[1]["tools"]]
    text = runs("-=*#", 1_900_000, 760)
    return chat(messages=saying(text), tools=tools, user=["\ud800"] * 300_000, padding="a" * 20 * MEGABYTE)


# The name, how it is built, and the code of the error that it gets. Those that are served are at or near a limit.
COSTLY = {
    "90 MB to a route that does not exist": (lambda _: ("/v1/nothing", b"[" + b"[]," * 30 * MEGABYTE + b"[]]"), 404),
    "one stored answer, referred to 40,000 times": (lambda server: references(server, 40_000), TOO_LARGE),
    "the same, 20,000 times": (lambda server: references(server, 20_000), TOO_LONG),
    "a description of 300,000 newlines, 45 deep": (
        lambda _: chat(tools=[tool(nested({"description": "\n" * 300_000}, 45))]),
        TOO_LARGE,
    ),
    "10 MB of punctuation": (lambda _: chat(messages=saying(jumble(string.punctuation, 10 * MEGABYTE))), TOO_LONG),
    "400,000 bad items in messages": (lambda _: chat(messages=[1] * 400_000), TOO_LARGE),
    "two million of them": (lambda _: chat(messages=[{}] * 2_000_000), TOO_LARGE),
    "390,000 bad calls": (lambda _: chat(messages=[{"role": "a", "tool_calls": [1] * 39_000}] * 10), INVALID),
    "390,000 bad token ids": (lambda _: chat(prompt_token_ids=["a"] * 390_000), INVALID),
    "allowed_tools that names 10,000": (lambda _: many_tools(10_000), TOO_LARGE),
    "the same, 5,000": (lambda _: many_tools(5_000), SERVED),
    "100,000 stop strings": (lambda _: chat(stop=[f"s{number}" for number in range(100_000)]), TOO_LARGE),
    "one stop string of 30 MB": (lambda _: messages(stop_sequences=["a" * 30 * MEGABYTE]), INVALID),
    "30 MB of metadata": (lambda _: responses(metadata={"a": "a" * 30 * MEGABYTE}), TOO_LARGE),
    "30 MB in a tool that is only echoed": (
        lambda _: responses(tools=[tool({}), {"type": "mcp", "note": "a" * 30 * MEGABYTE}]),
        TOO_LARGE,
    ),
    "a model's name of 30 MB, for every chunk": (lambda _: chat(model="a" * 30 * MEGABYTE, stream=True), TOO_LARGE),
    "30 MB of empty arrays": (lambda _: chat(user=[[]] * 10 * MEGABYTE), TOO_LARGE),
    "1 MB of arrays within arrays": (lambda _: chat(user=[[[[[[]]]]]] * 95_000), TOO_LARGE),
    "30 MB of empty strings": (lambda _: chat(user=[""] * 10 * MEGABYTE), TOO_LARGE),
    "30 MB of long numbers": (lambda _: chat(user=[10**4000] * 7_500), TOO_LARGE),
    "30 MB of escaped quotes and commas": (lambda _: chat(messages=saying('",' * 10 * MEGABYTE)), TOO_LONG),
    "30 MB of half characters": (lambda _: chat(messages=saying("\ud800" * 5 * MEGABYTE)), TOO_LONG),
    "30 MB of newlines as instructions": (lambda _: responses(instructions="\n" * 15 * MEGABYTE), TOO_LONG),
    "300,000 unknown fields": (lambda _: chat(**{f"f{number}": 1 for number in range(300_000)}), TOO_LARGE),
    "2 MB of random letters": (lambda _: chat(messages=saying(jumble(string.ascii_letters, 2 * MEGABYTE))), TOO_LONG),
    "2 MB of long runs": (lambda _: chat(messages=saying(runs("-=*#", 2 * MEGABYTE, 760))), SERVED),
    "2 MB of long runs of box characters": (lambda _: chat(messages=saying(runs("─═█", 670_000, 315))), SERVED),
    "counting 30 MB": (lambda _: messages(COUNT, messages=saying("a b " * 7_500_000)), TOO_LONG),
    "counting 2 MB of random letters": (
        lambda _: messages(COUNT, messages=saying(jumble(string.ascii_lowercase, 2 * MEGABYTE))),
        SERVED,
    ),
    "20,000 messages on chat": (lambda _: chat(messages=[{"role": "assistant", "content": [{}]}] * 19_990), TOO_LONG),
    "20,000 items on Responses": (lambda _: responses(input=[HI | {"role": "assistant"}] * 20_000), TOO_LONG),
    "59,000 blocks on Messages": (
        lambda _: messages(messages=saying([{"type": "tool_result", "tool_use_id": "a"}] * 59_000)),
        TOO_LONG,
    ),
    "390,000 parts of one message": (
        lambda _: chat(messages=[{"role": "assistant", "content": [1] * 390_000}]),
        TOO_LONG,
    ),
    "the same, beside a part with text": (lambda _: chat(messages=saying([{"text": "a"}, *[1] * 390_000])), TOO_LONG),
    "390,000 examples of one tool": (
        lambda _: messages(tools=[{"name": "f", "input_examples": [1] * 390_000}]),
        TOO_LONG,
    ),
    "29,000 past calls": (lambda _: chat(messages=[calls(29_000)]), TOO_LONG),
    "a past call's name of 30 MB, in 19,000 results": (
        lambda _: chat(
            messages=[calls(1, "f" * 29 * MEGABYTE), *[{"role": "tool", "content": "a"}] * 19_000],
        ),
        TOO_LONG,
    ),
    "390,000 texts under 95 levels of an unknown item": (
        lambda _: responses(input=[{"type": "new", "content": nested(["a"] * 390_000, 95, lambda inner: [inner])}]),
        TOO_LONG,
    ),
    "390,000 strings of half a character": (lambda _: chat(user=["\ud800"] * 390_000), SERVED),
    "20,000 changes of settings": (
        lambda _: responses(input=[{"type": "configuration_update", "text": {}}] * 20_000),
        SERVED,
    ),
    "a long chain of stored responses": (long_chain, SERVED),
    "128 choices with a large schema": (
        lambda _: chat(tools=[tool({"$defs": {"a": {"enum": list(range(300_000))}}})], tool_choice="required", n=128),
        SERVED,
    ),
    "390,000 properties": (lambda _: chat(tools=[tool(properties(390_000))]), TOO_LARGE),
    "100,000 properties under 45 allOf": (
        lambda _: chat(tools=[tool(nested(properties(100_000), 45, lambda inner: {"allOf": [inner]}))]),
        TOO_LARGE,
    ),
    "an enum of 100,000 under 45 anyOf": (
        lambda _: chat(tools=[tool(nested({"enum": list(range(100_000))}, 45, lambda one: {"anyOf": [one, {}]}))]),
        TOO_LARGE,
    ),
    "3,000 tools whose references multiply": (
        lambda _: chat(
            tools=[
                tool(
                    {"items": [{"$ref": "#/a"}] * 3, "a": {"items": [{"$ref": "#/b"}] * 2}, "b": properties(50)},
                    f"t{n}",
                )
                for n in range(3_000)
            ]
        ),
        TOO_LARGE,
    ),
    "a reference of 30 MB": (lambda _: chat(tools=[tool({"$ref": "#" + "/%41" * 7_500_000})]), TOO_LARGE),
    "a default of 30 MB": (lambda _: chat(tools=[tool(nested({"default": ['e-"' * 7_000_000]}, 1))]), TOO_LARGE),
    "64 strict schemas that are slow to check": (lambda _: slow_schemas(400), SERVED),
    "1,000 strict schemas with slow patterns": (
        lambda _: chat(
            tools=[
                tool({"$defs": {"a": {"pattern": f"{n}" + "[\0-\uffff]" * 300}}}, f"t{n}", strict=True)
                for n in range(1_000)
            ]
        ),
        SERVED,
    ),
    "10 MB of punctuation to complete": (lambda _: completions(prompt=jumble("!#$%&", 10 * MEGABYTE)), TOO_LONG),
    "two million bad prompts": (lambda _: completions(prompt=[None] * 2_000_000), TOO_LARGE),
    "390,000 bad tokens to complete": (lambda _: completions(prompt=[[None] * 390_000]), INVALID),
    "100,000 prompts": (lambda _: completions(prompt=["a"] * 100_000), TOO_LARGE),
    "100,000 stop strings on a completion": (lambda _: completions(prompt="a", stop=["a"] * 100_000), TOO_LARGE),
    "a full context of tokens to complete": (lambda _: completions(prompt=[64] * 130_000), SERVED),
    "15 choices of a full context": (lambda _: chat(messages=saying("a " * 130_000), n=15), SERVED),
    "128 choices of a full context": (lambda _: chat(messages=saying("a " * 130_000), n=128), TOO_LARGE),
    "the costliest of each kind, in one body": (lambda _: at_every_limit(), SERVED),
}


def send(server, path, body):
    raw = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return server.http.post(path, content=raw, headers={"content-type": "application/json"})


def outcome(response):
    """The code of one of our errors, SERVED, or else the status."""
    if response.status_code == 200:
        return SERVED
    error = response.json().get("error")
    return error["code"] if isinstance(error, dict) else response.status_code
