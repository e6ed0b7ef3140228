"""The corrected grammar, as the real xgrammar reads it."""

import json

import pytest

from support import hosts
from support.harmony import CITY, ROME, SOUND_CALL, TOOLS, WANTS_ROME, header

CHECK = """
import trtllm_harmony_fix, xgrammar
from support.harmony import *
from tensorrt_llm.serve.openai_protocol import ResponseFormat, _response_format_to_guided_decoding_params as upstreams
from trtllm_harmony_fix.trtllm.grammar import fitted
from trtllm_harmony_fix.turn.engine import Submission
from trtllm_harmony_fix.api.fields import answer_format

def accepts(guided, text):
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_structural_tag(guided.structural_tag)
    return xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True).accept_string(text)

stock = upstreams(ResponseFormat(**json_schema()), "gpt_oss")
ahead, next_ = (fitted(stock, answer_format(json_schema(), ""), Submission(answer=at)) for at in ("ahead", "next"))
typed = "<|channel|>final <|constrain|>json<|message|>"
assert accepts(stock, THOUGHT + typed + "junk") and accepts(stock, THOUGHT + FINAL + '{"town":1}')
for before in (THOUGHT + FINAL, THOUGHT + typed, FINAL):
    assert accepts(ahead, before + ROME)
    assert not accepts(ahead, before + "junk") and not accepts(ahead, before + '{"town":1}')
assert accepts(ahead, SOUND_CALL)
assert accepts(next_, ROME) and not accepts(next_, "junk")
regex = fitted(upstreams(ResponseFormat(type="regex", regex="a+"), "gpt_oss"), None, Submission(answer="next"))
assert accepts(regex, "aa") and not accepts(regex, "b")
print("checked")
"""


@pytest.mark.parametrize("host", [hosts.REAL])
def test_grammar_starts_after_any_final_header_and_after_a_resume(host):
    assert "checked" in hosts.python(host, "import tensorrt_llm\n" + CHECK).stdout


CALL_CHECK = r"""
import json, xgrammar
from cpu_rig.model import ENCODING, encode
from tensorrt_llm.sampling_params import GuidedDecodingParams
from trtllm_harmony_fix.trtllm.grammar import for_call

texts = ['{"a":', '"x"', '"x\\ny"', "null", "1e3", '{"b":1}', "}", ',"z":1}', '{"z":1}']
tokens = sorted({token for text in [*texts, "<|call|><|return|>"] for token in encode(text)})
words = xgrammar.TokenizerInfo([ENCODING.decode([token]) for token in tokens], stop_token_ids=[tokens.index(200002)])

def accepts(value_schema, *pieces, **more):
    schema = {"type": "object", "properties": {"a": value_schema}, "required": ["a"], **more}
    guided = for_call(GuidedDecodingParams, "xgrammar", schema)
    guided._validate()
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(words).compile_structural_tag(guided.structural_tag))
    return all(matcher.accept_token(tokens.index(token)) for piece in pieces for token in encode(piece))

text, end = {"type": "string"}, ("}", "<|call|>")
assert accepts(text, '{"a":', '"x"', *end) and accepts(text, '{"a":', '"x"', ',"z":1}', "<|call|>")
assert not accepts(text, '{"a":', "null") and not accepts(text, '{"z":1}') and not accepts(text, "<|call|>")
assert not accepts(text, '{"a":', '"x"', "<|call|>") and not accepts(text, '{"a":', '"x"', "}", "<|return|>")
assert not accepts(text, '{"a":', '"x"', ',"z":1}', additionalProperties=False)
assert not accepts({"$ref": "#/$defs/t"}, '{"a":', "null", **{"$defs": {"t": text}})
for schema, value in [
    (text | {"minLength": 1}, '"x\\ny"'),
    (text | {"pattern": "y"}, '"x\\ny"'),
    (text | {"nullable": True}, "null"),
    ({"anyOf": [text, {"type": "null"}]}, "null"),
    ({"type": "number", "minimum": 0}, "1e3"),
    ({"type": "object", "properties": {}}, '{"b":1}'),
]:
    assert accepts(schema, '{"a":', value, *end), schema
print("checked")
"""


@pytest.mark.parametrize("host", [hosts.REAL])
def test_the_grammar_of_a_call_holds_it_to_its_schema_and_forbids_no_sound_value(host):
    assert "checked" in hosts.python(host, "import tensorrt_llm\n" + CALL_CHECK).stdout


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_call_that_is_written_again_gets_the_grammar(host):
    with hosts.serve(host, yaml="guided_decoding_backend: xgrammar\n") as server:
        marker = server.script(first=SOUND_CALL.replace("Rome", 'Ro"me'), **WANTS_ROME)
        assert server.chat(marker, tools=TOOLS).calls == [["get_weather", ROME]]
        first, again = sorted(server.engine_requests(marker), key=lambda request: request["received_at"])
        assert first["grammar"] is None and again["prefix"].endswith(header())
        assert json.loads(again["grammar"])["format"]["content"]["json_schema"].items() >= CITY.items()
