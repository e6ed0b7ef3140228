"""Hook `history`: corrects the Harmony messages that upstream makes of a conversation's earlier turns."""

import functools
from typing import Any

from ..patcher import Patcher, find
from .vocabulary import ADAPTER_MODULE


def install(patcher: Patcher) -> None:
    _install_for_chat(patcher)
    _install_for_responses(patcher)


def _install_for_chat(patcher: Patcher) -> None:
    adapter = find(ADAPTER_MODULE, "HarmonyAdapter")
    original = adapter.harmony_assistant_message

    @functools.wraps(original)
    def harmony_assistant_message(
        self: Any, assistant_msg: Any, external_tools: Any, should_filter_external_tools: bool, **more: Any
    ) -> Any:
        # Filtering would drop a past call to a tool that is no longer offered, and leave its result behind.
        messages = original(self, assistant_msg, external_tools, False, **more)
        if not any(message.recipient for message in messages):
            return messages
        # Text beside a call is a preamble. As a final answer, it makes the renderer drop the turn's reasoning.
        messages = [
            message.with_channel("commentary") if message.channel == "final" else message for message in messages
        ]
        return sorted(messages, key=lambda message: bool(message.recipient))

    patcher.replace(adapter, "harmony_assistant_message", harmony_assistant_message)


def _install_for_responses(patcher: Patcher) -> None:
    utils = find("tensorrt_llm.serve", "responses_utils")
    parse_item = utils._parse_response_input
    construct = utils._construct_harmony_messages

    @functools.wraps(parse_item)
    def _parse_response_input(input_msg: Any, *args: Any, **kwargs: Any) -> Any:
        message = parse_item(input_msg, *args, **kwargs)
        return message and _on_its_channel(message, input_msg if isinstance(input_msg, dict) else vars(input_msg))

    @functools.wraps(construct)
    def _construct_harmony_messages(request: Any, prev_response: Any, prev_msgs: Any = (), **more: Any) -> Any:
        # Upstream has no history for a request with `store: false`, and a sibling's for a second follow-up.
        return construct(request, prev_response, list(getattr(prev_response, "conversation_so_far", prev_msgs)), **more)

    patcher.replace(utils, "_parse_response_input", _parse_response_input)
    patcher.replace(utils, "_construct_harmony_messages", _construct_harmony_messages)


def _on_its_channel(message: Any, item: dict[str, Any]) -> Any:
    """The model has never seen its own messages, or a tool's, without one."""
    if message.channel:
        return message
    if message.author.role == "tool":
        return message.with_channel("commentary").with_recipient("assistant")
    if message.author.role != "assistant":
        return message
    if item.get("type") == "reasoning":
        return message.with_channel("analysis")
    return message.with_channel("commentary" if item.get("phase") == "commentary" else "final")
