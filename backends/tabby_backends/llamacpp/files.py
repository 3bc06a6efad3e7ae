"""Picks one model, with all its shards, from a folder or repository that may hold many quantisations."""

import re
from contextlib import suppress
from pathlib import PurePosixPath

from msgspec import structs

from tabby_core.api import ModelSource, SetupError

DEFAULT_VARIANT = "Q4_K_M"  # llama.cpp's own tools have the same default.

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_COMPANION = re.compile(r"(^|[-_.])mmproj[-_.]|imatrix\.gguf$", re.IGNORECASE)
# These are llama.cpp's own markers. Letter case matters, because a whole model may have "-MTP-" in its name.
_DRAFT = re.compile(r"mtp-|dflash-|eagle3-|dspark-")


def model_files(source: ModelSource) -> list[str]:
    """Return the GGUF files that are models, and not vision projectors, importance matrices or draft heads.

    A file counts whatever its name looks like if it is the source's only file, or if the variant names it in full.
    """
    files = [file for file in source.files if file.lower().endswith(".gguf")]
    return [file for file in files if len(source.files) == 1 or file == source.variant or not _is_companion(file)]


def _is_companion(file: str) -> bool:
    name = PurePosixPath(file).name
    return bool(_COMPANION.search(name) or _DRAFT.search(name))


def choose_shards(source: ModelSource) -> list[str]:
    """Return the files of the one model that the source stands for, or raise `SetupError` with the choices."""
    models = {shards[0]: shards for shards in map(shards_of, model_files(source))}
    if not models:
        raise SetupError(f"{source.folder} holds no .gguf file that is a model")
    if len(models) == 1 and source.variant is None:
        return next(iter(models.values()))

    variant = source.variant or DEFAULT_VARIANT
    # The variant must match a whole word, because Q4_K is not Q4_K_M, and F16 is not BF16.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(variant)}(?![a-z0-9_])", re.IGNORECASE)
    matches = [first for first in models if first == variant] or [first for first in models if word.search(first)]
    if len(matches) == 1:
        return models[matches[0]]
    choices = ", ".join(sorted(matches or models))
    if source.variant and not matches:
        raise SetupError(f"no GGUF file has the quantisation {variant}; there are: {choices}")
    raise SetupError(f"name one GGUF file, or a quantisation as in owner/repository:Q8_0; there are: {choices}")


def variants_of(source: ModelSource) -> dict[str, str]:
    """Return the first file of each model by the shortest name that chooses it, such as Q8_0."""
    variants = {}
    for file in source.files:
        stem = PurePosixPath(shard["stem"]).name if (shard := _SHARD.fullmatch(file)) else PurePosixPath(file).stem
        for name in (re.split("[-.]", stem)[-1], stem):
            with suppress(SetupError):
                if choose_shards(structs.replace(source, variant=name))[0] == file:
                    variants[name] = file
                    break
    return variants


def shards_of(file: str) -> list[str]:
    shard = _SHARD.fullmatch(file)
    if shard is None or not int(shard["count"]):
        return [file]
    return [f"{shard['stem']}-{index:05}-of-{shard['count']}.gguf" for index in range(1, int(shard["count"]) + 1)]
