"""Like the real adapter, it trusts openai-harmony's strict parser and drops what that cannot read."""

import contextlib
import functools

import openai_harmony as harmony
from openai_harmony import Message, Role

from cpu_rig import model


def preface(effort, instructions, functions):
    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort((effort or "medium").title()))
    developer = harmony.DeveloperContent.new().with_instructions(instructions or "")
    if functions:
        described = [
            harmony.ToolDescription.new(f["name"], f.get("description"), f.get("parameters")) for f in functions
        ]
        developer = developer.with_function_tools(described)
    return [
        Message.from_role_and_content(Role.SYSTEM, system),
        Message.from_role_and_content(Role.DEVELOPER, developer),
    ]


def said(text, channel):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def call(name, arguments):
    return said(arguments, "commentary").with_recipient(f"functions.{name}").with_content_type("json")


def result(name, text):
    return Message.from_author_and_content(harmony.Author.new(Role.TOOL, f"functions.{name}"), text)


def render(messages):
    return model.ENCODING.render_conversation_for_completion(
        harmony.Conversation.from_messages(messages), Role.ASSISTANT
    )


def text_of(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content or ())


class HarmonyStreamState:
    def __init__(self, request_id, encoding, available_tools=None, tool_choice=None):
        self.parser, self.tool_calls = harmony.StreamableParser(encoding, Role.ASSISTANT), {}
        self.offered = {f"functions.{tool['function']['name']}" for tool in available_tools or ()}

    def process_token_batch(self, tokens):
        deltas, parser = [], self.parser
        for token in tokens:
            if not (text := parser.process(token).last_content_delta):
                continue
            if parser.current_channel == "commentary" and parser.current_recipient in self.offered:
                name = None if self.tool_calls else parser.current_recipient.removeprefix("functions.")
                self.tool_calls["call_0"] = {}
                deltas.append({"tool_calls": [{"index": 0, "function": {"name": name, "arguments": text}}]})
            elif not parser.current_recipient:
                deltas.append({"reasoning" if parser.current_channel == "analysis" else "content": text})
        return deltas


class HarmonyAdapter:
    def __init__(self, harmony_input=False, harmony_output=False):
        self.encoding, self.harmony_output = model.ENCODING, harmony_output

    def get_stop_tokens(self):
        return [200002, 200012]

    def openai_to_harmony_tokens(self, openai_messages, available_tools=None, reasoning_effort=None, tool_choice=None):
        functions = [tool["function"] for tool in available_tools or () if tool_choice != "none"]
        instructions = [text_of(m["content"]) for m in openai_messages if m["role"] in ("system", "developer")]
        messages, names = preface(reasoning_effort, "\n".join(instructions), functions), {}
        for message in openai_messages:
            if message["role"] == "user":
                messages.append(Message.from_role_and_content(Role.USER, text_of(message["content"])))
            elif message["role"] == "tool":
                messages.append(result(names[message["tool_call_id"]], text_of(message["content"])))
            elif message["role"] == "assistant":
                messages += [said(message["reasoning"], "analysis")] if message.get("reasoning") else []
                names |= {made["id"]: made["function"]["name"] for made in message.get("tool_calls", ())}
                messages += self.harmony_assistant_message(message, {f["name"] for f in functions}, bool(functions))
        return render(messages)

    def harmony_assistant_message(self, assistant_msg, external_tools, should_filter_external_tools):
        made = [one["function"] for one in assistant_msg.get("tool_calls", ())]
        messages = [call(**one) for one in made if one["name"] in external_tools or not should_filter_external_tools]
        return messages + ([said(text_of(assistant_msg["content"]), "final")] if assistant_msg["content"] else [])

    def harmony_output_to_openai(self, harmony_output_tokens, available_tools=None, tool_choice=None):
        if self.harmony_output:
            return {"role": "assistant", "content": self.encoding.decode(harmony_output_tokens)}
        state, deltas = HarmonyStreamState("whole", self.encoding, available_tools, tool_choice), []
        with contextlib.suppress(harmony.HarmonyError):
            deltas = state.process_token_batch(harmony_output_tokens)
        message = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")}
        if parts := [delta["tool_calls"][0]["function"] for delta in deltas if "tool_calls" in delta]:
            function = {"name": parts[0]["name"], "arguments": "".join(part["arguments"] for part in parts)}
            message["tool_calls"] = [{"id": "call_0", "type": "function", "function": function}]
        return {"role": "assistant", **message}


@functools.cache
def get_harmony_adapter():
    return HarmonyAdapter()
