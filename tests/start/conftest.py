import os
from unittest import mock

import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def empty_cache(tmp_path):
    """The checks set variables, and look in the Hugging Face cache."""
    folders = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
    with mock.patch.dict(os.environ, folders), mock.patch.multiple(constants, **folders):
        yield


@pytest.fixture
def cached(tmp_path):
    """Puts a model in that cache."""

    def cached(name, config='{"model_type": "gpt_oss"}'):
        repository = tmp_path / "hf" / "hub" / f"models--{name.replace('/', '--')}"
        (snapshot := repository / "snapshots" / "abc123").mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("abc123")
        (snapshot / "config.json").write_text(config)
        (snapshot / "model.safetensors").touch()
        return snapshot

    return cached
