"""The vocabulary in the server is upstream's own: loading another would cost about 50 MB."""

from typing import Any

from ...harmony.tokens import Vocabulary
from ..patcher import find

ADAPTER_MODULE = "tensorrt_llm.serve.harmony_adapter"
_last: list[tuple[Any, Vocabulary]] = []


def vocabulary_of(encoding: Any) -> Vocabulary:
    if not _last or _last[0][0] is not encoding:
        _last[:] = [(encoding, Vocabulary.of(encoding))]
    return _last[0][1]


def upstream_vocabulary() -> Vocabulary:
    return vocabulary_of(find(ADAPTER_MODULE, "get_harmony_adapter")().encoding)
