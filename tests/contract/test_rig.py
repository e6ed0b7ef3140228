"""The test hosts themselves, through stock trtllm-serve: the stand-in must behave as the real source does."""

import contextlib
import hmac
import re

import httpx
import msgspec
import pytest

from cpu_rig import model
from cpu_rig.server import Server
from support import hosts
from support.harmony import SOUND_CALL, TOOLS

pytestmark = pytest.mark.slow

LIMIT = 9000
SETTINGS = f"""max_seq_len: {LIMIT}
enable_chunked_prefill: true
return_perf_metrics: true
perf_metrics_max_requests: 8
kv_cache_config: {{enable_block_reuse: true}}
"""
LATE_SETTINGS = "internal_request_auth_key: key\ncache_transceiver_config: {backend: DEFAULT}\n"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
LONG = {"reasoning": "word " * 2000}
LATE = ["C", "D"]


@pytest.fixture(scope="module")
def stock(request):
    host = request.param
    with hosts.serve(host, command=hosts.STOCK, yaml=SETTINGS + LATE_SETTINGS * (host in LATE)) as server:
        server.host = host
        yield server


def on(*names):
    return pytest.mark.parametrize("stock", names, indirect=True)


everywhere = on("A", "B", "C", "D", hosts.REAL)


def prompt_of(marker, length):
    start, end = model.encode("<|start|>user<|message|>" + marker), model.encode("<|end|><|start|>assistant")
    return start + model.encode(" word") * (length - len(start) - len(end)) + end


def complete(server, prompt, **fields):
    body = {"model": "m", "prompt": prompt, "max_tokens": 50, "detokenize": False, **fields}
    return server.http.post("/v1/completions", json=body)


def ask(server, headers=None, **fields):
    """The response, and the engine's entries for it."""
    marker = server.script(answer="Hi.")
    body = {"model": "m", "messages": [{"role": "user", "content": marker}], **fields}
    return server.http.post("/v1/chat/completions", json=body, headers=headers), server.engine_requests(marker)


@everywhere
def test_a_prompt_over_the_limit_is_refused_by_the_worker(stock):
    marker = stock.script()
    response = complete(stock, prompt_of(marker, LIMIT + 100))
    phrase = "maximum context length" if stock.host in LATE else "`default_max_tokens`"
    assert response.status_code == 400 and phrase in response.text and str(LIMIT + 100) in response.text
    assert [(entry["finish"], entry["generated"]) for entry in stock.engine_requests(marker)] == [("REFUSED", 0)]


@everywhere
def test_max_tokens_is_lowered_to_what_fits(stock):
    marker = stock.script(**LONG)
    prompt = prompt_of(marker, LIMIT - 20)
    assert complete(stock, prompt, max_tokens=500).json()["choices"][0]["finish_reason"] == "length"
    (entry,) = stock.engine_requests(marker)
    padding = 15 if stock.host == "real" else 0  # for overlap and five draft tokens
    assert (entry["max_tokens"], entry["allowed_tokens"], entry["generated"]) == (500, 20 + padding, 20)
    assert entry["prompt_tokens"] == prompt


@everywhere
def test_a_token_outside_the_vocabulary_is_refused(stock):
    assert "out of range" in complete(stock, [*prompt_of(stock.script(), 20), 999_999]).json()["message"]


@everywhere
def test_logprobs_under_speculation_fail_every_running_request_until_late_releases(stock):
    marker = stock.script(step_seconds=0.02, accepted=[0], **LONG)
    body = {"model": "m", "messages": [{"role": "user", "content": marker}], "stream": True, "max_tokens": 25}
    with stock.http.stream("POST", "/v1/chat/completions", json=body) as bystander:
        lines = bystander.iter_lines()
        next(lines)
        assert re.search("log_?probs", complete(stock, prompt_of(stock.script(), 20), logprobs=1).json()["message"])
        (entry,) = hosts.eventually(lambda: stock.engine_requests(marker))
    assert entry["finish"] == ("LENGTH" if stock.host in LATE else "FAILED")
    assert stock.chat("Hi").content == "Done."


@everywhere
def test_a_script_can_refuse(stock):
    marker = stock.script(refuse="min_p will not do")
    reply = stock.chat(marker)
    assert reply.status == 400 and "min_p will not do" in reply.error
    assert [entry["finish"] for entry in stock.engine_requests(marker)] == ["REFUSED"]


