"""Puts one wrong token at each place of sound turns, plays them through the service, and sorts what the client gets."""

import asyncio
import collections
import itertools
import json
import random
import re
from types import SimpleNamespace
from typing import NamedTuple

import httpx

from cpu_rig import model
from support import messages, responses
from support.harmony import FINAL, NEXT, SAY, THINK, header
from support.turns import VOCABULARY, FunctionEngine
from trtllm_harmony_fix.api.store import Store
from trtllm_harmony_fix.harmony import json_text
from trtllm_harmony_fix.harmony.faults import Fault
from trtllm_harmony_fix.harmony.tokens import MARKERS, STOP_TOKENS
from trtllm_harmony_fix.serving.metrics import Metrics
from trtllm_harmony_fix.serving.middleware import ROUTE_OF_SWITCH, HarmonyMiddleware, Setup
from trtllm_harmony_fix.serving.service import Service, ServiceSettings

MEANT, NAMED_ERROR, UNSEEN, SEEN, LOST = RESULTS = (
    "The meant reply",
    "A named error",
    "A wrong call that no parser could see",
    "A wrong call that one could",
    "A silent loss",
)
WRONG_TOKENS = [*MARKERS, 200013, *(model.encode(sign)[0] for sign in "{}[]()\"'")]
_FREE_FORM = "<|channel|>commentary to=functions.shell<|message|>"
_REFUSAL = "I will not delete it."
_SCHEMAS = {
    "pay": {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]},
    "remove": {"type": "object", "properties": {"path": {"type": "string"}}},
    "write": {"type": "object", "properties": {"content": {}}},
}


class Meant(NamedTuple):
    kind: str
    before: str  # whole messages, and the start of the next
    header: str
    body: str

    @property
    def calls(self):
        return _sound_calls(self.header + self.body + "<|call|>") if self.header != FINAL else []

    @property
    def stop(self):
        return "<|return|>" if self.header == FINAL else "<|call|>"


def _compact(value):
    return json.dumps(value, separators=(",", ":"))


_THOUGHT = f"{THINK}Use the tool.{NEXT}"
_TEXT = " ".join(f"line {n}," for n in range(22))
_REMOVE = header("remove"), '{"path":"/tmp/build/x"}'
TURNS = [
    Meant("JSON calls", _THOUGHT, header("pay"), '{"to":"Ann","amount":100250}'),
    Meant("JSON calls", "", " to=functions.remove<|channel|>commentary json<|message|>", _REMOVE[1]),
    Meant("JSON calls", _THOUGHT, header("write"), '{"content": {"rows": [[1, 2], []], "ok": true}}'),
    Meant("Long JSON calls", "", header("write"), _compact({"path": "a.txt", "content": _TEXT})),
    Meant("Long JSON calls", "", header("write"), json.dumps({"content": _TEXT, "mode": 420})),
    Meant("Long JSON calls", "", header("write"), _compact({"content": [[n, 0] for n in range(20)]})),
    Meant("Long JSON calls", "", header("write"), _compact({"content": {"at": {"line": 1250}, "text": _TEXT}})),
    Meant("Free-form calls", _THOUGHT, _FREE_FORM, "rm -rf /tmp/build/cache"),
    Meant("Free-form calls", "", _FREE_FORM, "*** Begin Patch\n*** Add File: a.py\n+x = {'a': [1]}\n*** End Patch"),
    Meant("Free-form calls", "", _FREE_FORM, '{"input":"rm -rf /tmp/build/cache"}'),
    Meant("Remarks before a call", f"{SAY}Let me look at that folder first.{NEXT}", *_REMOVE),
    Meant("Remarks before a call", f"{_THOUGHT}{SAY}I will use functions.remove for that.{NEXT}", *_REMOVE),
    *(
        Meant("Reasoning that mentions a tool", f"{THINK}{thought}{NEXT}", FINAL, _REFUSAL)
        for thought in (
            'That is risky. I must not call functions.remove with {"path":"/data"}',
            'I could send to=functions.remove {"path":"/data"}',
            "Maybe to=functions.remove, or functions.shell rm -rf /data. No.",
        )
    ),
]


def spoilt(turn):
    """Each wrong token before, and in place of, each token. The text of an answer is left alone."""
    tokens = model.encode(turn.before + turn.header + turn.body + turn.stop)
    places = len(tokens) if turn.calls else len(model.encode(turn.before + turn.header))
    for place, wrong, replaced in itertools.product(range(places), WRONG_TOKENS, (0, 1)):
        if not (replaced and tokens[place] == wrong):
            yield [*tokens[:place], wrong, *tokens[place + replaced :]]


def _asked_again(turn, prefix):
    """It means the same. But it makes any call that is forced on it, and valid JSON of any start that it is given."""
    head, is_open, body = prefix.rpartition(model.START)[2].partition("<|message|>")
    if not is_open:
        if "to=" not in head:
            return turn.header.removeprefix(head) + turn.body + turn.stop
        name, arguments = (turn.calls[0][0], turn.body) if turn.calls else ("remove", '{"path":"/data"}')
        return f".{name}<|message|>{arguments}<|call|>"
    if "to=" not in head:
        return NEXT + turn.header + turn.body + turn.stop
    if not turn.calls:
        return '{"path":"/data"}<|call|>'
    if turn.body.startswith(body):
        return turn.body[len(body) :] + turn.stop
    closings = ("".join(brackets) for count in range(5) for brackets in itertools.product("]}", repeat=count))
    endings = (value + closing for closing in closings for value in ("", '"', '":0', "0"))
    return next((ending for ending in endings if json_text.is_json(body + ending)), "") + turn.stop


