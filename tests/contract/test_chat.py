import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from cpu_rig import model, score
from support import hosts
from support.harmony import CASES, FINAL, NAMELESS_CALL, RECOVERABLE_CALL, ROME, SOUND_CALL, THINK, THOUGHT, TOOLS, tool

ROME_CALL = [["get_weather", ROME]]


def ask(marker, **fields):
    return {"model": "gpt-oss", "messages": [{"role": "user", "content": marker}], **fields}


def test_every_case_is_right_in_every_batching(server):
    counts = score.score(server, CASES, verbose=True)
    assert {verdict for count in counts.values() for verdict in count} == {"right"}


def test_without_the_hooks_calls_are_lost_in_silence(host):
    with hosts.serve(host, command=hosts.STOCK) as stock:
        assert stock.chat(stock.script(first=SOUND_CALL), tools=TOOLS).calls == ROME_CALL
        for stream in (False, True):
            reply = stock.chat(stock.script(first=RECOVERABLE_CALL), tools=TOOLS, stream=stream)
            assert (reply.status, reply.error, reply.calls, reply.content, reply.finish) == (200, None, [], "", "stop")
        if host in ("A", "real"):
            cut = stock.chat(stock.script(first=SOUND_CALL, accepted=[5]), tools=TOOLS, stream=True)
            assert cut.calls != ROME_CALL


def test_stream_has_the_shape_that_clients_expect(server):
    marker = server.script(first=RECOVERABLE_CALL)
    response = server.http.post("/v1/chat/completions", json=ask(marker, tools=TOOLS, stream=True))
    *frames, done, _ = response.text.split("\n\n")
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate_json(frame[6:]) for frame in frames]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    (call,) = [call for delta in deltas for call in delta.tool_calls or ()]
    assert done == "data: [DONE]"
    assert len({chunk.id for chunk in chunks}) == 1
    assert [delta.role for delta in deltas if delta.role] == [deltas[0].role] == ["assistant"]
    assert (call.index, call.function.name, call.function.arguments, call.id[:5]) == (0, "get_weather", ROME, "call_")
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    for name in ("reasoning", "reasoning_content"):
        assert "".join(getattr(delta, name, "") for delta in deltas) == "Need the weather."


def test_openai_client_and_its_stream_helper(server, client):
    whole = client.chat.completions.create(**ask(server.script(first=RECOVERABLE_CALL), tools=TOOLS))
    strict = [tool(strict=True)]
    with client.chat.completions.stream(**ask(server.script(first=RECOVERABLE_CALL), tools=strict)) as stream:
        streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        (choice,) = completion.choices
        assert [[c.function.name, c.function.arguments] for c in choice.message.tool_calls] == ROME_CALL
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert choice.message.reasoning == choice.message.reasoning_content == "Need the weather."


def test_unrecoverable_output_raises_in_the_openai_client(server, client, stream):
    with pytest.raises(openai.APIError) as raised:
        list(
            client.chat.completions.create(
                **ask(server.script(first=NAMELESS_CALL, stubborn=True), tools=TOOLS, stream=stream)
            )
        )
    assert (raised.value.code, raised.value.type, raised.value.param) == ("missing_recipient", "server_error", None)
    if not stream:
        assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (500, "false")


def test_usage_follows_stream_options(server):
    def chunks(**options):
        return server.chat(server.script(first=SOUND_CALL), tools=TOOLS, stream=True, **options).chunks

    whole = server.chat(marker := server.script(first=SOUND_CALL), tools=TOOLS).usage
    assert whole["completion_tokens"] == len(model.encode(SOUND_CALL))
    assert whole["prompt_tokens"] == len(model.encode(server.engine_requests(marker)[0]["prompt"]))
    *earlier, last = chunks(stream_options={"include_usage": True})
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == whole["completion_tokens"]
    assert not any("usage" in chunk for chunk in earlier + chunks(stream_options={"include_usage": False}))
    assert all(chunk["choices"] for chunk in chunks())
    running = [c["usage"]["completion_tokens"] for c in chunks(stream_options={"continuous_usage_stats": True})]
    assert running == sorted(running) and running[0] < running[-1] == whole["completion_tokens"]


def test_each_of_n_choices_is_its_own_request(server, client, stream):
    marker = server.script(first=RECOVERABLE_CALL, answer="No tool needed.")
    request = ask(marker, tools=[tool(strict=True)], n=3, seed=5, temperature=1.0)
    if stream:
        with client.chat.completions.stream(**request) as events:
            choices = events.get_final_completion().choices
    else:
        choices = client.chat.completions.create(**request).choices
    assert [(c.index, c.finish_reason) for c in choices] == [(0, "tool_calls"), (1, "stop"), (2, "stop")]
    assert choices[2].message.content == "No tool needed."
    seeds = [entry["seed"] for entry in server.engine_requests(marker)]
    assert len(seeds) == 3 and set(seeds) == ({5, 6, 7} if server.host in ("C", "D") else {None})  # others ignore it


def test_stop_strings_apply_to_the_answer_alone(server, stream):
    output = f"{THINK}Say STOP now.<|end|><|start|>assistant{FINAL}One two STOP three.{' And on.' * 300}<|return|>"
    marker = server.script(first=output, step_seconds=0.005)
    reply = server.chat(marker, stop=["STOP"], stream=stream)
    assert (reply.reasoning, reply.content, reply.finish) == ("Say STOP now.", "One two ", "stop")
    assert hosts.eventually(lambda: server.engine_requests(marker))[0]["finish"] == "CANCELLED"


