"""gpt-oss's Hugging Face tokenizer, made from the vocabulary file. `python -m cpu_rig.tokenizer` builds it."""

import functools
import os
import sys
from pathlib import Path

import transformers

FOLDER = Path(sys.prefix, "share", "tokenizer")
_SPECIAL = range(199998, 200019)
_WORDS = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def install() -> None:
    """A model's folder with no tokenizer of its own gets this one."""
    load = transformers.AutoTokenizer.from_pretrained
    load_ours = functools.cache(lambda: load(FOLDER))  # a start asks for it several times

    def from_pretrained(folder, *args, **kwargs):
        return load(folder, *args, **kwargs) if Path(folder, "tokenizer.json").exists() else load_ours()

    transformers.AutoTokenizer.from_pretrained = from_pretrained


def build() -> None:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    from cpu_rig import model

    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    vocabulary = Path(os.environ["TIKTOKEN_ENCODINGS_BASE"], "o200k_base.tiktoken")
    special = [model.ENCODING.decode([token]) for token in _SPECIAL]
    converted = TikTokenConverter(str(vocabulary), pattern=_WORDS, additional_special_tokens=special).converted()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=converted,
        eos_token="<|return|>",
        pad_token="<|endoftext|>",
        chat_template="{{ messages | map(attribute='content') | join(' ') }}",  # for models other than gpt-oss
    ).save_pretrained(FOLDER)


if __name__ == "__main__":
    build()
