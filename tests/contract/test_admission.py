"""A request's field is honoured, or answered for."""

import array
import base64
import json

import msgspec
import pytest

from support import hosts
from support.harmony import FINAL, THOUGHT, TOOLS

CHAT, RESPONSES, MESSAGES = ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
COMPLETIONS = "/v1/completions"
HEADER = "x-trtllm-harmony-ignored"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
PREFERENCES = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 0, "min_tokens": 3, **PENALTIES}
GRAMMARS = [
    {"guided_regex": "yes|no"},
    {"guided_choice": ["yes", "no"]},
    {"guided_grammar": 'root ::= "yes"'},
    {"grammar": 'root ::= "yes"'},
    {"regex": "yes|no"},
    {"ebnf": 'root ::= "yes"'},
    {"nvext": {"guided_choice": ["yes", "no"]}},
    {"response_format": {"type": "regex", "regex": "yes|no"}},
    {"structured_outputs": {"regex": "yes|no"}},
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"structured_outputs": {"grammar": 'root ::= "yes"'}},
]


def send(server, route, marker="Hi", **fields):
    said = {"messages": [{"role": "user", "content": marker}], "max_tokens": 200}
    body = {RESPONSES: {"input": marker}, COMPLETIONS: {"prompt": marker, "max_tokens": 20}}.get(route, said)
    return server.http.post(route, json={"model": "m"} | body | fields)


def assert_refused(server, route, fields):
    response = send(server, route, marker := server.script(), **fields)
    assert response.status_code == 400, (fields, response.text)
    error = response.json()["error"]
    assert error["code"] == "unsupported_parameter" and f"`{next(iter(fields))}" in error["message"], fields
    assert server.engine_requests(marker) == []


def ignored(response):
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get(HEADER, "").split(",")))


@pytest.fixture(scope="module", params=hosts.ALL_HOSTS)
def plain(request):
    """Without speculation, and with a grammar backend."""
    with hosts.serve(request.param, speculation=False, yaml="guided_decoding_backend: xgrammar\n") as server:
        server.host = request.param
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_a_constraint_that_cannot_be_honoured_is_refused(server, route):
    lora = {"lora_name": "mine", "lora_int_id": 1, "lora_path": "/"}
    roles = [{"disaggregated_params": {"request_type": role}} for role in ("context_only", "generation_only")]
    others = [{"logit_bias": {"5": 1}}, {"logprobs": True}, {"top_logprobs": 2}, {"n_probs": 2}, {"background": True}]
    for fields in [*GRAMMARS, *roles, *others, {"lora_request": lora}, {"bad_words": ["no"]}]:
        assert_refused(server, route, fields)


def test_so_are_the_dialects_own_spellings(server):
    assert_refused(server, CHAT, {"response_format": {"type": "regex", "regex": "yes|no"}})
    assert_refused(server, RESPONSES, {"text": {"format": {"type": "regex", "regex": "yes|no"}}})
    assert_refused(server, RESPONSES, {"include": ["message.output_text.logprobs"]})


@pytest.mark.parametrize("route", ROUTES)
def test_a_neutral_value_is_absent(plain, route):
    neutral = {"logit_bias": {}, "logprobs": False, "top_logprobs": 0, "background": False, "guided_choice": []}
    neutral |= {"structured_outputs": {}, "grammar": "", "disaggregated_params": {}, "format": "yaml", "seed": -1}
    neutral |= {"response_format": {"type": "text"}, "nvext": {}}
    neutral |= {"temperature": 1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "repetition_penalty": 1.0}
    assert ignored(send(plain, route, ignore_eos=False, min_tokens=0, **neutral)) == set()


@pytest.mark.parametrize("route", [*ROUTES, COMPLETIONS])
def test_a_bias_reaches_only_an_engine_that_survives_it(plain, route):
    assert send(plain, route, logit_bias={}).status_code == 200
    if plain.host in ("C", "D"):
        assert send(plain, route, logit_bias={"5": 1}).status_code == 200
    else:
        assert_refused(plain, route, {"logit_bias": {"5": 1}})
    assert plain.chat("Hi").content == "Done."


