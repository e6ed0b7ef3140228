"""Values at the edges of every field of upstream's request classes. `of_upstream` runs where TensorRT-LLM imports."""

import dataclasses
import enum
import math
import typing

BATCH_SIZE = 4  # the rig's
EDGES = {
    bool: [True, False],
    int: [-(2**63), -1, 0, 1, 2, BATCH_SIZE, BATCH_SIZE + 1, 1_000, 201_087, 999_999, 2**31 - 1, 2**31, 2**63 - 1],
    float: [-1e308, -1.0, 0.0, 1e-300, 1e-40, 1.0, 2.0, 1e38, 1e308, math.inf, math.nan],
    str: ["", " ", "0", "\0", "\ud800", "<|call|>", "word " * 3000],
}
USUAL = {bool: True, int: 1, float: 1.0, str: "0"}
CLASSES = ("CompletionRequest", "ChatCompletionRequest", "ResponsesRequest")


def edges(kind, depth=0):
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind in EDGES:
        return EDGES[kind]
    if origin is typing.Literal:
        return list(inner)
    if origin is typing.Annotated:
        return edges(inner[0], depth)
    if origin is list:
        items = edges(inner[0], depth)
        return [[], *([item] for item in items), *([[USUAL[inner[0]]] * 200] if inner[0] in USUAL else [])]
    if origin is dict:
        return [{}, *({"0": value} for value in edges(inner[1], depth)), {"-1": 1}, {"999999": 1}]
    if origin:  # a union
        return [value for member in inner for value in edges(member, depth)]
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return [member.value for member in kind]
    if depth or not getattr(kind, "__module__", "").startswith("tensorrt_llm"):
        return [] if kind is type(None) else [{}]
    if dataclasses.is_dataclass(kind):
        fields = {field.name: (field.type, field.default is dataclasses.MISSING) for field in dataclasses.fields(kind)}
    else:
        fields = {name: (one.annotation, one.is_required()) for name, one in getattr(kind, "model_fields", {}).items()}
    least = {name: USUAL.get(of) or edges(of, 1)[0] for name, (of, is_required) in fields.items() if is_required}
    if "request_type" in least:  # the one role that a server with no transceiver takes
        least["request_type"] = "context_and_generation"
    return [{}, *(least | {name: value} for name, (of, _) in fields.items() for value in edges(of, 1))]


def of_upstream():
    """By class, a list of [field, value], with no pair twice."""
    from tensorrt_llm.serve import openai_protocol

    return {
        name: [
            [field, value]
            for field, info in getattr(openai_protocol, name).model_fields.items()
            for value in {repr(value): value for value in [None, *edges(info.annotation)]}.values()
        ]
        for name in CLASSES
    }
