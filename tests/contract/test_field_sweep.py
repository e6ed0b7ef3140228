"""Every field that upstream's request classes take, at its edges, on the real loop: no other request may suffer."""

import contextlib
import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import hosts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), hosts.NEEDS_SOURCE]
LIST_EDGES = "import json, support.field_edges as edges; print('\\n' + json.dumps(edges.of_upstream()))"
COMPLETION, CHAT, RESPONSES = "CompletionRequest", "ChatCompletionRequest", "ResponsesRequest"
MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/chat/completions": MESSAGES,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": MESSAGES,
}
# By who answers: the flags, and the classes whose fields each route gets. Our routes all pass chat's fields on.
SWEEPS = {
    "completions": ([], {"/v1/completions": [COMPLETION]}),
    "our-chat": ([], {"/v1/chat/completions": [CHAT]}),
    "our-others": ([], {"/v1/responses": [RESPONSES, CHAT], "/v1/messages": [CHAT]}),
    "upstreams": (
        ["--harmony-skip", "chat,responses", "--harmony-unfixed", "warn"],
        {"/v1/chat/completions": [CHAT], "/v1/responses": [RESPONSES]},
    ),
}
# Some values mean something only beside another field.
COMPANIONS = {
    "top_logprobs": [{"logprobs": True}],
    "stream_options": [{"stream": True}],
    "n": [{}, {"stream": True}, {"use_beam_search": True}],
    "best_of": [{}, {"stream": True}, {"use_beam_search": True}],
    "prompt": [{}, {"stream": True}],
}
WORDS = " ".join(["one two three"] * 4)


@functools.cache
def edges():
    return json.loads(hosts.python("real", LIST_EDGES).stdout.splitlines()[-1])


def cases(routes):
    for path, classes in routes.items():
        for field, value in (edge for name in classes for edge in edges()[name]):
            yield from ((path, more | {field: value}) for more in COMPANIONS.get(field, [{}]))


def send(server, path, fields):
    """Any reply will do, even a broken stream, but there must be one."""
    body = json.dumps({"model": "m"} | BODIES[path] | fields)  # httpx would refuse NaN
    headers = {"content-type": "application/json", "connection": "close"}
    with contextlib.suppress(httpx.RemoteProtocolError):
        server.http.post(path, content=body, headers=headers, timeout=15)


def require_an_answer(server, marker, expected):
    body = {"model": "m", "prompt": marker, "max_tokens": 50, "temperature": 0}
    response = server.http.post("/v1/completions", json=body, timeout=15)
    assert response.status_code == 200 and response.json()["choices"][0]["text"].endswith(expected), response.text


@contextlib.contextmanager
def bystander(server):
    """One request after another, so that a batch nearly always holds one. Yields a check that none has failed."""
    marker, is_over = server.script(answer=WORDS, accepted=[0]), threading.Event()

    def keep_asking():
        while not is_over.is_set():
            require_an_answer(server, marker, WORDS)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield lambda: asking.done() and asking.result()
        finally:
            is_over.set()
    asking.result()


@pytest.mark.parametrize("speculation", [True, False], ids=["eagle3", "plain"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_no_field_wedges_or_kills_the_real_engine(sweep, speculation):
    flags, routes = SWEEPS[sweep]
    all_cases = list(cases(routes))
    assert len(all_cases) > 300
    with hosts.serve("real", *flags, speculation=speculation) as server, bystander(server) as check_bystander:
        marker = server.script(answer="Yes")
        for path, fields in all_cases:
            try:
                send(server, path, fields)
                require_an_answer(server, marker, "Yes")
                check_bystander()
            except (AssertionError, httpx.TransportError) as error:
                pytest.fail(f"{path} {fields!r:.300}: {error!r:.300}\n{server.log()[-3000:]}")
