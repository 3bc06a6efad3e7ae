"""Picks one model, with all its shards, from a folder or repository that may hold many quantisations.

A file on disk is judged by its first bytes. One on the hub has only its name to go by.
"""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec import structs

from tabby_core.api import ModelSource, SetupError

DEFAULT_VARIANT = "Q4_K_M"  # llama.cpp's own tools have the same default.

_MAGIC = b"GGUF"
_HEAD_BYTES = 1024  # a header begins with the keys that say what the file is
# These are keys with their values. Between the two stand 4 bytes for the value's type and 8 for its length.
_COMPANION_HEAD = re.compile(
    rb"general\.architecture\x08\0{3}\x04\0{7}clip|general\.type\x08\0{3}[\x06\x07]\0{7}(mmproj|adapter|imatrix)"
)
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_COMPANION = re.compile(r"(^|[-_.])mmproj[-_.]|imatrix\.gguf$", re.IGNORECASE)
# These are llama.cpp's own markers. Letter case matters, because a whole model may have "-MTP-" in its name.
_DRAFT = re.compile(r"mtp-|dflash-|eagle3-|dspark-")
_UNFINISHED = re.compile(r"[-.](part|partial|incomplete|crdownload|download|tmp)$", re.IGNORECASE)


def is_gguf(file: Path) -> bool:
    """Return whether a file has the name or the first bytes of a GGUF file, and is no unfinished download."""
    if file.name.startswith("._") or _UNFINISHED.search(file.name):  # macOS leaves a hidden twin of each file
        return False
    return file.suffix.lower() == ".gguf" or (_head(file) or b"").startswith(_MAGIC)


def model_files(source: ModelSource) -> list[str]:
    """Return the GGUF files that are models, and not projectors, adapters, importance matrices or draft heads."""
    models = []
    for file in source.files:
        path = source.folder / file
        is_chosen = len(source.files) == 1 or file == source.variant  # It then counts, whatever its name looks like.
        is_ruled_out = not is_chosen and (_COMPANION.search(path.name) or _DRAFT.search(path.name))
        if is_gguf(path) and not is_ruled_out and not _COMPANION_HEAD.search(_head(path) or b""):
            models.append(file)
    return models


def _head(file: Path) -> bytes | None:
    """Return a file's first bytes, or None if it is not downloaded or cannot be read."""
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(_HEAD_BYTES)
    return None


def choose_shards(source: ModelSource) -> list[str]:
    """Return the files of the one model that the source stands for, or raise `SetupError` with the choices."""
    return _choose(source, model_files(source))


def _choose(source: ModelSource, files: list[str]) -> list[str]:
    """Return the shards of the model that `source.variant` names: a whole file name, or a word such as Q8_0."""
    models = {shards[0]: shards for shards in map(shards_of, files)}
    if not models:
        raise SetupError(f"{source.folder} holds no .gguf file that is a model")
    if len(models) == 1 and source.variant is None:
        return next(iter(models.values()))

    variant = source.variant or DEFAULT_VARIANT
    # The variant must match a whole word, because Q4_K is not Q4_K_M, and F16 is not BF16.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(variant)}(?![a-z0-9_])", re.IGNORECASE)
    matches = [variant] if variant in models else [first_shard for first_shard in models if word.search(first_shard)]
    if len(matches) == 1:
        return models[matches[0]]
    choices = ", ".join(sorted(matches or models))
    if source.variant and not matches:
        raise SetupError(f"no GGUF file has the quantisation {variant}; there are: {choices}")
    raise SetupError(f"name one GGUF file, or a quantisation as in owner/repository:Q8_0; there are: {choices}")


def variants_of(source: ModelSource) -> dict[str, str]:
    """Return the first file of each model by the shortest name that chooses it, such as Q8_0."""
    variants = {}
    files = model_files(source)
    for file in files:
        head = _head(source.folder / file)
        if head is not None and not head.startswith(_MAGIC):
            continue  # such as the pointer that Git leaves without LFS
        shard = _SHARD.fullmatch(file)
        stem = PurePosixPath(shard["stem"]).name if shard else PurePosixPath(file).stem
        # For model-Q8_0.gguf, these are Q8_0, model-Q8_0 and the whole name.
        for name in (re.split("[-.]", stem)[-1], stem, file):
            with suppress(SetupError):
                if _choose(structs.replace(source, variant=name), files)[0] == file:
                    variants[name] = file
                    break
    return variants


def shards_of(file: str) -> list[str]:
    """Return all the files of a model, given any one, such as model-00002-of-00003.gguf."""
    shard = _SHARD.fullmatch(file)
    if shard is None or not int(shard["count"]):
        return [file]
    return [f"{shard['stem']}-{index:05}-of-{shard['count']}.gguf" for index in range(1, int(shard["count"]) + 1)]
