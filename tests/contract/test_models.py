"""What a client can ask before it sends a conversation: the models, their context, and a count of tokens."""

import anthropic
import openai
import pytest
from starlette.testclient import TestClient

from support import hosts
from support.harmony import SOUND_CALL
from support.responses import FLAT_TOOLS, respond
from trtllm_harmony_fix.serving.replay import replay_app


def test_both_sdks_read_the_model_and_its_context(server, client):
    context = hosts.status(server)["context"]["tokens"]
    (model,) = client.models.list()
    assert (model.max_model_len, client.models.retrieve(model.id).max_model_len) == (context, context)
    with anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True) as sdk:
        (same,) = sdk.models.list()
        assert (same.id, sdk.models.retrieve(model.id).max_input_tokens) == (model.id, context)
    with pytest.raises(openai.NotFoundError, match="model_not_found"):
        client.models.retrieve("another")


@pytest.mark.parametrize("path", ["openai/gpt-oss-120b", "openai%2Fgpt-oss-120b", "/models/a b"])
def test_an_id_may_hold_slashes(path):
    app = replay_app(dict.fromkeys(["openai/gpt-oss-120b", "/models/a b"]))
    assert TestClient(app).get(f"/v1/models/{path}").json()["id"] == path.replace("%2F", "/")


def test_input_tokens_counts_a_chain_and_asks_no_engine(server, client):
    first = respond(server, server.script(first=SOUND_CALL), tools=FLAT_TOOLS)
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": server.script()}
    fields = {"input": [result], "tools": FLAT_TOOLS, "instructions": "Be brief.", "previous_response_id": first["id"]}
    counted = client.responses.input_tokens.count(model="m", **fields)
    assert (counted.object, server.engine_requests(result["output"])) == ("response.input_tokens", [])
    assert counted.input_tokens == respond(server, **fields)["usage"]["input_tokens"]
    assert client.responses.input_tokens.count(input="word " * 200_000).input_tokens > 200_000
    with pytest.raises(openai.BadRequestError, match="`input`"):
        client.responses.input_tokens.count(input=5)
