"""The backend's keys in a model's config."""

from typing import Annotated, Literal

from msgspec import Meta

from tabby_core.api import BackendSettings

Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class RemoteSettings(BackendSettings, frozen=True, kw_only=True):
    """The keys of the `remote` backend, which docs/backends/remote.md explains."""

    remote_url: str | None = None
    remote_model: str | None = None
    remote_api_key: str | None = None
    remote_engine: Literal["auto", "vllm", "sglang", "llama-server"] = "auto"
    remote_connect_timeout: Seconds = 10
    remote_read_timeout: Seconds = 300  # the longest silence, which the engine's queue and prefill must fit
    remote_retries: Annotated[int, Meta(ge=0, le=10)] = 2
    max_batch_size: Annotated[int, Meta(ge=1)] | None = None
    remote_grammar: Literal["auto", "gbnf", "lark", "none"] = "auto"

    def __repr__(self) -> str:
        return "RemoteSettings(...)"  # the key stays out of logs