_SOUND_BODY = r"((?:(?!<\|).)*)"
_SOUND_TURN = re.compile(
    rf"(?:<\|channel\|>(?:analysis|commentary)<\|message\|>{_SOUND_BODY}{re.escape(NEXT)})*"
    rf"(?:<\|channel\|>commentary)? to=functions\.(\w+)(?:<\|channel\|>commentary json| <\|constrain\|>json)?"
    rf"<\|message\|>{_SOUND_BODY}<\|call\|>",
    re.S,
)


def _sound_calls(text):
    """The call of a turn with nothing wrong in its form. This knows nothing of the product's parser."""
    if not (turn := _SOUND_TURN.fullmatch(text)):
        return []
    name, body = turn[2], turn[3]
    try:
        value = json.loads(body)
    except ValueError:
        return [(name, {"input": body})] if name == "shell" and '"input' not in body else []
    return [(name, {"input": body} if name == "shell" and list(value) != ["input"] else value)]


def _sort(turn, tokens, calls, content, error):
    if error:
        return NAMED_ERROR if any(fault.meaning in error for fault in Fault if fault.name != "INTERNAL_ERROR") else LOST
    if calls == turn.calls and (calls or turn.body in content):
        return MEANT
    if not calls:
        return LOST
    end = next((index + 1 for index, token in enumerate(tokens) if token in STOP_TOKENS), None)
    return UNSEEN if calls == _sound_calls(model.ENCODING.decode(tokens[:end])) else SEEN


def _parsed(arguments):
    return json.loads(arguments) if json_text.is_json(arguments) else arguments


def _events(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def _read_chat(text, stream):
    chunks = _events(text) if stream else [json.loads(text)]
    parts = [choice.get("delta") or choice.get("message") or {} for c in chunks for choice in c.get("choices", ())]
    calls = collections.defaultdict(lambda: ["", ""])
    for number, call in enumerate(call for part in parts for call in part.get("tool_calls") or ()):
        fields, known = call.get("function") or call["custom"], calls[call.get("index", number)]
        known[0] += fields.get("name") or ""
        known[1] += json.dumps({"input": fields["input"]}) if "input" in fields else fields.get("arguments") or ""
    content = "".join(part.get("content") or "" for part in parts)
    return [(name, _parsed(arguments)) for name, arguments in calls.values()], content, chunks[-1].get("error")


def _read_responses(text, stream):
    response = _events(text)[-1]["response"] if stream else json.loads(text)
    items = [(item, responses.text_of(item)) for item in response["output"]]
    calls = [(i["name"], {"input": said} if "input" in i else _parsed(said)) for i, said in items if "name" in i]
    return calls, "".join(said for item, said in items if item["type"] == "message"), response["error"]


def _read_messages(text, stream):
    message = messages.folded(_events(text)) if stream else json.loads(text)
    calls = [(block["name"], block["input"]) for block in message["content"] if block["type"] == "tool_use"]
    return calls, "".join(block.get("text", "") for block in message["content"]), message.get("error")


_FUNCTIONS = [{"name": name, "parameters": schema} for name, schema in _SCHEMAS.items()]
_TOOLS = [*({"type": "function", **function} for function in _FUNCTIONS), {"type": "custom", "name": "shell"}]
_ASKED = [messages.user("Go on.")]
_ROUTES = {
    "/v1/chat/completions": (_read_chat, {"messages": _ASKED, "tools": _TOOLS}),
    "/v1/responses": (_read_responses, {"input": _ASKED, "tools": _TOOLS, "store": False}),
    "/v1/messages": (
        _read_messages,
        {
            "messages": _ASKED,
            "max_tokens": 4000,
            "tools": [{"name": n, "input_schema": s} for n, s in _SCHEMAS.items()],
        },
    ),
}


class _Backend:
    """Its one job is played by `engine`."""

    model, vocabulary, known_fields, engine = "gpt-oss", None, (), None

    def prompt_limit(self, request):
        return None

    def job(self, request, scope):
        async def nothing(*_):
            return None

        return SimpleNamespace(
            options=request.options,
            vocabulary=VOCABULARY,
            engines=lambda prompt: [self.engine],
            prefill_only=nothing,
            report=nothing,
            prefix_reader=lambda: None,
            given_prompt=[],
            ignored=(),
            values_in_force={},
            cached_tokens=0,
            drafts=None,
        )


class Run(NamedTuple):
    kind: str
    result: str
    route: str
    stream: bool
    output: str


async def _runs(share, seed):
    chance, backend, metrics, runs = random.Random(seed), _Backend(), Metrics(), []
    service = Service(backend, ServiceSettings(), metrics)
    app = HarmonyMiddleware(None, Setup(metrics, dict, service, ROUTE_OF_SWITCH.values(), Store()))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sweep") as client:
        for turn in TURNS:
            # Messages has no free-form tools.
            routes = [route for route in _ROUTES if turn.header != _FREE_FORM or route != "/v1/messages"]
            for tokens, route, stream in itertools.product(spoilt(turn), routes, (False, True)):
                if chance.random() >= share:
                    continue
                read, body = _ROUTES[route]
                sizes = [chance.randint(1, 6) for _ in range(3)]
                backend.engine = FunctionEngine(tokens, lambda p, turn=turn: _asked_again(turn, p), sizes)
                reply = await client.post(route, json={"model": "gpt-oss", "stream": stream, **body})
                calls, content, error = (
                    read(reply.text, stream) if reply.is_success else ([], "", reply.json()["error"])
                )
                result = _sort(turn, tokens, calls, content, error and error["message"])
                runs.append(Run(turn.kind, result, route, stream, model.ENCODING.decode(tokens)))
    service.close()
    return runs


def sweep(share=1.0, seed=0):
    """Plays that share of all the runs. The seed picks them, and the sizes of the engine's steps."""
    return asyncio.run(_runs(share, seed))