@everywhere
def test_earlier_prompts_and_outputs_are_reused(stock):
    marker = stock.script(answer="Hi.")
    prompt = model.encode(marker) + prompt_of(marker, 100)
    output = complete(stock, prompt, max_tokens=5).json()["choices"][0]["token_ids"]
    again = complete(stock, prompt).json()
    complete(stock, prompt + output + model.encode(" more"))
    complete(stock, [*prompt[:40], 7, *prompt[41:]])
    first, *later = [entry["cached_tokens"] for entry in stock.engine_requests(marker)]
    assert first < 5 and later == [len(prompt) - 1, len(prompt) + 5, 40]
    assert stock.host != "real" or again["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1


@everywhere
def test_sampling_values_are_logged(stock):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "max_tokens": 40}
    _, (entry,) = ask(stock, stop_token_ids=[11], **sampling)
    assert sampling.items() <= entry.items() and (entry["min_p"], entry["logprobs"]) == (0, None)
    assert {11, 200012} <= set(entry["stop_token_ids"])
    assert ask(stock, no_such_field=1)[0].status_code == ask(stock, top_k=-1)[0].status_code == 400


@everywhere
def test_gpt_oss_has_no_messages_route(stock):
    assert stock.http.post("/v1/messages", json=HELLO).status_code == 404


@on(hosts.REAL)
def test_prometheus_counts_finished_requests(stock):
    def count(name):
        return sum(map(float, re.findall(rf"^\w*{name}{{.*}} (.+)", stock.http.get("/prometheus/metrics").text, re.M)))

    names = ("request_success_total", "time_to_first_token_seconds_count")
    before = list(map(count, names))
    assert complete(stock, prompt_of(stock.script(), 20)).status_code == 200
    assert list(map(count, names)) == [value + 1 for value in before]


@on("C", "D")
def test_late_eras_pass_routing_on_and_drop_untrusted_hints(stock):
    headers = {"traceparent": "00-1-2-01", "x-session-id": "talk"}
    _, (entry,) = ask(stock, headers, priority=0.9, kv_hints={"keep": 1}, agent_hierarchy={"id": 1})
    assert (entry["priority"], entry["kv_hints"], entry["conversation_id"]) == (0.9, None, "talk")
    assert (entry["trace_headers"], entry["agent_hierarchy"]) == ({"traceparent": "00-1-2-01"}, {"id": 1})
    assert stock.http.get("/perf_metrics").json()[-1]["server_arrival_time"]


@on("C", "D")
def test_late_eras_check_internal_requests(stock):
    params = {"request_type": "generation_only", "encoded_opaque_state": "AA=="}
    response, entries = ask(stock, disaggregated_params=params)
    assert "authentication" in response.json()["message"] and not entries
    signature = hmac.digest(b"key", b'{"ctx_info_endpoint":null,"encoded_opaque_state":"AA=="}', "sha256").hex()
    _, (entry,) = ask(stock, {"x-trtllm-disagg-auth": f"sha256={signature}"}, disaggregated_params=params)
    assert entry["disaggregated"] == "generation_only"


@on("C", "D")
def test_late_eras_take_msgpack(stock):
    headers = {"content-type": "application/json", "x-trtllm-msgpack": "1"}
    response = stock.http.post("/v1/chat/completions", content=msgspec.msgpack.encode(HELLO), headers=headers)
    assert response.json()["choices"][0]["message"]["content"] == "Done."


@everywhere
@pytest.mark.parametrize(
    "option", [{"min_p": 0.1}, {"min_tokens": 2}, {"logit_bias": {"5": 1}}, {"presence_penalty": 1}]
)
def test_only_late_eras_refuse_options_under_speculation(stock, option):
    response, _ = ask(stock, **option)
    refused = response.status_code == 400 and "or disable speculative decoding" in response.text
    assert refused if stock.host in LATE else response.status_code == 200


