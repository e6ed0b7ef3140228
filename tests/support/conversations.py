"""A client that holds a whole conversation, on any route, and sends its reasoning back or does not."""

import json

from support import hosts
from support.harmony import CITY, TOOLS
from trtllm_harmony_fix.check.client import Client
from trtllm_harmony_fix.check.messages_replies import read_messages
from trtllm_harmony_fix.check.replies import read_chat
from trtllm_harmony_fix.check.responses_replies import read_responses

LIKE_A_RECIPE = "enable_chunked_prefill: true\nkv_cache_config:\n  enable_block_reuse: true\n"


class Chat:
    path, read, history_field = "/v1/chat/completions", staticmethod(read_chat), "messages"

    def __init__(self, server, *, returns_reasoning=False, key=None, **fields):
        self.client, self.returns_reasoning = Client(server.url, key, timeout=120), returns_reasoning
        self.fields, self.history = {"model": "m", **self.own_fields(), **fields}, []

    def own_fields(self):
        return {"tools": TOOLS}

    def body(self):
        return self.fields | {self.history_field: self.history}

    def step(self, result=lambda call: "Sunny."):
        """One request. Its reply, and a result for each call, join the history."""
        return self._take(self.read(self.client.post(self.path, self.body())), result)

    def until_full(self, result):
        """Steps until a reply is cut, or the server says that the prompt is too long."""
        while True:
            reply = self.read(self.client.post(self.path, self.body()))
            if "context_length_exceeded" in (reply.error or "") or not self._take(reply, result).calls:
                return

    def _take(self, reply, result):
        assert (reply.error, reply.breaches) == (None, [])
        reasoning = reply.reasoning if self.returns_reasoning else ""
        self.history += self.messages(reasoning, reply.content, [(call, result(call)) for call in reply.calls])
        return reply

    def say(self, text, **options):
        """The replies, up to the answer."""
        self.history.append({"role": "user", "content": text})
        replies = [self.step(**options)]
        while replies[-1].calls:
            replies.append(self.step(**options))
        return replies

    def messages(self, reasoning, text, calls):
        made = [
            {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": _spaced(call)}}
            for call, _ in calls
        ]
        more = ({"reasoning": reasoning} if reasoning else {}) | ({"tool_calls": made} if made else {})
        yield {"role": "assistant", "content": text, **more}
        yield from ({"role": "tool", "tool_call_id": call["id"], "content": result} for call, result in calls)


class Responses(Chat):
    path, read, history_field = "/v1/responses", staticmethod(read_responses), "input"

    def own_fields(self):
        return {"tools": [{"type": "function", **tool["function"]} for tool in TOOLS], "store": False}

    def messages(self, reasoning, text, calls):
        if reasoning:
            yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}
        if text:
            yield {"role": "assistant", "content": text}
        for call, _ in calls:
            yield {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": _spaced(call)}
        yield from ({"type": "function_call_output", "call_id": call["id"], "output": result} for call, result in calls)


class Messages(Chat):
    path, read = "/v1/messages", staticmethod(read_messages)

    def own_fields(self):
        thinking = {"thinking": {"type": "adaptive"}} if self.returns_reasoning else {}
        return {"tools": [{"name": "get_weather", "input_schema": CITY}], "max_tokens": 9000, **thinking}

    def messages(self, reasoning, text, calls):
        blocks = [{"type": "thinking", "thinking": reasoning, "signature": ""}] if reasoning else []
        blocks += [{"type": "text", "text": text}] if text else []
        for call, _ in calls:
            given = json.loads(call["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": call["name"], "input": given})
        yield {"role": "assistant", "content": blocks}
        if results := [{"type": "tool_result", "tool_use_id": call["id"], "content": text} for call, text in calls]:
            yield {"role": "user", "content": results}


def _spaced(call):
    """As LangChain and others do, who parse the arguments and write them again."""
    return json.dumps(json.loads(call["arguments"]))


def loop_script(server, steps, *, words=8, **more):
    """That many calls, each after reasoning of its own, and then an answer."""
    turns = [
        {"reasoning": plan(step, words), "call": {"name": "get_weather", "arguments": {"city": f"City {step}"}}, **more}
        for step in range(steps)
    ]
    return server.script(turns=[*turns, {"reasoning": "That is all.", "answer": "It is sunny.", **more}])


def plan(step, words=8):
    return f"This is the plan for step {step}: " + " ".join(str(step * 1000 + word) for word in range(words))


def tokens_waited_for(request):
    return len(request["prompt_tokens"]) - request["cached_tokens"]


def wait_until_read_ahead(server, marker):
    """As a person who reads the answer does. Gives the slices."""

    def slices_if_whole():
        slices = server.read_ahead_requests(marker)
        return slices and slices[-1]["prompt"].endswith("<|start|>user<|message|>") and slices

    return hosts.eventually(slices_if_whole)
