"""The engine's time to compile an outline, over its time for xgrammar's own plain object. The target is at most 10."""

import json
import time

from trtllm_harmony_fix.turn.schema_outline import outline
from trtllm_harmony_fix.turn.schema_xgrammar import new_compiler


def keys(count, make_value, name="{}"):
    names = [name.format(number) for number in range(count)]
    return {"type": "object", "properties": {key: make_value() for key in names}, "required": names[::2]}


def text():
    return {"type": "string", "maxLength": 500}


SCHEMAS = {
    "five length limits": keys(5, text),
    "180 long keys": keys(180, text, "property_{}"),
    "280 keys of several types": keys(280, lambda: {"type": ["string", "number", "null", "boolean", "array"]}),
    "150 arrays": keys(150, lambda: {"type": "array", "items": text()}),
    "150 maps": keys(150, lambda: {"type": "object", "additionalProperties": text()}),
    "300 kinds of array": {"anyOf": [{"type": "array", "items": {"type": "number"}} for _ in range(300)]},
    "objects three deep": keys(20, lambda: keys(4, lambda: keys(4, text))),
    "900 choices": keys(1, lambda: {"enum": [str(number) for number in range(900)]}),
    "4,900 spaces": keys(1, lambda: {"const": " " * 4900}),
    "10,000 keys": keys(10_000, text),
}


def seconds(compiler, content):
    started = time.process_time()
    compiler.compile_structural_tag(json.dumps({"type": "structural_tag", "format": content}))
    return time.process_time() - started


def report():
    compiler = new_compiler()
    plain = min(seconds(compiler, {"type": "json_schema", "json_schema": {"type": "object"}}) for _ in range(3))
    print(f"Compiling an outline, over a plain object ({1e3 * plain:.0f} ms on one thread; the best of three)")
    for name, schema in SCHEMAS.items():
        ours = min(seconds(compiler, {"type": "grammar", "grammar": outline(schema)}) for _ in range(3))
        print(f"  {name:<28}{ours / plain:5.1f}")


if __name__ == "__main__":
    report()
