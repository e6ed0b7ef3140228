"""What each client must be told to use this server, in the form that it reads."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..check.client import KEY_VARIABLE
from ..serving.codex import CODEX_MODELS

_NO_KEY = "none"  # clients insist on a key, even if the server needs none
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_SHELL = "Paste this into the shell (bash or zsh) where you start"
# These sizes are in tokens. The first three are Claude Code's own limits.
_CLAUDE_MARGIN, _CLAUDE_REPLY, _CLAUDE_FILE = 13_000, 20_000, 25_000
_CLAUDE_FIRST_PROMPT, _CLAUDE_SUMMARY = 17_000, 6_000
_OPENCODE_REPLY = 20_000  # the most tokens that opencode keeps free below its limit on input


class Served(NamedTuple):
    url: str
    model: str  # with control characters escaped
    context: int
    needs_key: bool = False

    @property
    def longest_reply(self) -> int:
        """The limit on a reply, in tokens. Agents keep this much of the context free."""
        return min(self.context // 4, 32_000)

    @property
    def compacts_at(self) -> int:
        """The size at which an agent should compact.

        The rest of the context must hold a step, its result and the summary.
        """
        return self.context - min(self.context * 3 // 8, 32_768)


class ClientSettings(NamedTuple):
    format: str
    text: str
    variables: Mapping[str, str] = {}
    key_variable: str | None = None  # a further variable, which must be set to the user's API key


class ClientKind(NamedTuple):
    switch: str  # the switch for the route that this client uses
    settings: Callable[[Served], ClientSettings]
    advice: str
    has_long_prompt: bool = False


def _exports(served: Served, key_variable: str, **variables: str) -> ClientSettings:
    variables |= {} if served.needs_key else {key_variable: _NO_KEY}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += [f'export {key_variable}="${KEY_VARIABLE}"'] if served.needs_key else []
    return ClientSettings("shell", "\n".join(lines), variables, key_variable if served.needs_key else None)


def _claude_window(served: Served) -> int:
    """The context window to declare to Claude Code.

    Claude Code compacts at its window less the reply and a fixed margin, and has no setting to compact later. In a
    small context that point is below its own first prompt, so it would compact at every step and then give up. It is
    then given a larger window, with which it still compacts in time for the summary to fit.
    """
    compacts_at = min(served.context - _CLAUDE_SUMMARY, 2 * _CLAUDE_FIRST_PROMPT)
    if compacts_at <= _CLAUDE_FIRST_PROMPT:
        return served.context  # no window would help
    return max(served.context, compacts_at + _CLAUDE_MARGIN + min(served.longest_reply, _CLAUDE_REPLY))


def _claude(served: Served) -> ClientSettings:
    return _exports(
        served,
        "ANTHROPIC_AUTH_TOKEN",
        ANTHROPIC_BASE_URL=served.url,
        ANTHROPIC_MODEL=served.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": served.model for size in ("OPUS", "SONNET", "HAIKU")},
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(_claude_window(served)),
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=str(served.longest_reply),
        CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS=str(min(served.context // 5, _CLAUDE_FILE)),
        # Each of these three would change the start of the prompt in mid-conversation, or needs Anthropic's servers.
        CLAUDE_CODE_ATTRIBUTION_HEADER="0",
        CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS="1",
        ENABLE_TOOL_SEARCH="false",
    )


def _codex(served: Served) -> ClientSettings:
    """Codex's settings, as TOML.

    Printable text is quoted in TOML as it is in JSON. The keys are dotted, because a `[table]` header would take in the
    lines that follow in the user's file.
    """
    values = {
        "model": served.model,
        "model_provider": "trtllm",
        "model_context_window": served.context,
        "model_auto_compact_token_limit": served.compacts_at,
        "web_search": "disabled",
        "model_providers.trtllm.name": "TensorRT-LLM",
        "model_providers.trtllm.base_url": f"{served.url}/v1",
        "model_providers.trtllm.wire_api": "responses",
        "model_providers.trtllm.model_catalog_url": served.url + CODEX_MODELS,
    } | ({"model_providers.trtllm.env_key": KEY_VARIABLE} if served.needs_key else {})
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    return ClientSettings("toml", "\n".join(lines))


def _opencode(served: Served) -> ClientSettings:
    """opencode's settings, as JSON.

    opencode compacts when the conversation is within one reply of `limit.input`. It does not count the newest tool
    result, so the context must have room for that result beyond the limit.
    """
    longest_input = served.compacts_at + min(served.longest_reply, _OPENCODE_REPLY)
    model = {
        "reasoning": True,
        "limit": {"context": served.context, "input": longest_input, "output": served.longest_reply},
        "options": {"reasoningSummary": "auto", "include": ["reasoning.encrypted_content"]},
    }
    provider = {
        "npm": "@ai-sdk/openai",
        "name": "TensorRT-LLM",
        "options": {"baseURL": f"{served.url}/v1", "apiKey": _NO_KEY},
        "models": {served.model: model},
    }
    text = json.dumps({"model": f"trtllm/{served.model}", "provider": {"trtllm": provider}}, indent=2)
    # opencode would put a file's or a variable's content in place of {file:...} and {env:...}.
    text = _JSON_STRING.sub(lambda string: string[0].replace("{", r"\u007b"), text)
    if served.needs_key:
        text = text.replace(f'"apiKey": "{_NO_KEY}"', f'"apiKey": "{{env:{KEY_VARIABLE}}}"')
    return ClientSettings("json", text)


def _aider(served: Served) -> ClientSettings:
    return _exports(
        served,
        KEY_VARIABLE,
        OPENAI_API_BASE=f"{served.url}/v1",
        AIDER_MODEL=f"openai/{served.model}",
        # For a model that it does not know, aider would warn, drop --reasoning-effort, have whole files written again,
        # and sum up the chat at 1024 tokens.
        AIDER_SHOW_MODEL_WARNINGS="false",
        AIDER_CHECK_MODEL_ACCEPTS_SETTINGS="false",
        AIDER_EDIT_FORMAT="diff",
        AIDER_MAX_CHAT_HISTORY_TOKENS=str(served.context // 8),
    )


def _open_webui(served: Served) -> ClientSettings:
    return _exports(
        served,
        KEY_VARIABLE,
        OPENAI_API_BASE_URL=f"{served.url}/v1",
        DEFAULT_MODELS=served.model,
    )


def _anthropic(served: Served) -> ClientSettings:
    return _exports(served, "ANTHROPIC_API_KEY", ANTHROPIC_BASE_URL=served.url)


def _openai(served: Served, **more: str) -> ClientSettings:
    return _exports(served, KEY_VARIABLE, OPENAI_BASE_URL=f"{served.url}/v1", **more)


def _openai_agents(served: Served) -> ClientSettings:
    return _openai(served, OPENAI_DEFAULT_MODEL=served.model, OPENAI_AGENTS_DISABLE_TRACING="1")


def _langchain(served: Served) -> ClientSettings:
    # LangChain's async streams give up after two minutes without a chunk, and a keep-alive line is not a chunk.
    return _openai(served, LANGCHAIN_OPENAI_STREAM_CHUNK_TIMEOUT_S="0")


_CLAUDE = ClientKind("messages", _claude, f"{_SHELL} `claude`.", has_long_prompt=True)
_PROGRAM = f"{_SHELL} your program."
CLIENTS: Mapping[str, ClientKind] = {
    "claude": _CLAUDE,
    "claude-code": _CLAUDE,
    "codex": ClientKind("responses", _codex, "Put this at the top of ~/.codex/config.toml.", has_long_prompt=True),
    "opencode": ClientKind(
        "responses", _opencode, "Save this as opencode.json, in your project or in ~/.config/opencode.", True
    ),
    "aider": ClientKind("chat", _aider, f"{_SHELL} `aider`."),
    "open-webui": ClientKind(
        "chat",
        _open_webui,
        f"{_SHELL} `open-webui serve`. If it has run before, add the URL under Admin Settings, Connections instead.",
    ),
    "anthropic": ClientKind("messages", _anthropic, _PROGRAM),
    "openai": ClientKind("chat", _openai, _PROGRAM),
    "openai-agents": ClientKind("responses", _openai_agents, _PROGRAM),
    "ai-sdk": ClientKind("responses", _openai, _PROGRAM),
    "langchain": ClientKind("chat", _langchain, _PROGRAM),
    "litellm": ClientKind("chat", _openai, f"{_PROGRAM} There, put `openai/` before the model's name."),
    "pydantic-ai": ClientKind("responses", _openai, f"{_PROGRAM} There, put `openai:` before the model's name."),
}
