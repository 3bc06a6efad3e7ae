"""The config keys of the core, as one struct for each section. Backends and plugins declare their own keys."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tabby_core.api import JsonObject

Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]


class Network(Struct, frozen=True, kw_only=True):
    """The `network:` section: where the server listens, and who may connect."""

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 5000
    disable_auth: bool = False
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    sse_ping_interval: Annotated[float, Meta(ge=0)] = 5
    shutdown_seconds: Seconds = 30
    api_servers: tuple[str, ...] = ()
    disable_fetch_requests: bool = True
    allowed_fetch_hosts: tuple[str, ...] = ()
    access_log: bool = False


class Logging(Struct, frozen=True, kw_only=True):
    """The `logging:` section: how the log looks, and what it holds about each request beyond its outcome."""

    log_format: Literal["text", "json"] = "text"
    log_timestamps: bool = True
    log_prompt: bool = False
    log_generation_params: bool = False
    log_requests: bool = False
    log_generations: bool = False
    log_chat_completion_requests: bool = False  # TabbyAPI's name for `log_generations`
    max_generation_log_bytes: Positive = 256 * 2**20


class Limits(Struct, frozen=True, kw_only=True):
    """The `limits:` section, which bounds what one request or client may cost. docs/limits.md explains each key."""

    max_body_bytes: Positive = 32 * 2**20
    max_keyless_body_bytes: Positive = 64 * 2**10
    max_json_depth: Positive = 128
    max_messages: Positive = 20_000
    max_tools: Positive = 1024
    max_choices: Positive = 16
    max_stop_characters: Positive = 16_384
    max_waiting_requests: Annotated[int, Meta(ge=0)] = 1024
    max_requests_per_key: Positive | None = None
    max_render_seconds: Seconds = 10
    max_engine_silence_seconds: Seconds = 300
    max_client_silence_seconds: Seconds = 60
    max_header_bytes: Positive = 64 * 2**10
    max_request_seconds: Seconds = 30
    max_grammar_seconds: Seconds = 10
    max_images: Positive = 256
    max_image_pixels: Positive = 50_000_000
    max_fetch_seconds: Seconds = 10
    share_prompt_cache: bool = False


class PluginSettings(Struct, frozen=True, kw_only=True):
    """The `plugins:` section: which plugins must load, and which must not."""

    require: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()


class LoadingSettings(Struct, frozen=True, kw_only=True):
    """The keys of `model:` that concern all models together."""

    inline_model_loading: bool = False
    max_loaded_models: Positive | None = None
    use_dummy_models: bool = False
    dummy_model_names: tuple[str, ...] = ("gpt-3.5-turbo",)


class EmbeddingSettings(Struct, frozen=True, kw_only=True):
    """TabbyAPI's `embeddings:` section, which names one embedding model to load beside the others."""

    embedding_model_dir: str = "models"
    embedding_model_name: str | None = None
    embeddings_device: str | None = None


class AdapterSettings(Struct, frozen=True):
    """One item of `loras`."""

    name: str | int | None = None  # TabbyAPI's sample config has an item with a blank name
    scaling: Annotated[float, Meta(ge=-1e6, le=1e6)] | None = None


class FolderSettings(Struct, frozen=True, kw_only=True):
    """The keys of a model that the tabby_config.yml in its own folder may set too."""

    prompt_template: str | None = None
    template_vars_default: JsonObject = {}
    template_vars_force: JsonObject = {}
    force_enable_thinking: bool = False
    tool_format: str = "auto"
    reasoning: bool | Literal["auto"] = "auto"
    reasoning_extractor: str = "auto"
    reasoning_start_token: str = "auto"
    reasoning_end_token: str = "auto"
    start_in_reasoning: bool | Literal["auto", "always", "never"] = "auto"
    tool_calls_in_reasoning: bool = True
    reasoning_budget_tokens: Annotated[int, Meta(ge=-1)] | None = None
    reasoning_budget_message: str = ""
    constrain_tool_calls: bool = True
    show_response_format: bool = True
    speculation: bool = True
    override_preset: str | None = None
    sampler_overrides: JsonObject = {}  # on top of that preset
    sampling: JsonObject = {}  # TabbyAPI's second layer: another override_preset, and overrides beside it


class ModelSettings(FolderSettings, frozen=True, kw_only=True):
    """All the core's keys for one model. Those added here can be set only by the operator."""

    model_name: str | None = None
    model_dir: str = "models"
    alias: tuple[str, ...] = ()
    backend: str = "auto"
    load_on_start: bool = True
    idle_unload_seconds: Seconds | None = None
    preamble_cache_size: Annotated[float, Meta(ge=0, le=1e9)] = 4  # in GB
    escape_control_tokens: bool = True
    lora_dir: str = "loras"
    loras: tuple[AdapterSettings | str, ...] = ()
