"""Gives openai-harmony its vocabulary without a download, where that is possible."""

import base64
import hashlib
import json
import os
import tempfile
from pathlib import Path

from ..base.checkpoint import huggingface_home, local_folder, missing_weights
from ..base.files import READABLE_BY_ALL, write_atomically
from .findings import Finding

VARIABLE, FILE_NAME = "TIKTOKEN_ENCODINGS_BASE", "o200k_base.tiktoken"
SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
_ORDINARY_TOKENS = 199998
SET_IT = f"Set {VARIABLE} to a folder that holds {FILE_NAME}."


def provide_vocabulary(model: object | None) -> Finding:
    """Points openai-harmony at a local copy of the vocabulary, through TIKTOKEN_ENCODINGS_BASE.

    If the variable is set, its file is only checked. Otherwise the file is cached, or is rebuilt from the checkpoint.
    """
    if (given := os.environ.get(VARIABLE)) is not None and given.strip():
        if problem := _problem_with(Path(given, FILE_NAME)):
            return Finding("vocabulary", "error", problem, f"Unset {VARIABLE}, and it is rebuilt from the checkpoint.")
        return Finding("vocabulary", "ok", f"{Path(given, FILE_NAME)} has the right hash.")
    os.environ.pop(VARIABLE, None)  # openai-harmony would take an empty value for the current folder
    # The file is stored beside the models, so that the mount which keeps them between restarts keeps it too.
    folder = huggingface_home() / "trtllm-harmony"
    if _problem_with(folder / FILE_NAME):
        try:
            folder = _store(_rebuild(local_folder(model) if model else None), folder)
        except (OSError, ValueError) as error:
            message = f"It cannot be rebuilt ({error}), so openai-harmony must download it."
            return Finding("vocabulary", "warning", message, f"With no network: {SET_IT}")
    os.environ[VARIABLE] = str(folder)
    return Finding("vocabulary", "ok", f"{folder / FILE_NAME} was rebuilt from a checkpoint, and has the right hash.")


def needs_weights_first(model: object) -> bool:
    """Whether the vocabulary can only come from a checkpoint that is still to be downloaded."""
    if provide_vocabulary(model).level != "warning":
        return False
    return not (folder := local_folder(model)) or bool(missing_weights(folder))


def _problem_with(file: Path) -> str | None:
    try:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        return f"{file}: {error.strerror}."
    return None if digest == SHA256 else f"{file} has the wrong hash: its SHA-256 is {digest}, not {SHA256}."


def _rebuild(checkpoint: Path | None) -> bytes:
    if checkpoint is None:
        raise ValueError("no checkpoint is on this machine yet")
    # A byte-level tokenizer writes each printable byte as itself, and the others as the characters from U+0100 on.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    to_byte = {0x100 + index: byte for index, byte in enumerate(b for b in range(0x100) if b not in printable)}
    try:
        ranks = json.loads((checkpoint / "tokenizer.json").read_bytes())["model"]["vocab"]
        lines = [
            b"%s %d\n" % (base64.b64encode(token.translate(to_byte).encode("latin-1")), ranks[token])
            for token in sorted(ranks, key=ranks.get)[:_ORDINARY_TOKENS]
        ]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{checkpoint / 'tokenizer.json'} holds no byte-level vocabulary") from error
    if hashlib.sha256(content := b"".join(lines)).hexdigest() != SHA256:
        raise ValueError(f"{checkpoint / 'tokenizer.json'} gives a vocabulary with the wrong hash")
    return content


def _store(content: bytes, folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / FILE_NAME, content, READABLE_BY_ALL)
    except OSError:  # the cache is mounted read-only
        # All of a user's starts share this folder, because nothing removes it.
        folder = Path(tempfile.gettempdir(), f"trtllm-harmony-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user") from None
        write_atomically(folder / FILE_NAME, content)
    return folder
