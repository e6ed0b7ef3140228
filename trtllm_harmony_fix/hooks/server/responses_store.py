"""Puts the repaired turn in upstream's store, for retrieval and for `previous_response_id`."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...api.history import as_function
from ...harmony.tools import Offer
from ...harmony.transcript import Kind, Passage
from ...turn.result import Result
from ..patcher import find

_CHANNELS = {Kind.REASONING: "analysis", Kind.PREAMBLE: "commentary", Kind.ANSWER: "final", Kind.CALL: "commentary"}


def function_call_class() -> Any:
    """Upstream matches a tool's output only to calls of this type."""
    return find("openai.types.responses", "ResponseFunctionToolCall")


class StoredResponse:
    """Stands for upstream's response model, which has no place for `error` or `incomplete_details`."""

    def __init__(self, body: dict[str, Any]) -> None:
        vars(self).update(body)
        self._body = body
        self.output = list(_function_calls(body["output"]))
        self.conversation_so_far: list[Any] = []

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return self._body


async def store(server: Any, body: dict[str, Any], result: Result, offer: Offer) -> None:
    stored, messages = StoredResponse(body), [_message(passage, offer) for passage in result.passages if passage.text]
    await server.conversation_store.store_response(
        resp=stored, resp_msgs=messages, prev_resp_id=body["previous_response_id"]
    )
    stored.conversation_so_far = list(await server.conversation_store.get_conversation_history(body["id"]))


def _function_calls(items: list[Mapping[str, Any]]) -> Iterator[Any]:
    for item in items:
        if "call_id" in item:
            yield function_call_class()(type="function_call", call_id=item["call_id"], **as_function(item))


def _message(passage: Passage, offer: Offer) -> Any:
    import openai_harmony

    message = openai_harmony.Message.from_role_and_content("assistant", passage.text).with_channel(
        _CHANNELS[passage.kind]
    )
    if passage.kind is not Kind.CALL:
        return message
    message = message.with_recipient(offer[passage.tool].recipient)
    return message if offer[passage.tool].takes_text else message.with_content_type("<|constrain|>json")
