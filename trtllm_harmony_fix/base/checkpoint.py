"""What can be learnt about a model from its files, before anything loads."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

NO_WEIGHTS = "its weights"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")
_INDEX = "model.safetensors.index.json"


def huggingface_home() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME)


def local_folder(model: object, revision: str | None = None) -> Path | None:
    """The model's folder, whether it was given by path or by its name in the Hugging Face cache."""
    if os.path.isdir(str(model)):
        return Path(str(model))
    from huggingface_hub import errors, try_to_load_from_cache  # slow to import

    try:
        config = try_to_load_from_cache(str(model), "config.json", revision=revision)
    except errors.HFValidationError:  # not a model's name
        return None
    return Path(config).parent if isinstance(config, str) else None


def at_revision(model: object, revision: object) -> str:
    """A name alone stands for `main`, so another revision goes by its folder, once it has one."""
    return str((revision and local_folder(model, str(revision))) or model)


def missing_weights(folder: Path) -> list[str]:
    """What a download that broke off has left out. Shards are named in their index, and count themselves."""
    here = {file.name for file in folder.iterdir() if file.exists()}
    if _INDEX in here:
        try:
            return sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()) - here)
        except (ValueError, KeyError, TypeError, AttributeError):
            return [f"a sound {_INDEX}"]
    weights = [name for name in here if name.endswith(WEIGHT_SUFFIXES)]
    counts = [int(found[1]) for name in weights if (found := re.search(r"-of-(\d+)\.\w+$", name))]
    if len(counts) < max(counts, default=0):
        return [f"some of its {max(counts)} files of weights"]
    return [] if weights else [NO_WEIGHTS]


def is_gpt_oss(model: object) -> bool:
    """By its config.json. Where that is not here yet, or unreadable (upstream will say so), by its name."""
    try:
        if folder := local_folder(model):
            return bool(json.loads((folder / "config.json").read_bytes())["model_type"] == "gpt_oss")
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return bool(re.search("gpt[-_]?oss", str(model), re.IGNORECASE))


def uses_harmony(model_is_gpt_oss: bool, environment: Mapping[str, str]) -> bool:
    """Upstream can be told to serve gpt-oss as it does any other model."""
    return model_is_gpt_oss and environment.get("DISABLE_HARMONY_ADAPTER") != "1"
