"""The request of https://github.com/NVIDIA/TensorRT-LLM/issues/16377, in our own words."""

from typing import Any

ROME_QUESTION = "What is the weather in Rome?"
WEATHER_TOOL: dict[str, Any] = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
ROME_REQUEST: dict[str, Any] = {
    "messages": [{"role": "user", "content": ROME_QUESTION}],
    "tools": [{"type": "function", "function": WEATHER_TOOL}],
}