def test_nothing_that_would_stop_the_engine_gets_through_upstreams_routes(server):
    role = {"disaggregated_params": {"request_type": "context_only"}}
    for fields in ({"logit_bias": {"5": 1}}, role, {"return_context_logits": True}, {"logprobs": 0}):
        assert_refused(server, COMPLETIONS, fields)
    body = json.dumps({"model": "m", "prompt": "Hi"} | role)
    for raw in (body.replace("disag", "\\u0064isag").encode(), body.encode("utf-16")):
        response = server.http.post(COMPLETIONS, content=raw, headers={"content-type": "application/json"})
        assert response.json()["error"]["code"] == "unsupported_parameter"
    assert send(server, COMPLETIONS).status_code == 200


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_the_guard_reads_msgpack(server, route):
    def error_of(**fields):
        headers = {"content-type": "application/json", "x-trtllm-msgpack": "1"}
        raw = msgspec.msgpack.encode({"model": "m", "messages": [], **fields})
        return server.http.post(route, content=raw, headers=headers).json()["error"]["code"]

    assert error_of(tools=TOOLS) == "speculation_fix_missing"
    assert error_of(logit_bias={"5": 1}) == "unsupported_parameter"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"json_schema": SCHEMA},
        {"format": SCHEMA},
        {"nvext": {"guided_json": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA, "strict": True}}},
        {"structured_outputs": {"json": SCHEMA}},
    ],
)
def test_a_schema_in_another_servers_spelling_is_a_response_format(server, route, fields):
    marker = server.script(first=f"{THOUGHT}<|end|><|start|>assistant{FINAL}Prose.<|return|>", answer='{"city":"Rome"}')
    response = send(server, route, marker, **fields)
    assert response.status_code == 200 and "Prose." not in response.text and "Rome" in response.text
    assert "# Response Formats" in server.engine_requests(marker)[0]["prompt"]


