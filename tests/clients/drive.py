"""drive.py RUNS: runs real clients' tool loops, given in JSON as [client, prompt, streamed], and prints each end.

The server's address and the key come from the environment.
"""

import asyncio
import inspect
import json
import os
import sys
from functools import partial

calls = []
FUNCTION = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    calls.append(city)
    return f"Forecast {len(calls)}" + " 1" * int(os.environ.get("FORECAST_WORDS", 0))


def tool_message(call):
    return {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}


def openai_chat(prompt, streamed):
    import openai

    api, messages = openai.OpenAI(max_retries=0).chat.completions, [{"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-oss", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if streamed:
            with api.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = api.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message, *map(tool_message, message.tool_calls)]


def openai_responses(prompt, streamed):
    import openai
    from openai.types.responses import ResponseStreamEvent
    from pydantic import TypeAdapter

    api, items = openai.OpenAI(max_retries=0).responses, [{"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-oss", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if streamed:
            events = [event.to_dict() for event in api.create(**request, stream=True)]
            response = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response
        else:
            response = api.create(**request)
        if not (made := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in made:
            result = get_weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


async def agents(prompt, streamed, on_chat=False):
    import agents

    agents.set_default_openai_api("chat_completions" if on_chat else "responses")
    agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(get_weather, strict_mode=False)])
    if not streamed:
        return (await agents.Runner.run(agent, prompt)).final_output
    run = agents.Runner.run_streamed(agent, prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output


def langchain(prompt, streamed, **options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather, messages = tool(get_weather), [prompt]
    model = ChatOpenAI(model="gpt-oss", streaming=streamed, max_retries=0, **options).bind_tools([weather])
    while (message := model.invoke(messages)).tool_calls:
        messages += [message, *map(weather.invoke, message.tool_calls)]
    return message.text


async def langchain_async(prompt, streamed):
    from langchain_openai import ChatOpenAI

    return (await ChatOpenAI(model="gpt-oss", streaming=streamed, max_retries=0).ainvoke(prompt)).text


def langchain_until_full(prompt, streamed):
    from langchain_core.exceptions import ContextOverflowError

    try:
        return langchain(prompt, streamed)
    except ContextOverflowError:
        return "full"


def anthropic_messages(prompt, streamed):
    import anthropic

    api, messages = anthropic.Anthropic(max_retries=0).messages, [{"role": "user", "content": prompt}]
    tools = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]
    while True:
        request = {"model": "gpt-oss", "max_tokens": 4000, "messages": messages, "tools": tools}
        if streamed:
            with api.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = api.create(**request)
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        uses = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)} for use in uses]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def litellm_chat(prompt, streamed):
    import litellm

    litellm.suppress_debug_info = True
    messages, tools = [{"role": "user", "content": prompt}], [{"type": "function", "function": FUNCTION}]
    while True:
        reply = litellm.completion("openai/gpt-oss", messages, tools=tools, stream=streamed, max_retries=0)
        message = (litellm.stream_chunk_builder(list(reply)) if streamed else reply).choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message, *map(tool_message, message.tool_calls)]


async def pydantic_ai_agent(prompt, streamed, provider):
    from pydantic import BaseModel
    from pydantic_ai import Agent, Tool

    class Sky(BaseModel):
        in_words: str

    class Report(BaseModel):
        skies: list[Sky]

    agent = Agent(f"{provider}:gpt-oss", tools=[Tool(get_weather, strict=False)], output_type=Report, retries=0)
    if not streamed:
        return (await agent.run(prompt)).output.skies[0].in_words
    async with agent.run_stream(prompt) as run:
        return (await run.get_output()).skies[0].in_words


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "openai-agents-responses": agents,
    "openai-agents-chat": partial(agents, on_chat=True),
    "langchain-chat": langchain,
    "langchain-responses": partial(langchain, use_responses_api=True),
    "langchain-async": langchain_async,
    "langchain-until-full": langchain_until_full,
    "anthropic-messages": anthropic_messages,
    "litellm-chat": litellm_chat,
    "pydantic-ai-chat": partial(pydantic_ai_agent, provider="openai-chat"),
    "pydantic-ai-responses": partial(pydantic_ai_agent, provider="openai"),
}


async def main(runs):
    for client, prompt, streamed in runs:
        answer = CLIENTS[client](prompt, streamed)
        print(json.dumps({"answer": await answer if inspect.isawaitable(answer) else answer, "calls": calls}))
        calls.clear()


asyncio.run(main(json.loads(sys.argv[1])))
