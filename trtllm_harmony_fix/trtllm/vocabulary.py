"""The vocabulary in the server is upstream's own, where it has one: loading another would cost about 50 MB."""

import functools
from typing import Any

from ..harmony.tokens import Vocabulary
from .lookup import Upstream


@functools.lru_cache(1)
def vocabulary_of(encoding: Any) -> Vocabulary:
    return Vocabulary.of(encoding)


@functools.cache
def upstream_vocabulary() -> Vocabulary:
    import openai_harmony

    adapter = Upstream().harmony_adapter
    return vocabulary_of(adapter().encoding if adapter else openai_harmony.load_harmony_encoding("HarmonyGptOss"))
