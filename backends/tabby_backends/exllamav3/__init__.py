"""The `exllamav3` backend: EXL3 and unquantised safetensors models on a GPU.

Importing the library may compile its extension for minutes, so only `load` imports the modules that use it.
"""

import logging

from tabby_backends.exllamav3 import installation
from tabby_backends.exllamav3.settings import SIZE_KEYS, ExLlamaV3Settings
from tabby_core.api import Backend, Engine, ModelFacts, ModelSource, Progress, SetupError, hookimpl

log = logging.getLogger(__name__)

WIDTH_STEP = 128  # the library pads other widths, which not all of its architectures undo


class ExLlamaV3Backend(Backend[ExLlamaV3Settings]):
    name = "exllamav3"
    settings = ExLlamaV3Settings
    sections = ("draft_model", "memory")
    folder_keys = SIZE_KEYS
    load_keys = frozenset(ExLlamaV3Settings.__struct_fields__) - {"draft_model_dir"}

    def unavailable(self) -> str | None:
        return installation.problem()

    def score(self, source: ModelSource, settings: ExLlamaV3Settings) -> int:
        if not source.config or not self.weights(source):
            return 0
        text_config = source.config.get("text_config") or source.config
        quantisation = source.config.get("quantization_config") or text_config.get("quantization_config")
        if quantisation and quantisation.get("quant_method") == "exl3":
            return 90
        known = not installation.architectures().isdisjoint(source.config.get("architectures") or ())
        # A model that the library may fail on comes here only by name, or as the last resort.
        return 60 if known and not quantisation and text_config.get("hidden_size", 0) % WIDTH_STEP == 0 else 10

    def weights(self, source: ModelSource) -> list[str]:
        files = [name for name in source.files if name.endswith(".safetensors") and "/" not in name]
        # Some repositories hold the same weights a second time, in Mistral's own layout.
        return [name for name in files if not name.startswith("consolidated")]

    def load(self, source: ModelSource, facts: ModelFacts, settings: ExLlamaV3Settings, progress: Progress) -> Engine:
        if not installation.is_compiled():
            log.warning("exllamav3 has no prebuilt extension. The first load compiles it, which takes many minutes.")
        try:
            from tabby_backends.exllamav3.engine import ExLlamaV3Engine
            from tabby_backends.exllamav3.loading import LoadedModel
        except (ImportError, OSError, RuntimeError) as error:
            raise SetupError(f"exllamav3 cannot be imported: {error}. {installation.WHEEL_ADVICE}") from error

        return ExLlamaV3Engine(LoadedModel.load(source, settings, progress))


@hookimpl
def tabby_backends() -> list[ExLlamaV3Backend]:
    return [ExLlamaV3Backend()]
