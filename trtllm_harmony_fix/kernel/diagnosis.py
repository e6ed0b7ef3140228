"""Whether the kernel is defective, whether it would be used, and whether our edits would repair it."""

import dataclasses
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ..base import installed
from ..base.releases import Change, Release
from ..base.speculation import Speculation, setting
from . import scan
from .edits import DEFECTIVE, UNKNOWN, WORST_FIRST, CannotEdit, changes_for, load_edits
from .gpu import Gpu, first_gpu, has_another_kernel

logger = logging.getLogger(__name__)
LATER_FIXES = (
    "A release with both fixes of upstream PR 15739 may still lack those of PRs 18141 and 19220 (races, and NaN in "
    "the sink term), which this scan does not look for. 1.3.0rc29 and later should have all of them."
)
_JIT_VARIABLE = "TRTLLM_ENABLE_XQA_JIT"
_MAX_DRAFTS = 15  # the kernel looks for a token's window start only within 16 keys of the first token's


@dataclass(frozen=True)
class Diagnosis:
    defects: Mapping[str, str]
    libraries: tuple[str, ...] = ()  # the libraries that hold the kernel's source
    obstacle: str | None = None  # why the defects cannot be repaired
    in_use: bool | None = None
    in_use_reason: str = ""
    release_is_fixed: bool = False  # judged by version number; used only where the source cannot be judged

    @property
    def is_defective(self) -> bool:
        return DEFECTIVE in self.defects.values()

    @property
    def is_unknown(self) -> bool:
        return UNKNOWN in self.defects.values()

    @property
    def is_harmless(self) -> bool:
        return self.in_use is False or self.is_right_with(())

    def is_right_with(self, edits: Collection[str]) -> bool:
        is_repaired = all(name in edits for name, state in self.defects.items() if state == DEFECTIVE)
        return is_repaired and (self.release_is_fixed or not self.is_unknown)

    def to_json(self) -> dict[str, Any]:
        return {
            **self.defects,
            "libraries": list(self.libraries),
            "repairable": self.obstacle is None if self.is_defective else None,
            "obstacle": self.obstacle,
            "in_use": self.in_use,
            "in_use_reason": self.in_use_reason,
            "note": LATER_FIXES,
        }


def diagnose(libraries: Iterable[Path], gpu: Gpu | None, engine_settings: Any) -> Diagnosis:
    """Diagnoses the kernel in these libraries. With no `engine_settings`, it assumes gpt-oss with one-model Eagle3."""
    sources = [(library, source.text) for library in libraries for source in scan.sources_in(library)]
    defects = {
        edit.name: min((edit.state(text) for _, text in sources), key=WORST_FIRST.index, default=UNKNOWN)
        for edit in load_edits()
    }
    holders = tuple(sorted({str(library) for library, _ in sources}))
    obstacle = _obstacle([text for _, text in sources], engine_settings) if DEFECTIVE in defects.values() else None
    return Diagnosis(MappingProxyType(defects), holders, obstacle, *_whether_in_use(gpu, engine_settings))


def diagnose_installed(engine_settings: Any) -> Diagnosis:
    """Diagnoses the installed TensorRT-LLM's kernel. If that fails, the error is logged and the state is unknown."""
    try:
        diagnosis = diagnose(scan.installed_libraries(), first_gpu(), engine_settings)
    except Exception:
        logger.exception("The attention kernel could not be checked.")
        diagnosis = diagnose((), None, engine_settings)
    return dataclasses.replace(diagnosis, release_is_fixed=Release(installed.version()).has(Change.FIXED_KERNEL))


def _obstacle(sources: Iterable[bytes], settings: Any) -> str | None:
    environment = {**os.environ, **(setting(settings, "env_overrides") or {})}
    if str(environment.get(_JIT_VARIABLE, "")).strip() == "0":
        return f"{_JIT_VARIABLE}=0 selects precompiled kernels, which no edit to the source can reach"
    speculation = Speculation.of(settings)
    if speculation and (drafts := speculation.draft_length or 0) > _MAX_DRAFTS:
        return f"max_draft_len is {drafts}, and above {_MAX_DRAFTS} even the edited kernel gets the window wrong"
    try:
        for source in sources:
            changes_for(source)
    except CannotEdit as error:
        return str(error)
    return None


def _whether_in_use(gpu: Gpu | None, settings: Any) -> tuple[bool | None, str]:
    speculation = Speculation.of(settings)
    if settings is not None and not speculation:
        return False, "speculation is off"
    if (backend := setting(settings, "attn_backend") or "TRTLLM") and str(backend).upper() != "TRTLLM":
        return False, f"attn_backend is {backend}"
    if gpu is None:
        return None, "no GPU was found; a DGX Spark (sm_121) uses it with Eagle3"
    if has_another_kernel(gpu.sm):
        return False, f"sm_{gpu.sm} verifies drafts with another kernel"
    if gpu.sm == 90 and setting(setting(settings, "kv_cache_config"), "dtype") == "fp8":
        return False, "sm_90 with an fp8 KV cache verifies drafts with another kernel"
    if gpu.sm >= 120 and speculation and not speculation.is_one_model:
        return None, f"with a separate drafter, sm_{gpu.sm} should use the prefill kernel, but that is unverified"
    return True, f"sm_{gpu.sm} verifies drafts with it"
