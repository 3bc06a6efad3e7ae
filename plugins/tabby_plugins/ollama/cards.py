"""Describes one model in Ollama's terms. This reads the model's files, so it runs on a worker thread."""

import hashlib
import re
import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from tabby_core.api import JsonObject, ModelInfo
from tabby_plugins.ollama.wire import timestamp

_CAPABILITIES = {
    "generate": "completion",
    "tools": "tools",
    "infill": "insert",
    "vision": "vision",
    "reasoning": "thinking",
    "embed": "embedding",
}
# Continue sends a suffix only if the template has Go's name for that field. In Jinja, this is a comment.
_TAKES_SUFFIX = "{# The server fills in code for a request with a .Suffix. #}"
_NEVER = 100 * 365 * 86400  # in seconds; as in Ollama, a model that stays loaded expires on a distant date

# By convention, a file's name has labels such as 8x7B and Q4_K_M.
_SIZE_LABEL = re.compile(r"(?<![\w.])(?:\d+x)?\d+(?:\.\d+)?[MBT](?![a-z0-9])", re.IGNORECASE)
_GGUF_TYPE = re.compile(r"(?<![a-z0-9])(?:[IT]?Q\d(?:_[a-z0-9]+)+|B?F16|F32|MXFP4)(?![a-z0-9])", re.IGNORECASE)
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class _Quantization(Struct):
    quant_method: str = ""
    bits: float | None = None


class _Config(Struct):
    """The keys of a model's config.json that a card shows."""

    model_type: str | None = None
    hidden_size: int | None = None
    dtype: str | None = None
    torch_dtype: str | None = None  # the older name of `dtype`
    quantization_config: _Quantization | None = None


class ModelCard:
    """What the routes say about one model. A weight file that is not on this machine counts for nothing."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._config = _read_config(model)
        self._family = self._config.model_type or model.architecture or "unknown"
        self._size = 0
        self._modified = 0.0
        for file in model.weight_files:
            with suppress(OSError):
                status = (model.folder / file).stat()
                self._size += status.st_size
                self._modified = max(self._modified, status.st_mtime)
        with suppress(OSError):
            self._modified = self._modified or model.folder.stat().st_mtime

    def for_tags(self) -> JsonObject:
        return self._entry() | {"modified_at": timestamp(self._modified)}

    def for_ps(self) -> JsonObject:
        """Return the entry for /api/ps, which lists loaded models. The size of the files stands in for their memory."""
        model = self._model
        seconds_left = _NEVER if model.seconds_until_unload is None else min(model.seconds_until_unload, _NEVER)
        return self._entry() | {
            "expires_at": timestamp(time.time() + seconds_left),
            "size_vram": 0 if model.device in ("cpu", "remote") else self._size,
            "context_length": model.context_length or 0,
        }

    def for_show(self) -> JsonObject:
        """Return the reply of /api/show. The keys of `model_info` are those of a GGUF file's metadata."""
        model, family = self._model, self._family
        facts = {
            "general.architecture": family,
            "general.basename": model.name,
            f"{family}.context_length": model.context_length,
            f"{family}.embedding_length": self._config.hidden_size,
        }
        return {
            "capabilities": [theirs for ours, theirs in _CAPABILITIES.items() if ours in model.capabilities],
            "model_info": {key: value for key, value in facts.items() if value is not None},
            "details": self._details(),
            "template": (model.template or "") + (_TAKES_SUFFIX if "infill" in model.capabilities else ""),
            "parameters": f"num_ctx {model.context_length}" if model.context_length else "",
            "modelfile": "",
            "modified_at": timestamp(self._modified),
        }

    def _entry(self) -> JsonObject:
        model = self._model
        name = model.name if ":" in model.name else f"{model.name}:latest"  # apps expect every name to have a tag
        # Hashing the weights would take minutes. This digest still tells models apart, and changes with their files.
        identity = msgspec.json.encode((model.name, model.weight_files, self._size, self._modified))
        digest = hashlib.sha256(identity).hexdigest()
        return {"name": name, "model": name, "size": self._size, "digest": digest, "details": self._details()}

    def _details(self) -> JsonObject:
        """Return Ollama's `details`. The number of parameters, and a GGUF file's type, are read from names."""
        model = self._model
        file = next(iter(model.weight_files), "")
        format_ = file.rpartition(".")[2].lower()
        if file.startswith("sha256-"):  # in Ollama's store, a GGUF file is named by its hash alone
            file, format_ = model.name, "gguf"
        return {
            "parent_model": "",
            "format": format_,
            "family": self._family,
            "families": [self._family],
            "parameter_size": _size_label(f"{file} {model.name} {model.folder.name}"),
            "quantization_level": _gguf_type(file) if format_ == "gguf" else _weight_type(self._config),
        }


def _read_config(model: ModelInfo) -> _Config:
    try:
        return msgspec.json.decode((model.folder / "config.json").read_text(encoding="utf-8-sig"), type=_Config)
    except (OSError, ValueError, msgspec.DecodeError):  # a GGUF model has no such file, and needs none
        return _Config()


def _size_label(names: str) -> str:
    # An underscore would hide the label in `llama_7b`, because the pattern takes it for part of a word.
    label = _SIZE_LABEL.search(names.replace("_", "-"))
    return label[0].upper().replace("X", "x") if label else ""


def _gguf_type(file: str) -> str:
    labels: list[str] = _GGUF_TYPE.findall(file)
    return labels[-1].upper() if labels else ""


def _weight_type(config: _Config) -> str:
    if quantization := config.quantization_config:
        method = quantization.quant_method.upper()
        return f"{method} {quantization.bits:g}bpw" if quantization.bits else method
    return _DTYPES.get(config.dtype or config.torch_dtype or "", "")
