"""The corrected grammar, as the real xgrammar reads it."""

import pytest

from support import hosts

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
