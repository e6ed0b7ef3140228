"""A client's grammar is compiled in a helper process before the engine gets it."""

import asyncio
import contextlib
import json

import pytest

from support.grammars import NEEDS_XGRAMMAR, TEXT, holding
from support.needs import needs
from trtllm_harmony_fix.api.errors import BadRequest
from trtllm_harmony_fix.api.limits import MAX_GRAMMAR_CHARACTERS
from trtllm_harmony_fix.serving.facts import EngineFacts, SamplingFacts
from trtllm_harmony_fix.serving.guard import Guard
from trtllm_harmony_fix.turn.schemas import GrammarChecker

pytestmark = NEEDS_XGRAMMAR
UNCLOSED = holding(TEXT | {"pattern": "(yes|no"})


@pytest.fixture(scope="module")
def checker():
    with contextlib.closing(GrammarChecker()) as checker:
        yield checker


def refusal(checker, body, backend="xgrammar"):
    guard = Guard(facts=EngineFacts(None, SamplingFacts(), grammar_backend=backend), grammars=checker)
    try:
        assert asyncio.run(guard.passed_on("/v1/completions", raw := json.dumps(body).encode())) is raw
    except BadRequest as error:
        return error


def pattern(text):
    return {"response_format": {"type": "regex", "regex": text}}


@pytest.mark.parametrize(
    "body",
    [
        pattern("(yes|no"),
        pattern(["yes"]),
        {"response_format": {"type": "json", "schema": UNCLOSED}},
        {"response_format": {"type": "json_schema", "json_schema": UNCLOSED}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": UNCLOSED}}},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": UNCLOSED}}},
    ],
)
def test_the_guard_refuses_what_does_not_compile_if_there_is_a_backend(checker, body):
    assert "the engine cannot use" in str(refusal(checker, body))
    assert refusal(checker, body, None) is None


@pytest.mark.parametrize(
    "given",
    [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": holding(TEXT)}},
        {"type": "regex", "regex": r"[\w.]+@\w+\.com"},
        {"type": "ebnf", "ebnf": 'root ::= "é" | "no"'},
        {"type": "structural_tag", "format": {"type": "const_string", "value": "yes"}},
    ],
)
def test_a_sound_grammar_is_passed_on_as_it_came(checker, given):
    assert refusal(checker, {"response_format": given}) is None


def test_a_grammar_past_a_limit_is_refused_and_the_next_is_served(checker):
    slow = "".join(f"[^{letter}]{{1,100}}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")
    assert "of processor time" in str(refusal(checker, pattern(slow * 20)))
    assert refusal(checker, pattern("a" * MAX_GRAMMAR_CHARACTERS)).code == "request_too_large"
    assert refusal(checker, pattern("next")) is None


def test_a_grammar_that_cannot_be_checked_is_refused(monkeypatch, tmp_path):
    (tmp_path / "xgrammar.py").write_text("raise ImportError('broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(GrammarChecker()) as checker:
        assert "could not be checked" in str(refusal(checker, pattern("yes")))


@needs(modules=["llguidance"])
def test_llguidance_reads_its_own_grammars(checker):
    lark, tag = {"type": "ebnf", "ebnf": 'start: "yes"'}, {"type": "structural_tag", "format": {"type": "any_text"}}
    for given in (lark, {"type": "regex", "regex": "yes|no"}, {"type": "json", "schema": holding(TEXT)}):
        assert refusal(checker, {"response_format": given}, "llguidance") is None
    for body in (pattern("(yes|no"), {"response_format": tag}):
        assert "the engine cannot use" in str(refusal(checker, body, "llguidance"))
