"""The real xgrammar with gpt-oss's vocabulary, and values that its own reading of a schema forbids."""

import functools
import json

import numpy
import openai_harmony

from support.needs import needs
from trtllm_harmony_fix.harmony.tokens import RETURN, VOCABULARY_SIZE
from trtllm_harmony_fix.turn.schema_xgrammar import import_xgrammar, new_compiler

NEEDS_XGRAMMAR = needs(modules=["xgrammar"])
NUMBER, TEXT = {"type": "number"}, {"type": "string"}


def holding(schema, **more):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **more}


def with_keys(required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


AWKWARD = [
    (NUMBER | {"minimum": 0}, 0.5),
    (NUMBER, -0.5),
    (NUMBER | {"minimum": -180, "maximum": 180}, -0.1276),
    (NUMBER | {"exclusiveMinimum": 0}, 0.99),
    (NUMBER | {"minimum": 0, "maximum": 1}, 0.1234567),
    ({"type": "integer"}, 1.0),
    (TEXT | {"minLength": 1}, 'say "hi"\nthen go'),
    (TEXT | {"maxLength": 500}, "a\\b\té🙂"),
    (TEXT | {"pattern": "b"}, "abc"),
    (TEXT | {"pattern": r"(?=a)\w+\b"}, "abc"),
    (TEXT | {"format": "email"}, "not one"),
    (TEXT | {"nullable": True}, None),
    (with_keys("", a=TEXT, b=TEXT), {"b": "x", "a": "y"}),
    (with_keys("bc", a=TEXT, b=TEXT, c=TEXT), {"a": "x", "c": "y", "b": "z"}),
    ({"type": "object", "required": ["a"]}, {"a": 1}),
    ({"enum": ["a/b", "c"]}, "a/b"),
    ({"enum": [0.1, 0.2]}, 0.1),
    (
        with_keys(
            "ab", a=with_keys(["description"], description=TEXT), b=with_keys(["description"], description=NUMBER)
        ),
        {"a": {"description": "x"}, "b": {"description": 1}},
    ),
]

compiler = functools.cache(new_compiler)


@functools.cache
def _encoding():
    return openai_harmony.load_harmony_encoding("HarmonyGptOss")


@functools.lru_cache(64)
def _compiled(structural_tag):
    return compiler().compile_structural_tag(structural_tag)


def allows(structural_tag, text, *, then_stops=True):
    """Whether the engine's mask lets each token of the text through."""
    if not isinstance(structural_tag, str):
        structural_tag = json.dumps({"type": "structural_tag", "format": structural_tag})
    matcher = import_xgrammar().GrammarMatcher(_compiled(structural_tag))
    mask = numpy.zeros((1, VOCABULARY_SIZE // 32), numpy.int32)
    for token in _encoding().encode(text, allowed_special="all") + [RETURN] * then_stops:
        matcher._handle.fill_next_token_bitmask(mask, 0, False)  # the public method needs torch
        if not (int(mask[0, token // 32]) >> token % 32 & 1 and matcher.accept_token(token)):
            return False
    return True
