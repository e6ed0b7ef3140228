import random
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai_harmony import load_harmony_encoding

from trtllm_harmony_fix.harmony import encoder
from trtllm_harmony_fix.harmony.encoder import MAX_TOKEN_BYTES, fewest_tokens, text_encoder
from trtllm_harmony_fix.harmony.tokens import FIRST_SPECIAL, MARKERS, Vocabulary

FRAGMENTS = [*"aZ19 \t\r\n/'.-_{\"é中。ก\u0e31\u0301ʰǅ²٣😀\xa0\x1c\x85\u2028", "'s", "'LL", "  ", "the", "<|end|>"]
RUNS = ["-", "a", "A", " ", "\n", " \n", "7", "中", "😀", "\u0301", "aA", "!\n/", "\0", "<|end|>", "\ud83d\ude00"]


@pytest.fixture(scope="module")
def encoding():
    return load_harmony_encoding("HarmonyGptOss")


def encode_text(encoding, text):
    return text_encoder(encoding)(text)


def own_tokens(encoding, text):
    return encoding.encode(text, disallowed_special=())


def test_real_text_gets_the_tokenizers_own_tokens(encoding):
    library = Path(sysconfig.get_path("stdlib"))
    files = [*sorted(library.glob("*.py"))[::12], *Path(__file__).parents[2].glob("docs/*.md")]
    assert len(files) > 10
    for file in files:
        text = file.read_text(encoding="utf-8")
        tokens = encode_text(encoding, text)
        assert tokens == own_tokens(encoding, text), file
        assert fewest_tokens(text) <= len(tokens)


def test_every_place_that_may_be_cut_is_invisible(encoding):
    chance = random.Random(0)
    for _ in range(4000):
        text = "".join(chance.choices(FRAGMENTS, k=8))
        whole, end = own_tokens(encoding, text), len(text)
        assert fewest_tokens(text) <= len(whole)
        while head := encoder._UP_TO_LAST_SPLIT.match(text[:end]):
            end = head.end()
            assert own_tokens(encoding, text[:end]) + own_tokens(encoding, text[end:]) == whole, (text, end)


@pytest.mark.parametrize(
    "text", ["x " + "-" * 700 + " y" * 400, "1234567" * 500, "今天天气很好\uff0c我们去公园。" * 300]
)
def test_a_rule_a_long_number_and_chinese_prose_get_the_tokenizers_own_tokens(encoding, text):
    assert encode_text(encoding, text) == own_tokens(encoding, text)


@given(st.lists(st.tuples(st.sampled_from([*RUNS, "\ud83d", "\ude00"]), st.sampled_from([1, 47, 383, 767, 800]))))
def test_any_text_decodes_back(encoding, runs):
    text = "".join(unit * count for unit, count in runs[:4])
    tokens = encode_text(encoding, text)
    assert encoding.decode(tokens, errors="strict") == text.encode("utf-16", "surrogatepass").decode(
        "utf-16", "replace"
    )
    assert fewest_tokens(text) <= len(tokens)


@pytest.mark.parametrize("repeats", [1, 100])
def test_a_marker_stays_text(encoding, repeats):
    assert max(encode_text(encoding, "".join(MARKERS.values()) * repeats)) < FIRST_SPECIAL


@pytest.mark.parametrize("unit", RUNS)
def test_the_tokenizer_sees_little_of_a_long_run(encoding, unit):
    seen = []

    class Watched:
        def encode(self, text, **options):
            seen.append(len(text))
            return encoding.encode(text, **options)

    assert encode_text(Watched(), unit * 200_000)
    assert max(seen) < 1000 and sum(seen) < 10_000


def test_the_longest_tokens_are_as_stated(encoding):
    vocabulary = Vocabulary.of(encoding)
    shapes = {vocabulary.bytes_of(token).translate(encoder._KIND_OF_BYTE) for token in range(FIRST_SPECIAL)}
    assert max(map(len, shapes)) == MAX_TOKEN_BYTES
    for kind, longest in encoder._LONGEST_TOKEN.items():
        assert max(len(shape) for shape in shapes if kind in shape) <= longest


@pytest.mark.parametrize(("text", "least"), [("word " * 1000, 1000), ("7" * 3000, 1000), (" " * 1280, 10), ("", 0)])
def test_the_lower_bound_is_worth_having(text, least):
    assert fewest_tokens(text) == least
