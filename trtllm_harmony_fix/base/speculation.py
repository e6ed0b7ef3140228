"""What `speculative_config` asks for. It is a dictionary in a YAML file, and an object once upstream has read it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_WITH_A_SEPARATE_DRAFTER = ("NGram", "DraftTarget", "User_Provided", "UserProvided", "AUTO", "Medusa", "Lookahead")


def setting(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


@dataclass(frozen=True)
class Speculation:
    kind: str
    is_one_model: bool  # the draft head runs inside the model, with a sampler of its own
    draft_length: int | None

    @classmethod
    def of(cls, engine_settings: Any) -> "Speculation | None":
        if not (config := setting(engine_settings, "speculative_config")):
            return None
        kind, length = str(setting(config, "decoding_type") or "Eagle"), setting(config, "max_draft_len")
        return cls(kind, _is_one_model(config, kind), int(length) if str(length).isdecimal() else None)


def _is_one_model(config: Any, kind: str) -> bool:
    """Whether the draft head runs inside the target model.

    Upstream's config object can say so itself. For a plain dictionary the options decide, and an unknown kind of
    speculation is assumed to be one-model.
    """
    # Upstream caches spec_dec_mode, which must not happen this early, so it is read from a copy.
    mode = setting(copy.copy(config), "spec_dec_mode")
    if hasattr(mode, "use_one_engine"):
        return bool(mode.use_one_engine())
    option = "mtp_eagle_one_model" if kind == "MTP" else "eagle3_one_model"
    return kind not in _WITH_A_SEPARATE_DRAFTER and setting(config, option) is not False
