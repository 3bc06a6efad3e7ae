"""Reads a model folder in Hugging Face's layout. It reads only data, and never runs a model's own code."""

import json
import logging
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tabby_core.api import AddedToken, JsonObject, ModelFacts, ModelSource, SetupError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class _Token(Struct):
    content: str
    id: int = -1
    special: bool = False


class _TokenizerFile(Struct):
    added_tokens: list[_Token] = []


class _NamedTemplate(Struct):
    name: str
    template: str


class _TokenizerConfig(Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    chat_template: str | list[_NamedTemplate] | None = None
    response_template: Any = None
    response_schema: Any = None


def is_path(name: str) -> bool:
    """Return whether a client's name for a file or a folder could lead out of the folder in which it is looked up."""
    return name == ".." or PureWindowsPath(name).name != name  # that class knows both / and \ as separators


def visible_paths(folder: Path) -> list[Path]:
    """Return a folder's files and subfolders in order, without those that are hidden or cannot be read."""
    try:
        listed = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        _warn_once(folder, error.strerror)
        return []
    paths = []
    for path in listed:
        try:
            path.stat()
            paths.append(path)
        except OSError as error:
            _warn_once(path, error.strerror)
    return paths


@cache
def _warn_once(path: Path, reason: str | None) -> None:
    logger.warning("%s is skipped, as it cannot be read: %s", path, reason)


def local_source(path: Path, model_dir: Path = Path("models")) -> ModelSource:
    if path.is_file():
        return ModelSource(path.parent, (path.name,), model_dir=model_dir)
    return ModelSource(path, files_in(path), read_json(path / "config.json", JsonObject), model_dir=model_dir)


def files_in(folder: Path) -> tuple[str, ...]:
    """Return the names of the files in a model's folder and in its subfolders."""
    two_levels = (*folder.glob("*"), *folder.glob("*/*"))
    return tuple(sorted(file.relative_to(folder).as_posix() for file in two_levels if file.is_file()))


def read_facts(folder: Path) -> ModelFacts:
    config = read_json(folder / "config.json", JsonObject)
    text_config = config.get("text_config") or config  # a multimodal model nests its language model's keys
    tokenizer_config = read_json(folder / "tokenizer_config.json", _TokenizerConfig)

    tokens_by_id = tokenizer_config.added_tokens_decoder
    added = {token.content: AddedToken(id_, token.special) for id_, token in tokens_by_id.items()}
    for token in read_json(folder / "tokenizer.json", _TokenizerFile).added_tokens:
        added[token.content] = AddedToken(token.id, token.special)

    generation_config = read_json(folder / "generation_config.json", JsonObject)
    stops = _eos_ids(generation_config) + _eos_ids(text_config)
    named = _named_tokens(folder)
    if named.get("eos_token") in added:
        stops.append(added[named["eos_token"]].id)

    sampling = {key: generation_config[key] for key in _SAMPLERS + _PENALTIES if generation_config.get(key) is not None}
    if generation_config.get("do_sample") is False:
        sampling["temperature"] = 0

    # Some models state how their replies are to be parsed, under either of these keys.
    response_template = tokenizer_config.response_template or tokenizer_config.response_schema
    return ModelFacts(
        chat_templates=_templates(folder, tokenizer_config),
        added_tokens=added,
        named_tokens=named,
        stop_token_ids=tuple(dict.fromkeys(stops)),
        architecture=next(iter(config.get("architectures") or ()), ""),
        context_length=text_config.get("max_position_embeddings") or text_config.get("n_positions"),
        sampling=sampling,
        response_template=response_template if isinstance(response_template, dict) else {},
    )


def _eos_ids(config: JsonObject) -> list[int]:
    given = config.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    return [id_ for id_ in ids if isinstance(id_, int) and id_ >= 0]


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {file}: {error}") from error


def read_json(file: Path, shape: type[T]) -> T:
    """Read a JSON file as the type `shape`. A missing file counts as an empty object."""
    try:
        # The standard decoder is used because transformers may write Infinity, which msgspec refuses.
        return msgspec.convert(json.loads(read_text(file)) if file.is_file() else {}, shape, str_keys=True)
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"{file} is not valid: {error}. Fix the file, or download it again.") from error


def _named_tokens(folder: Path) -> dict[str, str]:
    """Return the tokens that templates use by name, such as `eos_token`."""
    named: dict[str, Any] = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        entries = read_json(folder / file, JsonObject)
        if isinstance(entries.get("extra_special_tokens"), dict):
            entries |= entries["extra_special_tokens"]
        named |= {key: value for key, value in entries.items() if value}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in texts.items() if key.endswith("_token") and isinstance(value, str)}


def _templates(folder: Path, tokenizer_config: _TokenizerConfig) -> dict[str, str]:
    """Return the model's chat templates by name. As in transformers, .jinja files take precedence over JSON."""
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(file) for name, file in files.items()}
    inline = tokenizer_config.chat_template or read_json(folder / "chat_template.json", _TokenizerConfig).chat_template
    if isinstance(inline, str):
        return {"default": inline}
    return {entry.name: entry.template for entry in inline or ()}
