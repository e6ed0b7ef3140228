"""What can be learnt about a model from its files, before anything loads."""

import json
import os
import re
from pathlib import Path


def huggingface_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HOME") or default).expanduser()


def hub_cache() -> Path:
    given = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(given or huggingface_home() / "hub").expanduser()


def local_folder(model: object) -> Path | None:
    """The model's folder, whether it was given by path or by its name in the Hugging Face cache."""
    if os.path.isdir(str(model)):
        return Path(str(model))
    repository = hub_cache() / f"models--{str(model).replace('/', '--')}"
    if not os.path.isfile(repository / "refs" / "main"):
        return None
    snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    return snapshot if snapshot.is_dir() else None


def is_gpt_oss(model: object) -> bool:
    """By its config.json. Where that is not here yet, or unreadable (upstream will say so), by its name."""
    try:
        if folder := local_folder(model):
            return bool(json.loads((folder / "config.json").read_bytes())["model_type"] == "gpt_oss")
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return bool(re.search("gpt[-_]?oss", str(model), re.IGNORECASE))


def is_served_with_harmony(model: object) -> bool:
    return is_gpt_oss(model) and os.environ.get("DISABLE_HARMONY_ADAPTER") != "1"
