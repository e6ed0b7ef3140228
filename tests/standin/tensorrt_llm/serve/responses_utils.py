import time

from openai_harmony import Message, Role
from tensorrt_llm.serve import harmony_adapter as adapter


def get_steady_clock_now_in_seconds():
    return time.monotonic()


class ServerArrivalTimeMiddleware:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            scope["state"] = {"server_arrival_time": get_steady_clock_now_in_seconds()}
        await self.app(scope, receive, send)


class ConversationHistoryStore:
    def __init__(self):
        self.responses, self.conversations = {}, {}

    async def load_response(self, resp_id):
        return self.responses.get(resp_id)

    async def get_conversation_history(self, resp_id):
        return self.conversations[resp_id]

    async def store_response(self, resp, resp_msgs, prev_resp_id=None):
        self.responses[resp.id] = resp
        self.conversations[resp.id] += resp_msgs


def _parse_response_input(input_msg, prev_responses):
    input_msg = input_msg if isinstance(input_msg, dict) else input_msg.model_dump()
    match input_msg.get("type", "message"):
        case "message":
            role = Role.DEVELOPER if input_msg["role"] == "system" else Role(input_msg["role"])
            return Message.from_role_and_content(role, adapter.text_of(input_msg["content"]))
        case "reasoning":
            (part,) = input_msg["content"]
            return Message.from_role_and_content(Role.ASSISTANT, part["text"])
        case "function_call":
            return adapter.call(input_msg["name"], input_msg["arguments"])
        case "function_call_output":
            (name,) = {made.name for made in prev_responses if getattr(made, "call_id", None) == input_msg["call_id"]}
            return adapter.result(name, input_msg["output"])
    raise ValueError(f"cannot render {input_msg['type']}")


def _construct_harmony_messages(request, prev_response, prev_msgs):
    if any(tool["type"] not in ("function", "web_search_preview", "code_interpreter") for tool in request.tools):
        raise ValueError("cannot render this tool")
    functions = [tool for tool in request.tools if tool["type"] == "function"]
    preface = adapter.preface((request.reasoning or {}).get("effort"), request.instructions, functions)
    messages, calls = (list(prev_msgs), list(prev_response.output)) if prev_response else (preface, [])
    for item in [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input:
        messages.append(_parse_response_input(item, calls))
        calls.append(item)
    return messages


def prompt_for(request, previous, store):
    earlier = store.conversations[previous.id] if previous and request.store else []
    messages = _construct_harmony_messages(request, previous, earlier)
    if request.store:
        store.conversations[request.request_id] = messages
    return adapter.render(messages)