def test_the_newest_era_has_moved_chat_off_the_server():
    code = """
from cpu_rig.server import RIG
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.serve import openai_protocol
from tensorrt_llm.serve.openai_server import OpenAIServer

server = OpenAIServer(model=str(RIG / "model"), generator=LLM(str(RIG / "model")))
chat = server.app.state.openai_serving_chat
assert type(chat).__module__ == "tensorrt_llm.serve.api.openai.chat.serving" and openai_protocol.__path__
assert all(hasattr(chat, name) and not hasattr(server, name) for name in ("chat_harmony", "_extract_metrics"))
"""
    hosts.python("D", code)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["B", hosts.RENAMED])
def test_the_default_limit_is_the_models_and_block_reuse_can_be_off(host):
    with hosts.serve(host, command=hosts.STOCK, yaml="enable_chunked_prefill: true\n") as server:
        marker, limit = server.script(first=SOUND_CALL), 131072 + 15 * (host == "renamed")
        assert server.chat(marker, tools=TOOLS).calls
        assert f"max_seq_len ({limit})" in complete(server, prompt_of(marker, 500_000)).text
        assert [entry["cached_tokens"] for entry in server.engine_requests(marker)] == [0, 0]


@hosts.NEEDS_SOURCE
def test_the_renamed_source_has_neither_handler():
    text = (hosts.renamed_source() / "tensorrt_llm" / "serve" / "openai_server.py").read_bytes()
    assert all(old not in text and b"def " + new in text for old, new in hosts.NEW_NAMES.items())
    assert (hosts.renamed_source() / "triton_kernels").is_symlink()


def test_a_half_written_line_is_not_read_yet(tmp_path):
    (tmp_path / "ids").touch()
    (tmp_path / "engine.jsonl").write_text('{"script": "s0", "prompt_file": "ids"}\n{"script": "s0", "pro')
    assert len(Server("http://127.0.0.1", tmp_path, None).engine_requests("rig:s0 ")) == 1


@pytest.mark.parametrize(
    ("signature", "arguments"),
    [
        ("()", {}),
        ("(_: {\n// a: string, }) => any\ncity: string, // default: x\nunit?: string,\n})", {"city": "Rome"}),
        ("(_: // About it.\n{\ndays: number, /* to: any */ ok: boolean | null,\n})", {"days": 1, "ok": True}),
        (
            '(_: {\nat: {\n  // Where.\n  x: number,\n  y?: number,\n  },\n"a-b": "//" | "b",\n})',
            {"at": {"x": 1}, "a-b": "//"},
        ),
        (
            '(_: {\nall: {\nx: number,\n}[],\ntags: ("a" | "b")[],\nmore?: {\nz: string,\n},\n})',
            {"all": [], "tags": []},
        ),
    ],
)
def test_the_default_script_fills_the_first_tools_required_arguments(signature, arguments):
    tools = f"namespace functions {{\n// type no = () => any\ntype first = {signature} => any;\ntype b = () => any;\n}}"
    script, _, _ = model.plan(f"{tools}<|end|><|start|>user<|message|>Hi<|end|><|start|>assistant")
    assert script["call"] == {"name": "first", "arguments": arguments}


def test_the_default_script_reads_a_list_of_types_and_a_boolean_schema():
    schema = '{"properties":{"city":{"type":["null","string"]},"days":{"type":"integer"},"more":true}}'
    script, _, _ = model.plan(f"# Response Formats\n\n## trip\n\n{schema}<|end|>{model.START}")
    assert script["answer"] == '{"city": "Rome", "days": 1, "more": []}'


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("script", "fields"),
    [({"dies": True}, {}), ({}, {"logit_bias": {}}), ({}, {"disaggregated_params": {"request_type": "context_only"}})],
    ids=["script", "logit_bias", "disaggregated"],
)
def test_stock_lives_on_with_a_dead_engine(host, script, fields):
    with hosts.serve(host, command=hosts.STOCK, speculation=False) as server:
        server.http.timeout, first = 3, server.script(**script)
        dies_in_a_step = "disaggregated_params" not in fields  # that one ends the worker as it is submitted
        with contextlib.nullcontext() if dies_in_a_step else pytest.raises(httpx.ReadTimeout):
            assert complete(server, prompt_of(first, 20), **fields).status_code == 400
        assert [entry["finish"] for entry in server.engine_requests(first)] == ["DIED"]
        assert server.http.get("/health").status_code == 200
        with pytest.raises(httpx.ReadTimeout):
            complete(server, prompt_of(server.script(), 20))
        server.process.kill()
