"""Runs a model on vLLM, SGLang or llama-server, through the engine's raw /v1/completions."""

from tabby_backends.remote.settings import RemoteSettings
from tabby_core.api import Backend, Engine, ModelFacts, ModelSource, Progress, hookimpl


class RemoteBackend(Backend[RemoteSettings]):
    """Serves every model whose config has a `remote_url`. It loads no weights."""

    name = "remote"
    settings = RemoteSettings

    def score(self, source: ModelSource, settings: RemoteSettings) -> int:
        return 100 if settings.remote_url else 0

    def load(self, source: ModelSource, facts: ModelFacts, settings: RemoteSettings, progress: Progress) -> Engine:
        from tabby_backends.remote.engine import RemoteEngine

        return RemoteEngine(source.folder.name, facts, settings)


@hookimpl
def tabby_backends() -> list[RemoteBackend]:
    return [RemoteBackend()]
