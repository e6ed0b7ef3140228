"""The grammars that reach the engine, as the real xgrammar reads them."""

import json

import pytest

from support import hosts
from support.grammars import AWKWARD, NEEDS_XGRAMMAR, NUMBER, allows, holding
from support.harmony import FINAL, ROME, SOUND_CALL, THOUGHT, TOOLS, WANTS_ROME, header, json_schema

pytestmark = NEEDS_XGRAMMAR
CHAT, RESPONSES, MESSAGES = ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
COMPLETIONS = "/v1/completions"
SCORE = holding(NUMBER | {"minimum": 0})
HALF, BELOW = '{"v": 0.5}', '{"v": -0.5}'


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def engine(request):
    """With the recommended recipe's options, and Eagle3."""
    options = (hosts.TESTS.parent / "recipes/gpt-oss-120b/options.yml").read_text()
    with hosts.serve(request.param, yaml=options) as server:
        yield server


def send(server, route, marker, **fields):
    said = {"messages": [{"role": "user", "content": marker}], "max_tokens": 200}
    body = {RESPONSES: {"input": marker}, COMPLETIONS: {"prompt": marker, "max_tokens": 20}}.get(route, said)
    return server.http.post(route, json={"model": "m"} | body | fields)


def in_order(server, marker, count):
    hosts.eventually(lambda: len(server.engine_requests(marker)) == count)
    return sorted(server.engine_requests(marker), key=lambda request: request["received_at"])


def loosely(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


def test_awkward_values_arrive_unchanged(engine, stream):
    for schema, value in AWKWARD:
        marker = engine.script(answer=(text := json.dumps({"v": value}, ensure_ascii=False)))
        assert engine.chat(marker, response_format=loosely(holding(schema)), stream=stream).content == text
        (request,) = in_order(engine, marker, 1)
        assert "grammar" in request["applied"] and allows(request["grammar"], THOUGHT + FINAL + text)


def test_every_route_and_spelling_sends_one_outline(engine):
    grammars = set()
    for route, fields in [
        (CHAT, {"response_format": loosely(SCORE)}),
        (CHAT, {"response_format": {"type": "json", "schema": SCORE}}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": SCORE}}),
        (CHAT, {"guided_json": json.dumps(SCORE)}),
        (CHAT, {"format": SCORE}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCORE}}}),
        (RESPONSES, {"structured_outputs": {"json": SCORE}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCORE}}}),
    ]:
        marker = engine.script(answer=HALF)
        assert json.dumps(HALF) in send(engine, route, marker, **fields).text
        grammars.add(in_order(engine, marker, 1)[0]["grammar"])
    assert len(grammars) == 1


def test_the_grammar_starts_after_any_final_header(engine):
    marker = engine.script(answer=ROME)
    assert engine.chat(marker, response_format=json_schema()).content == ROME
    grammar = in_order(engine, marker, 1)[0]["grammar"]
    for before in (THOUGHT + FINAL, THOUGHT + "<|channel|>final <|constrain|>json<|message|>", FINAL):
        assert allows(grammar, before + ROME)
        assert not any(allows(grammar, before + wrong, then_stops=False) for wrong in ("junk", '{"town'))
    assert allows(grammar, SOUND_CALL, then_stops=False)


def test_what_the_outline_leaves_out_is_enforced_without_strict(engine):
    marker = engine.script(first=f"{THOUGHT}{FINAL}{BELOW}<|return|>", answer=HALF)
    assert engine.chat(marker, response_format=loosely(SCORE)).content == HALF
    again = in_order(engine, marker, 2)[1]["grammar"]
    assert allows(again, HALF) and not allows(again, "junk", then_stops=False)
    for stream in (False, True):
        response = send(engine, CHAT, engine.script(answer=BELOW), response_format=loosely(SCORE), stream=stream)
        assert '"code":"invalid_answer"' in response.text


def test_a_call_that_is_written_again_gets_the_outline(engine):
    marker = engine.script(first=SOUND_CALL.replace("Rome", 'Ro"me'), **WANTS_ROME)
    assert engine.chat(marker, tools=TOOLS).calls == [["get_weather", ROME]]
    first, again = in_order(engine, marker, 2)
    assert first["grammar"] is None and again["prefix"].endswith(header())
    assert allows(again["grammar"], ROME + "<|call|>") and not allows(again["grammar"], ROME)
    assert not allows(again["grammar"], '{"city":null', then_stops=False)


@pytest.mark.parametrize("route", [*ROUTES, COMPLETIONS])
def test_a_grammar_that_does_not_parse_never_reaches_the_engine(engine, route):
    for given in [
        {"type": "regex", "regex": "(yes|no"},
        {"type": "regex"},
        {"type": "ebnf", "ebnf": "root ::= missing"},
        {"type": "structural_tag", "format": {"type": "regex", "pattern": "(yes|no"}},
        {"type": "structural_tag"},
    ]:
        response = send(engine, route, marker := engine.script(), response_format=given)
        assert response.status_code == 400, given
        assert engine.engine_requests(marker) == []
    sound = {"type": "regex", "regex": "yes|no"}
    assert send(engine, route, engine.script(answer="yes"), response_format=sound).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_with_llguidance_json_is_checked_and_has_no_grammar(host):
    with hosts.serve(host, yaml="guided_decoding_backend: llguidance\n") as server:
        marker = server.script(first=f"{THOUGHT}{FINAL}{BELOW}<|return|>", answer=HALF)
        assert server.chat(marker, response_format=loosely(SCORE)).content == HALF
        call = server.script(first=SOUND_CALL.replace("Rome", 'Ro"me'), **WANTS_ROME)
        assert server.chat(call, tools=TOOLS).calls == [["get_weather", ROME]]
        requests = in_order(server, marker, 2) + in_order(server, call, 2)
        assert not any("grammar" in request["applied"] for request in requests)
        assert "needs xgrammar" in send(server, CHAT, "Hi", guided_regex="yes|no").json()["error"]["message"]
