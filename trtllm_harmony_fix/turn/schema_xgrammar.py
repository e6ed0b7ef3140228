"""xgrammar with gpt-oss's vocabulary, outside the engine."""

import importlib.util
import sys
import types
from typing import Any

from ..harmony.tokens import FIRST_SPECIAL, MARKERS, RETURN, VOCABULARY_SIZE, Vocabulary

_ONLY_FOR_MODELS = ("torch", "transformers")


class _StubModule(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


def import_xgrammar() -> Any:
    """Import xgrammar with stubs for torch and transformers.

    Compiling needs neither, and they would take seconds and hundreds of megabytes to load.
    """
    absent = {name: _StubModule(name) for name in _ONLY_FOR_MODELS if name not in sys.modules}
    try:
        sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
        if importlib.util.find_spec("tvm_ffi"):  # xgrammar 0.2 needs tvm_ffi, which loads well without torch
            importlib.import_module("tvm_ffi")
        sys.modules.update(absent)
        return importlib.import_module("xgrammar")
    finally:
        for name in absent:
            del sys.modules[name]


def new_compiler() -> Any:
    """A grammar compiler with one thread and no cache, so that its running time is a grammar's whole cost."""
    import openai_harmony

    xgrammar, vocabulary = import_xgrammar(), Vocabulary.of(openai_harmony.load_harmony_encoding("HarmonyGptOss"))
    tokens = [vocabulary.bytes_of(token) for token in range(FIRST_SPECIAL)]
    tokens += [vocabulary.spell(token).encode() for token in range(FIRST_SPECIAL, max(MARKERS) + 1)]
    info = xgrammar.TokenizerInfo(tokens, vocab_size=VOCABULARY_SIZE, stop_token_ids=[RETURN])
    return xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
