"""Finds the files that are loaded with a model, such as its vision projector and its LoRA adapters.

A projector's file does not say which model it was made for, and llama.cpp checks only that their widths agree. So the
file names decide, since one folder may hold many models.
"""

import re
from pathlib import Path, PurePosixPath

from msgspec import Struct, structs

from tabby_backends.llamacpp.files import choose_shards, is_gguf, model_files
from tabby_core.api import Adapter, ModelSource, SetupError

_PROJECTOR = re.compile(r"(.*[-_.])?mmproj([-_.].*)?\.gguf", re.IGNORECASE)
# A model's name ends where the file's quantisation, shard number or extension begins.
_NAME_END = re.compile(r"(?<![a-z0-9])([it]?q\d|(bf|f|fp|mxfp|nvfp)\d+(?![a-z0-9])|\d{5}-of-|gguf$)")
_FILLER_WORDS = frozenset({"mmproj", "model", "ggml", "ud", "i1"})
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")  # best first; F16 is exact enough, and fast on every device


class Companions(Struct, frozen=True):
    """The GGUF files that are loaded with a model."""

    draft_model: Path | None = None
    projector: Path | None = None
    adapters: tuple[Adapter, ...] = ()

    def byte_count(self) -> int:
        files = [self.draft_model, self.projector, *(adapter.path for adapter in self.adapters)]
        return sum(file.stat().st_size for file in files if file)


def projectors(source: ModelSource) -> list[str]:
    """Return all the projectors that lie with the model, including those of other models."""
    return [file for file in _with_neighbours(source).files if _PROJECTOR.fullmatch(PurePosixPath(file).name)]


def choose_projector(source: ModelSource) -> str | None:
    """Return the projector with the model's name. A lone model also takes one with a shorter, longer or no name."""
    own_words = _name_words(choose_shards(source)[0])
    candidates = {file: _name_words(file) for file in projectors(source)}
    fitting = [file for file, words in candidates.items() if words == own_words]
    if not fitting and all(_name_words(file) == own_words for file in model_files(_with_neighbours(source))):
        fitting = [file for file, words in candidates.items() if words <= own_words or words >= own_words]
    return min(fitting, key=lambda file: (_rank_of_precision(file), file), default=None)


def adapter_file(adapter: Adapter) -> Adapter:
    """Return the adapter with the path of its GGUF file, or raise `SetupError`."""
    files = sorted(adapter.path.iterdir()) if adapter.path.is_dir() else [adapter.path]
    gguf_files = [file for file in files if is_gguf(file)]
    if len(gguf_files) == 1:
        return structs.replace(adapter, path=gguf_files[0])
    if gguf_files:
        choices = ", ".join(f"{adapter.name}/{file.name}" for file in gguf_files)
        raise SetupError(f"the LoRA folder '{adapter.name}' holds several GGUF files, so name one of them: {choices}")
    folder = adapter.path if adapter.path.is_dir() else adapter.path.parent
    raise SetupError(
        f"the LoRA '{adapter.name}' has no GGUF file, and llama.cpp reads no other kind. Convert a PEFT adapter with "
        f"llama.cpp's script: python convert_lora_to_gguf.py --base BASE_MODEL_FOLDER {folder}"
    )


def _with_neighbours(source: ModelSource) -> ModelSource:
    """Add the other files of the folder, if the operator named a single file."""
    if len(source.files) != 1:
        return source
    files = sorted({*source.files, *(file.name for file in source.folder.glob("*.[gG][gG][uU][fF]") if is_gguf(file))})
    return structs.replace(source, files=tuple(files))


def _name_words(file: str) -> frozenset[str]:
    """Return the words that tell one model from another: qwen2.5, vl and 3b for mmproj-Qwen2.5-VL-3B-f16.gguf."""
    name = _NAME_END.split(PurePosixPath(file).name.lower())[0]
    return frozenset(re.findall(r"\d+\.\d+[a-z]*|[a-z]+\d+\.\d+|[^\W_]+", name)) - _FILLER_WORDS


def _rank_of_precision(file: str) -> int:
    for rank, precision in enumerate(_PRECISIONS):
        if re.search(rf"(?<![a-z0-9]){precision}(?![a-z0-9])", file.lower()):
            return rank
    return len(_PRECISIONS)  # A file that names none of them comes last.
