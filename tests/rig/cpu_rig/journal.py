"""What reached the engine: the server's process writes it, and a test reads it."""

import array
import json
import os
import time
import uuid
from pathlib import Path

from cpu_rig import model

TURNS, READ_AHEAD = "engine.jsonl", "read-ahead.jsonl"
_SAMPLING = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n", "logprobs", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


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


def applied(args, params, fields) -> dict:
    """`fields` are the sampling values that this engine's sampler reads."""
    has_grammar = params.guided_decoding is not None and bool(args.guided_decoding_backend)
    return {"applied": [*fields, *["grammar"] * has_grammar]}


def only_reads(asked: dict) -> bool:
    """A request that reads ahead. Every HTTP route sets a temperature."""
    return asked["max_tokens"] == 1 and asked["temperature"] is None


def write(prompt: array.array, entry: dict) -> None:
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
        entry["prompt"] = model.ENCODING.decode(model.known(entry["prompt_tokens"]))
    return entries
