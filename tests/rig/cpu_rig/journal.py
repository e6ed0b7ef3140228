"""What reached the engine: the process of its first rank writes it, and a test reads it."""

import array
import json
import os
import time
import uuid
from pathlib import Path

from cpu_rig import kernel, model

TURNS, READ_AHEAD = "engine.jsonl", "read-ahead.jsonl"
_SAMPLING = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n", "logprobs", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_NOT_RUN = {"prefix": "", "allowed_tokens": None, "applied": []}
_NOT_RUN |= dict.fromkeys(["generated", "steps", "cached_tokens", "spoilt_tokens"], 0)
_open: dict[int, tuple[array.array, dict]] = {}


def asked(params, streaming, salt=None, lora_request=None, disaggregated_params=None, trace_headers=None, **_) -> dict:
    """The part of an entry that is known when the engine is called."""
    return {name: getattr(params, name) for name in _SAMPLING} | {
        "stop_token_ids": list(params.stop_token_ids or ()),
        "grammar": getattr(params.guided_decoding, "structural_tag", None),
        "streaming": streaming,
        "salt": salt,
        "lora": lora_request and lora_request.lora_name,
        "disaggregated": disaggregated_params and disaggregated_params.request_type,
        "trace_headers": dict(trace_headers or {}),
        "received_at": time.monotonic(),
    }


def only_reads(asked: dict) -> bool:
    """A request that reads ahead. Every HTTP route sets a temperature."""
    return asked["max_tokens"] == 1 and asked["temperature"] is None


def begin(request_id: int, prompt: list[int], asked: dict) -> None:
    try:
        _open[request_id] = array.array("q", prompt), asked
    except OverflowError:  # the engine is about to refuse such an id
        _open[request_id] = array.array("q", (token for token in prompt if abs(token) < 2**63)), asked


def end(request_id: int, finish: str, **what_happened) -> None:
    """Only a request's first end counts, and only in the process that began its entry."""
    if begun := _open.pop(request_id, None):
        prompt, asked = begun
        entry = _NOT_RUN | asked | what_happened | {"finish": finish, "kernel_is_edited": kernel.is_edited()}
        if "script" not in entry:
            entry["script"] = model.script_name(model.decode(prompt))
        _write(prompt, entry)


def _write(prompt: array.array, entry: dict) -> None:
    """The prompt gets a file of its own, so that a large one costs neither the server nor other readers much."""
    if folder := os.environ.get("RIG_DIR"):
        name = f"prompt-{uuid.uuid4().hex}.ids"
        Path(folder, name).write_bytes(prompt)
        with Path(folder, READ_AHEAD if only_reads(entry) else TURNS).open("a") as file:
            print(json.dumps(entry | {"prompt_file": name}), file=file)


def read(folder: Path, marker: str, name: str = TURNS) -> list[dict]:
    log = folder / name
    whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
    entries = [entry for entry in map(json.loads, whole_lines) if f"rig:{entry['script']} " == marker]
    for entry in entries:
        entry["prompt_tokens"] = array.array("q", (folder / entry.pop("prompt_file")).read_bytes()).tolist()
        entry["prompt"] = model.decode(entry["prompt_tokens"])
    return entries
