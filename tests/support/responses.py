"""Talks to /v1/responses, and holds every reply to the `openai` package's own types."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.harmony import TOOLS

EVENT = TypeAdapter(ResponseStreamEvent)
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
_WHOLE = {"reasoning": "text", "message": "text", "function_call": "arguments", "custom_tool_call": "input"}


def post(server, input, **fields):
    return server.http.post("/v1/responses", json={"model": "gpt-oss", "input": input, **fields})


def respond(server, input, **fields):
    """The final response, after checking that a stream's events add up to it."""
    reply = post(server, input, **fields)
    assert reply.status_code == 200, reply.text
    response = checked_events(reply.text)[-1]["response"] if fields.get("stream") else reply.json()
    Response.model_validate(response)
    return response


def checked_events(text):
    frames = [frame.split("\n") for frame in text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    for number, ((name, _), event) in enumerate(zip(frames, events, strict=True)):
        assert (name, event["sequence_number"]) == (f"event: {EVENT.validate_python(event).type}", number)
    final = events[-1]["response"]
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{final['status']}"
    assert {event["response"]["id"] for event in events if "response" in event} == {final["id"]}
    indexes = [event["output_index"] for event in events if "output_index" in event]
    assert indexes == sorted(indexes) and set(indexes) == set(range(len(final["output"])))
    for index, item in enumerate(final["output"]):
        added, *middle, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        if (key := _WHOLE.get(item["type"])) and item.get("content") != []:
            (whole,) = [event[key] for event in middle if key in event]
            assert "".join(event.get("delta", "") for event in middle) == whole == text_of(item)
            assert {event["item_id"] for event in middle} == {item["id"]}
    return events


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def outline(response):
    return [(item.get("name", item["type"]), text_of(item)) for item in response["output"]]
