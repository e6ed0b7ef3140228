import asyncio
import json
import socket

import pytest

from trtllm_harmony_fix.turn import schemas
from trtllm_harmony_fix.turn.result import TurnError

SLOW = {"type": "string", "pattern": "^(a+)+$"}


def test_a_reference_to_a_url_or_file_is_refused_and_never_opened(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/s", (tmp_path / "schema.json").as_uri(), "#/no"):
            schema = {"properties": {"a": {"$ref": target}}}
            assert "does not point inside" in asyncio.run(schemas.defect(schema))
            with pytest.raises(TurnError):
                asyncio.run(schemas.violation(schema, '{"a":1}'))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"n": {"items": {"$ref": "#/$defs/n"}}}, "$ref": "#/$defs/n"},
        {"definitions": {"n": {}}, "items": {"$ref": "#/definitions/n"}},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "array"}]},
        {"properties": {"$ref": {"type": "string", "pattern": r"\p{L}+"}}},
    ],
)
def test_schemas_that_agents_send_are_usable(schema):
    assert asyncio.run(schemas.defect(schema)) is None
    assert asyncio.run(schemas.violation(schema, '{"$ref":"x"}')) is None


def test_an_invalid_schema_is_located():
    assert "$.properties.a.type" in asyncio.run(schemas.defect({"properties": {"a": {"type": "text"}}}))


def test_a_schema_that_never_finishes_fails_alone():
    async def both():
        slow = asyncio.ensure_future(schemas.violation(SLOW, json.dumps("a" * 60 + "b")))
        await asyncio.sleep(0)
        assert "does not match" in await schemas.violation(SLOW, '"b"') and not slow.done()
        await slow

    with pytest.raises(TurnError) as raised:
        asyncio.run(both())
    assert raised.value.fault.code == "schema_check_failed"
