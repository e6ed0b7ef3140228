import asyncio
import datetime
import json
import threading
from types import SimpleNamespace

import pytest

from support.costly_requests import HI, calls, chat, messages, responses, tool
from support.turns import VOCABULARY
from trtllm_harmony_fix.api import limits
from trtllm_harmony_fix.api.body import load_json, parse_object
from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.api.errors import BadRequest
from trtllm_harmony_fix.api.messages_request import parse_messages
from trtllm_harmony_fix.api.responses_request import parse_responses
from trtllm_harmony_fix.harmony.prompt import prompt_parts
from trtllm_harmony_fix.serving import asgi
from trtllm_harmony_fix.serving.metrics import Metrics
from trtllm_harmony_fix.serving.middleware import HarmonyMiddleware, Setup
from trtllm_harmony_fix.serving.service import Service, ServiceSettings

PARSERS = {
    asgi.CHAT: parse_chat,
    asgi.MESSAGES: parse_messages,
    asgi.RESPONSES: lambda body, model: parse_responses(body, model, None),
}
FS = {"type": "namespace", "name": "fs", "tools": [{"type": "function", "name": "delete"}]}


def parse(path, body):
    return PARSERS[path](parse_object(json.dumps(body).encode()), "m").request


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("before", ["", '"', "\\", '\\"', "\u5c22"])
def test_only_what_is_outside_strings_counts_as_values(before, encoding):
    def encoded(value):
        return json.dumps([before, value], ensure_ascii=False).encode(encoding)

    text = before + "[{," * 4 * limits.MAX_VALUES
    assert load_json(encoded(text)) == [before, text]
    with pytest.raises(BadRequest, match="more than 400000 values"):
        load_json(encoded([10**10] * limits.MAX_VALUES))


def test_half_a_character_is_replaced_whether_escaped_or_not():
    assert parse_object(b'{"a": "\\ud83d.", "b": "\xed\xa0\xbd."}') == dict.fromkeys("ab", "\ufffd.")


@pytest.mark.parametrize("name", ["a\nb", "a\r", "\u2028a", "a" * 513])
def test_a_tools_name_is_one_short_line(name):
    in_namespace = FS | {"name": name[:256], "tools": [{"type": "function", "name": "a" * 256}]}
    for request in (chat(tools=[tool({}, name)]), messages(tools=[{"name": name}]), responses(tools=[in_namespace])):
        with pytest.raises(BadRequest, match=r"name` must be one line"):
            parse(*request)


def test_a_past_calls_name_is_shown_as_one():
    request = parse(*chat(messages=[HI, calls(1, "a\nb"), {"role": "tool", "content": "Done"}]))
    parts = prompt_parts(request.conversation, "low", datetime.date(2030, 1, 1))
    assert "commentary to=functions.a b " in parts and "functions.a b to=assistant" in parts


@pytest.mark.parametrize("order", [1, -1])
def test_two_tools_never_share_the_name_that_the_model_sees(order):
    with pytest.raises(BadRequest, match="'fs__delete', and so would another"):
        parse(*responses(tools=[FS, {"type": "function", "name": "fs__delete"}][::order]))
    assert list(parse(*responses(tools=[FS, FS])).options.tools.tools) == ["fs__delete"]


def test_what_real_clients_send_is_far_from_the_limits():
    fields = {f"p{n}": {"type": "string", "description": "A line.\n" * 3} for n in range(12)}
    tools = [tool({"properties": {"a": {"properties": fields}}}, f"t{n}") for n in range(1000)]
    metadata = {f"key{n}": "v" * 512 for n in range(16)}  # the most that OpenAI takes
    request = parse(*responses(tools=tools, metadata=metadata, stop=["\nUser:"] * 100, input=[HI] * 10_000))
    assert len(prompt_parts(request.conversation, "low", datetime.date(2030, 1, 1))) > 50_000


@pytest.mark.parametrize("chunks", [1, 3, 40])
def test_a_body_that_was_peeked_at_reaches_the_route_whole(chunks):
    async def peek():
        sent = [{"type": "http.request", "body": b"a" * 2**20, "more_body": left > 0} for left in range(chunks)]

        async def receive():
            return sent.pop()

        raw, again = await asgi.peek_body(receive)
        unread, parts = len(sent), [await again()]
        while parts[-1]["more_body"]:
            parts.append(await again())
        return raw, unread, b"".join(part["body"] for part in parts)

    raw, unread, whole = asyncio.run(peek())
    assert len(whole) == chunks << 20 and (raw, unread) == ((None, 7) if chunks == 40 else (whole, 0))


def test_a_count_stops_when_its_client_has_gone():
    encoded, may_go_on = [], threading.Event()
    vocabulary = SimpleNamespace(encode=lambda text: encoded.append(text) or VOCABULARY.encode(text))
    backend = SimpleNamespace(model="m", known_fields=(), vocabulary=vocabulary, prompt_limit=lambda _: None)
    service = Service(backend, ServiceSettings(), Metrics())
    service._thread.submit(may_go_on.wait)  # another request is being read

    async def ask_and_leave():
        body = json.dumps(messages(system="a " * 9000)[1]).encode()
        sent = [{"type": "http.disconnect"}, {"type": "http.request", "body": body}]

        async def receive():
            return sent.pop()

        app = HarmonyMiddleware(None, Setup(Metrics(), dict, service, [asgi.MESSAGES]))
        scope = {"type": "http", "method": "POST", "path": f"{asgi.MESSAGES}/count_tokens", "headers": []}
        await asyncio.wait_for(app(scope, receive, None), 10)

    try:
        asyncio.run(ask_and_leave())
    finally:
        may_go_on.set()
        service._thread.submit(int).result()
        service.close()
    assert not encoded
