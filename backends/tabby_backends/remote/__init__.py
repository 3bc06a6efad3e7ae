"""Runs a model on vLLM, SGLang or llama-server, through the engine's routes for raw prompts and embeddings."""

from tabby_backends.common.embedding.files import task_of_files
from tabby_backends.remote.settings import RemoteSettings
from tabby_core.api import Backend, Engine, ModelFacts, ModelSource, Progress, Task, hookimpl


class RemoteBackend(Backend[RemoteSettings]):
    """Serves every model whose config has a `remote_url`. It loads no weights."""

    name = "remote"
    settings = RemoteSettings

    def score(self, source: ModelSource, settings: RemoteSettings) -> int:
        return 100 if settings.remote_url else 0

    def task_of(self, source: ModelSource, settings: RemoteSettings) -> Task:
        return task_of_files(source)

    def has_vision(self, source: ModelSource, settings: RemoteSettings) -> bool:
        return source.config.get("vision_config") is not None

    def load(self, source: ModelSource, facts: ModelFacts, settings: RemoteSettings, progress: Progress) -> Engine:
        # These are imported late, because their HTTP client would slow the start of every command.
        from tabby_backends.remote.embedding_engine import RemoteEmbeddingEngine
        from tabby_backends.remote.engine import RemoteEngine

        if settings.task in ("embed", "rank"):
            return RemoteEmbeddingEngine(source, settings)
        return RemoteEngine(source.folder, facts, settings)


@hookimpl
def tabby_backends() -> list[RemoteBackend]:
    return [RemoteBackend()]