@pytest.mark.parametrize("field", ["ignore_eos", "include_stop_str_in_output"])
def test_flags_that_change_what_follows_the_stop_token(server, stream, field):
    output = f"{SOUND_CALL}<|start|>assistant{FINAL}Rambling on"
    reply = server.chat(server.script(first=output), tools=TOOLS, stream=stream, max_tokens=60, **{field: True})
    assert (reply.error, reply.calls, reply.content) == (None, ROME_CALL, "")


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("end", [f"{FINAL}Hi.<|return|>", SOUND_CALL])
def test_ignore_eos_gives_exactly_max_tokens_and_the_rest_is_reasoning(server, stream, route, end):
    marker = server.script(first=f"{end}<|start|>assistant{SOUND_CALL.replace('Rome', 'Oslo')}" + " on" * 99)
    if route == "/v1/chat/completions":
        reply = server.chat(marker, tools=TOOLS, stream=stream, max_tokens=90, ignore_eos=True)
        expected = (ROME_CALL, "", "tool_calls") if end == SOUND_CALL else ([], "Hi.", "length")
        assert (reply.calls, reply.content, reply.finish) == expected and reply.usage["completion_tokens"] == 90
        assert "Oslo" in reply.reasoning and reply.reasoning.endswith(" on on")
    else:
        function = TOOLS[0]["function"]
        tool = {"type": "function", **function}
        body = {"input": marker, "max_output_tokens": 90, "tools": [tool]}
        if route == "/v1/messages":
            tool = {"name": function["name"], "input_schema": function["parameters"]}
            body = {"messages": [{"role": "user", "content": marker}], "max_tokens": 90, "tools": [tool]}
        response = server.http.post(route, json=body | {"model": "m", "stream": stream, "ignore_eos": True})
        assert '"output_tokens":90' in response.text
    assert [entry["generated"] for entry in server.engine_requests(marker)] == [90]


def test_engine_error_is_an_error_and_not_a_broken_connection(server, stream):
    reply = server.chat(server.script(first=SOUND_CALL, error_at_step=4), tools=TOOLS, stream=stream)
    error = json.loads(reply.error)
    error = error.get("error", error)
    assert (reply.status, error["code"], reply.calls) == (200 if stream else 500, "engine_error", [])
    assert "out of KV cache" in error["message"]


def test_disconnect_aborts_the_engine_request(server, stream):
    before = hosts.status(server)["counters"]["turns"]["disconnected"]
    marker = server.script(first=THINK + " ".join(map(str, range(3000))), step_seconds=0.05)
    with (
        pytest.raises(httpx.ReadTimeout),
        server.http.stream("POST", "/v1/chat/completions", json=ask(marker, stream=stream), timeout=0.5) as response,
    ):
        next(response.iter_lines())
        raise httpx.ReadTimeout("leaving")
    assert [entry["finish"] for entry in hosts.eventually(lambda: server.engine_requests(marker))] == ["CANCELLED"]
    assert hosts.status(server)["counters"]["turns"]["disconnected"] == before + 1


def test_upstreams_refusals_are_kept(server, stream):
    reply = server.chat("word " * 9000, stream=stream)
    assert reply.status == 400 and "max_num_tokens" in reply.error
    assert server.chat("Hi", n=2, temperature=0, stream=stream).status == 400


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_lora_reaches_every_attempt(host, tmp_path):
    with hosts.serve(host, yaml="lora_config: {max_lora_rank: 8}\n") as server:
        marker = server.script(first=THOUGHT + "<|return|>", answer="Hi.")
        lora = {"lora_name": "mine", "lora_int_id": 1, "lora_path": str(tmp_path)}
        assert server.chat(marker, lora_request=lora).content == "Hi."
        assert [entry["lora"] for entry in server.engine_requests(marker)] == ["mine", "mine"]


def test_concurrent_requests_do_not_mix(server):
    markers = [server.script(first=SOUND_CALL.replace("Rome", f"City {n}"), step_seconds=0.003) for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda marker: server.chat(marker, tools=TOOLS, stream=True), markers))
    assert [reply.calls[0][1] for reply in replies] == [f'{{"city":"City {n}"}}' for n in range(16)]


def test_a_repair_is_counted_and_logged_without_text(server):
    before = hosts.status(server)["counters"]
    marker = server.script(first=RECOVERABLE_CALL.replace("Rome", "Secretville"))
    request_id = server.http.post("/v1/chat/completions", json=ask(marker + "my secret", tools=TOOLS)).json()["id"]
    after = hosts.status(server)["counters"]
    assert after["turns"]["recovered"] == before["turns"]["recovered"] + 1
    assert after["faults"]["missing_message_token"] == before["faults"].get("missing_message_token", 0) + 1
    (line,) = [line for line in server.log().splitlines() if request_id in line]
    assert "missing_message_token" in line and "secret" not in server.log().lower()
    metrics = server.http.get("/harmony/metrics").text
    assert f'trtllm_harmony_turns_total{{outcome="recovered"}} {after["turns"]["recovered"]}\n' in metrics
    assert 'trtllm_harmony_hook_applied{hook="chat"} 1\n' in metrics
