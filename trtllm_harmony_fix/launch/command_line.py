"""Parses as much of `trtllm-serve`'s command line as the checks and recipes need. Upstream still parses all of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

OPTIONS_FILE = "extra_llm_api_options"
_OTHER_SUBCOMMANDS = re.compile(r"disaggregated\w*|mm_embedding_serve|embeddings|mooncake_\w+")
_TAKES_NO_VALUE = re.compile(r"trust_remote_code|grpc|help|telemetry|(enable|disable|allow|fail_fast|no)[_-].*")
_ALIASES = {
    "config": OPTIONS_FILE,
    "hf_revision": "revision",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cp_size": "context_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "kv_cache_free_gpu_memory_fraction": "free_gpu_memory_fraction",
}


def canonical(flag: str) -> str:
    return _ALIASES.get(flag, flag)


@dataclass
class CommandLine:
    model: str | None = None
    flags: dict[str, str | bool] = field(default_factory=dict)  # by canonical name
    # the arguments, without `serve` and the flag for the options file
    without_options_file: list[str] = field(default_factory=list)

    @property
    def host(self) -> str:
        return str(self.flags.get("host", "localhost"))

    @property
    def port(self) -> int | None:
        """The port, or None if --port is not a plain number from 1 to 65535. Upstream then judges the value."""
        text = str(self.flags.get("port", 8000))
        return int(text) if text.isascii() and text.isdigit() and 0 < int(text) < 65536 else None

    @classmethod
    def read(cls, arguments: Sequence[str]) -> "CommandLine | None":
        """Parses the arguments. Returns None for --help, and for any subcommand other than `serve`."""
        if "--help" in arguments or (arguments and _OTHER_SUBCOMMANDS.fullmatch(arguments[0])):
            return None
        line, remaining = cls(), list(arguments[1:] if arguments and arguments[0] == "serve" else arguments)
        while remaining:
            words = [remaining.pop(0)]
            flag, has_value, value = words[0].removeprefix("--").partition("=")
            if not words[0].startswith("-"):
                line.model = line.model or words[0]
            elif (
                has_value
                or not (flag and remaining)
                or _TAKES_NO_VALUE.fullmatch(flag)
                or remaining[0].startswith("--")
            ):
                line.flags[canonical(flag)] = value if has_value else True
            else:
                words.append(remaining.pop(0))
                line.flags[canonical(flag)] = words[1]
            if not (words[0].startswith("--") and canonical(flag) == OPTIONS_FILE):
                line.without_options_file += words
        return line