def test_two_formats_are_one_too_many(server):
    assert ignored(send(server, CHAT, response_format={"type": "json_object"}, json_schema=SCHEMA)) == set()
    error = send(server, CHAT, guided_json=SCHEMA, guided_regex="a").json()["error"]
    assert "`guided_regex` cannot be given with `guided_json`" in error["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_grammar_goes_to_the_backend(plain, route):
    for fields in GRAMMARS:
        marker = plain.script(answer="yes")
        assert send(plain, route, marker, **fields).status_code == 200
        (entry,) = plain.engine_requests(marker)
        assert "grammar" in entry["applied"] and (plain.host == "A" or "yes" in entry["grammar"])


@pytest.mark.parametrize("first", ["<|channel|>commentary<|message|>Maybe.<|return|>", FINAL + "y" + "!" * 40])
def test_an_answer_that_escapes_its_grammar_is_an_error(plain, first):
    if plain.host == "A":
        pytest.skip("its grammar starts at the first token")
    reply = plain.chat(plain.script(first=first), guided_choice=["yes", "no"])
    is_held = plain.host == "real" and first.startswith(FINAL)  # the stand-in has no grammar to forbid the `!`
    assert (reply.status, reply.content) == ((200, "yes") if is_held else (500, ""))


@hosts.NEEDS_SOURCE
def test_real_xgrammar_reads_our_choices():
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string as accepts

    from trtllm_harmony_fix.api.constraints import formats_in

    choices = ['say "hi"', "a\\b|c", "línea\nnueva 🙂", ""]
    grammar = xgrammar.Grammar.from_ebnf(formats_in({"guided_choice": choices})["guided_choice"]["ebnf"])
    assert all(accepts(grammar, choice) for choice in choices) and not accepts(grammar, "c")


def assert_header_is_true(server, route, stream):
    response = send(server, route, marker := server.script(), stream=stream, **PREFERENCES)
    names, (entry,) = ignored(response), server.engine_requests(marker)
    misread = {"min_tokens"} if server.host == "real" else set()  # 1.3.0rc3 counts the prompt towards it
    assert names == set(PREFERENCES) - set(entry["applied"]) | misread
    assert all(entry[name] == value for name, value in PREFERENCES.items() if name not in names)
    assert not any(entry[name] == value for name, value in PREFERENCES.items() if name in names)


@pytest.mark.parametrize("route", ROUTES)
def test_the_header_names_what_speculation_did_not_apply(server, route, stream):
    assert_header_is_true(server, route, stream)


@pytest.mark.parametrize("route", ROUTES)
def test_the_header_names_what_the_plain_sampler_did_not_apply(plain, route, stream):
    assert_header_is_true(plain, route, stream)


def test_speculation_samples_where_that_is_sound_and_the_echo_is_true(server):
    samples = server.host not in ("A", "real")  # theirs would freeze its seed in a CUDA graph
    response = send(server, RESPONSES, temperature=0.7, top_p=0.5)
    assert ignored(response) == (set() if samples else {"temperature", "top_p"})
    assert (response.json()["temperature"], response.json()["top_p"]) == ((0.7, 0.5) if samples else (0, 1))
    assert ignored(send(server, CHAT, temperature=0)) == set()
    assert ("likeliest word" in server.log()) != samples


@pytest.mark.slow
@pytest.mark.parametrize(("host", "allowed"), [("B", False), pytest.param("real", True, marks=hosts.NEEDS_SOURCE)])
def test_the_users_own_word_on_sampling_wins(host, allowed):
    yaml = "speculative_config:\n  decoding_type: Eagle\n  max_draft_len: 3\n"
    yaml += f"  speculative_model_dir: {hosts.TESTS / 'rig' / 'model'}\n  allow_advanced_sampling: {allowed}\n"
    with hosts.serve(host, speculation=False, yaml=yaml) as server:
        assert ignored(send(server, CHAT, temperature=0.7)) == (set() if allowed else {"temperature"})


def test_truncation_is_said_not_to_be_done(server):
    assert send(server, RESPONSES, truncation="auto").status_code == 200
    for fields, is_named in (({"truncation": "auto"}, True), ({"truncation": "disabled"}, False)):
        error = send(server, RESPONSES, "word " * 9000, **fields).json()["error"]
        assert (
            error["code"] == "context_length_exceeded" and ("`truncation` is not done" in error["message"]) == is_named
        )


@pytest.mark.parametrize(
    "fault",
    ["SM version 121 is not supported", "FP4 is not supported", "top_k sampling kernel does not support sm_121"],
)
def test_the_engines_own_fault_is_a_logged_500(server, fault):
    response = send(server, CHAT, server.script(refuse=fault))
    assert (response.status_code, response.json()["error"]["code"]) == (500, "engine_error") and fault in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("host", ["B", "D", hosts.REAL])
def test_upstreams_own_responses_never_fails_the_other_requests(host):
    with hosts.serve(host, "--harmony-skip", "responses") as server:
        response = send(server, RESPONSES, marker := server.script())
        assert (response.status_code, len(server.engine_requests(marker))) == ((200, 1) if host == "D" else (400, 0))


@pytest.mark.slow
def test_a_handover_may_bring_its_tokens_in_base64():
    with hosts.serve("D", yaml="cache_transceiver_config: {backend: DEFAULT}\n") as server:
        server.chat(marker := server.script())
        tokens = server.engine_requests(marker)[0]["prompt_tokens"]
        role = {"disaggregated_params": {"request_type": "generation_only"}}
        packed = base64.b64encode(array.array("i", tokens)).decode()
        assert server.chat("", prompt_token_ids_b64=packed, **role).content == "Done."
        assert server.engine_requests(marker)[1]["prompt_tokens"] == tokens
        assert server.chat("", prompt_token_ids_b64="AQ==", **role).status == 400
