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
    """The cached folder of the model at this revision, or else the model as it was given.

    A model's name alone would stand for the branch `main`.
    """
    return str((revision and local_folder(model, str(revision))) or model)


def missing_weights(folder: Path) -> list[str]:
    """The weight files that an interrupted download has left out, each as words that can follow "lacks".

    Shards are listed in an index. Without the index, their names give their number, as in `-of-00014`.
    """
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
    """Whether the model is gpt-oss, according to its config.json.

    If that file is not downloaded yet, or is unreadable (which upstream will report), the model's name decides.
    """
    try:
        if folder := local_folder(model):
            return bool(json.loads((folder / "config.json").read_bytes())["model_type"] == "gpt_oss")
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return bool(re.search("gpt[-_]?oss", str(model), re.IGNORECASE))


def uses_harmony(model_is_gpt_oss: bool, environment: Mapping[str, str]) -> bool:
    """Whether the server uses Harmony. With DISABLE_HARMONY_ADAPTER=1, upstream serves gpt-oss like any other model."""
    return model_is_gpt_oss and environment.get("DISABLE_HARMONY_ADAPTER") != "1"
