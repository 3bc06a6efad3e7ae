"""What each coding agent must be told in order to use a server, without a change to any of its files."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from tabby_core.api import JsonObject, SetupError

_KEY_VARIABLE = "TABBY_API_KEY"
_MOST_OUTPUT_TOKENS = 8192
_PATIENCE_MILLISECONDS = 3_600_000  # a CPU may take many minutes over an agent's first prompt, and sends nothing then
_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    *(f"ANTHROPIC_DEFAULT_{family}_MODEL" for family in ("FABLE", "OPUS", "SONNET", "HAIKU")),
)
# Each of these would send the requests elsewhere, or with the key of another service.
_CLAUDE_PROVIDERS = (
    "ANTHROPIC_API_KEY",
    *(f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS")),
)


@dataclass(frozen=True)
class Target:
    """The server and the model that an agent is to use."""

    url: str
    model: str
    context_length: int | None
    reads_images: bool

    @property
    def output_tokens(self) -> int:
        """The room that the agent keeps free for a reply."""
        return min(_MOST_OUTPUT_TOKENS, self.context_length // 8) if self.context_length else _MOST_OUTPUT_TOKENS


@dataclass(frozen=True)
class Setup:
    """An agent's settings, without the key."""

    variables: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Agent:
    """A program that `launch` can run. The key is never among its arguments, which other users can see."""

    program: str
    title: str
    package: str  # on npm
    key_variable: str
    setup: Callable[[Target], Setup]
    least_context: int  # the tokens of its own instructions and tools, with room to work
    # The user's settings may outrank the variables. This option then takes a file, {"env": ...}, that outranks those.
    settings_option: str = ""


def _claude(target: Target) -> Setup:
    variables = {"ANTHROPIC_BASE_URL": target.url} | dict.fromkeys(_CLAUDE_MODELS, target.model)
    if target.context_length:
        variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(target.context_length)
    variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(target.output_tokens)
    variables |= dict.fromkeys(("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"), str(_PATIENCE_MILLISECONDS))
    variables["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    return Setup(variables | dict.fromkeys(_CLAUDE_PROVIDERS, ""))


def _codex(target: Target) -> Setup:
    """Return a `-c KEY=VALUE` argument for each setting, which overrides Codex's config.toml."""
    provider = {
        "name": "tabby-core",
        "base_url": f"{target.url}/v1",
        "env_key": _KEY_VARIABLE,
        "wire_api": "responses",
        "stream_idle_timeout_ms": _PATIENCE_MILLISECONDS,
    }
    config: JsonObject = {"model": target.model, "model_provider": "tabby"}
    config["model_context_window"] = target.context_length
    config |= {f"model_providers.tabby.{key}": value for key, value in provider.items()}
    arguments: list[str] = []
    for key, value in config.items():
        if value:  # JSON's strings and numbers are TOML's too
            arguments += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return Setup(arguments=tuple(arguments))


def _opencode(target: Target) -> Setup:
    """Return opencode's config as one variable, on top of what the user has in that variable."""
    inputs = ["text", "image"] if target.reads_images else ["text"]
    model: JsonObject = {"modalities": {"input": inputs, "output": ["text"]}}
    if target.context_length:
        model["limit"] = {"context": target.context_length, "output": target.output_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "tabby-core",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}", "timeout": False},
        "models": {target.model: model},
    }
    name = f"tabby/{target.model}"
    # With no other provider enabled, a model that the user's config names for one task cannot take the work elsewhere.
    ours = {"provider": {"tabby": provider}, "enabled_providers": ["tabby"], "model": name, "small_model": name}
    try:
        config = json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}") | ours
    except (ValueError, TypeError):
        raise SetupError("OPENCODE_CONFIG_CONTENT is set, and is not a JSON object: correct it, or unset it") from None
    return Setup({"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


_AGENTS = (
    Agent("claude", "Claude Code", "@anthropic-ai/claude-code", "ANTHROPIC_AUTH_TOKEN", _claude, 32768, "--settings"),
    Agent("codex", "Codex", "@openai/codex", _KEY_VARIABLE, _codex, least_context=16384),
    Agent("opencode", "opencode", "opencode-ai", _KEY_VARIABLE, _opencode, least_context=16384),
)
AGENTS = {agent.program: agent for agent in _AGENTS}
