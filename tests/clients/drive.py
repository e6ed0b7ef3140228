"""drive.py CLIENT URL stream|whole PROMPT RESULT...: runs a real client's tool loop, and prints its end."""

import asyncio
import json
import sys

client_name, url, way, prompt, *tool_results = sys.argv[1:]
streamed, calls = way == "stream", []
CONNECTION = {"base_url": url, "api_key": "none", "max_retries": 0}
FUNCTION = {
    "name": "get_weather",
    "strict": True,
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    calls.append(city)
    return tool_results[len(calls) - 1]


def openai_chat():
    import openai

    api, messages = openai.OpenAI(**CONNECTION).chat.completions, [{"role": "user", "content": prompt}]
    while True:
        request = {"model": "gpt-oss", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if streamed:
            with api.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = api.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_responses():
    import openai
    from openai.types.responses import ResponseStreamEvent
    from pydantic import TypeAdapter

    api, items = openai.OpenAI(**CONNECTION).responses, [{"role": "user", "content": prompt}]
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


async def agents(model_class):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    model = getattr(agents, model_class)("gpt-oss", openai.AsyncOpenAI(**CONNECTION))
    agent = agents.Agent(name="Forecaster", model=model, tools=[agents.function_tool(get_weather)])
    if not streamed:
        return (await agents.Runner.run(agent, prompt)).final_output
    run = agents.Runner.run_streamed(agent, prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output


def langchain(**options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather, messages = tool(get_weather), [prompt]
    model = ChatOpenAI(model="gpt-oss", streaming=streamed, **CONNECTION, **options).bind_tools([weather])
    while (message := model.invoke(messages)).tool_calls:
        messages += [message, *map(weather.invoke, message.tool_calls)]
    return message.text


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "agents-responses": lambda: asyncio.run(agents("OpenAIResponsesModel")),
    "agents-chat": lambda: asyncio.run(agents("OpenAIChatCompletionsModel")),
    "langchain-chat": langchain,
    "langchain-responses": lambda: langchain(use_responses_api=True),
}
print(json.dumps({"answer": CLIENTS[client_name](), "calls": calls}))
