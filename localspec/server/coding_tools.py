"""How each coding tool is pointed at a server, without a change to any of its own files.

Settings go into its arguments, its environment and a folder of ours. The key is never an argument,
which other users could read.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from localspec.config import KEY_VARIABLE
from localspec.pipeline.forgetting import reply_reserve

_PATIENCE_MS = 3_600_000  # A CPU may take many minutes over an agent's first prompt.
_CLOUDS = (
    "BEDROCK",
    "VERTEX",
    "FOUNDRY",
    "MANTLE",
    "GATEWAY",
    "ANTHROPIC_AWS",
    "ANTHROPIC_GOOGLE_CLOUD",
)


class Endpoint(NamedTuple):
    url: str
    key: str
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        return reply_reserve(self.context)


class Invocation(NamedTuple):
    arguments: list[str]
    environment: Mapping[str, str]


class CodingTool(NamedTuple):
    install: str
    configure: Callable[[Endpoint, Path], Invocation]


def _claude(server: Endpoint, folder: Path) -> Invocation:
    roles = ("", "SMALL_FAST_", *(f"DEFAULT_{each}_" for each in ("OPUS", "SONNET", "HAIKU")))
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "ANTHROPIC_API_KEY": "",
        **{f"ANTHROPIC_{role}MODEL": server.model for role in roles},
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLOUDS},
        "CLAUDE_CODE_SUBAGENT_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
    }
    # The `env` of the user's settings overrides the environment, and this file overrides that.
    return Invocation(["--settings", _saved(folder, {"env": environment})], environment)


def _codex(server: Endpoint, _: Path) -> Invocation:
    provider = {
        "name": "localspec",
        "base_url": f"{server.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
    }
    settings = {
        "model": server.model,
        "model_provider": "localspec",
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - server.reply_tokens,
        "web_search": "disabled",
        **{f"model_providers.localspec.{name}": value for name, value in provider.items()},
    }
    values = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return Invocation(
        [word for each in values for word in ("-c", each)], {KEY_VARIABLE: server.key}
    )


def _aider(server: Endpoint, folder: Path) -> Invocation:
    name = f"openai/{server.model}"
    limits = {
        "max_input_tokens": server.context - server.reply_tokens,
        "max_output_tokens": server.reply_tokens,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    arguments = [word for role in ("", "weak-", "editor-") for word in (f"--{role}model", name)]
    arguments += ["--openai-api-base", f"{server.url}/v1", "--timeout", str(_PATIENCE_MS // 1000)]
    arguments += ["--model-metadata-file", _saved(folder, {name: limits})]
    return Invocation(
        arguments, dict.fromkeys(("OPENAI_API_KEY", "AIDER_OPENAI_API_KEY"), server.key)
    )


def _opencode(server: Endpoint, _: Path) -> Invocation:
    limit = {"context": server.context, "output": server.reply_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "localspec",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.key, "timeout": _PATIENCE_MS},
        "models": {server.model: {"name": server.model, "tool_call": True, "limit": limit}},
    }
    name = f"localspec/{server.model}"
    settings = {"provider": {"localspec": provider}, "model": name, "small_model": name}
    return Invocation([], {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


def _saved(folder: Path, settings: object) -> str:
    (path := folder / "settings.json").write_text(json.dumps(settings))
    return str(path)


CODING_TOOLS = {
    "claude": CodingTool("npm install -g @anthropic-ai/claude-code", _claude),
    "codex": CodingTool("npm install -g @openai/codex", _codex),
    "aider": CodingTool("pipx install aider-chat", _aider),
    "opencode": CodingTool("npm install -g opencode-ai", _opencode),
}
