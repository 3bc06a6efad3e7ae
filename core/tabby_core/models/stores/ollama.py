"""Reads Ollama's store.

Each model has a manifest at `manifests/HOST/NAMESPACE/MODEL/TAG`, or in newer releases under `manifests-v2`. It lists
layers, such as the weights and a projector, and each layer is the file `blobs/sha256-HASH`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, structs

from tabby_core.api import Adapter, JsonObject, SetupError
from tabby_core.models.files.folder import read_json, read_text, visible_paths
from tabby_core.models.stores.found import FoundModel, Store

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # that of the service which the installer for Linux sets up
DEPTH = 5  # of a manifest in the store

_TREES = ("manifests-v2", "manifests")  # Ollama prefers them in this order
_OWN_HOSTS = ("registry.ollama.ai", "ollama.com")
_HUB_HOSTS = ("hf.co", "huggingface.co")
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
_SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "presence_penalty", "frequency_penalty")
_SAMPLER_NAMES = {name: name for name in _SAMPLERS} | {"repeat_penalty": "repetition_penalty"}


class _Layer(Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(Struct):
    layers: list[_Layer] | None = None
    # A manifest may instead list one for each of Ollama's runners, either in place or by the digest of a blob.
    manifests: "list[_Manifest] | None" = None
    runner: str = ""
    digest: str = ""


def store_folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path("~/.ollama/models").expanduser(), SERVICE_STORE]


def is_store(folder: Path) -> bool:
    names = {path.name for path in visible_paths(folder)}
    return "blobs" in names and not names.isdisjoint(_TREES)


def models_in(folder: Path, store: Store) -> Iterator[FoundModel]:
    """Yield each model by the name that `ollama list` shows."""
    seen: set[str] = set()
    manifests = (path for tree in _TREES for path in sorted(folder.glob(f"{tree}/*/*/*/[!.]*")))
    for file in filter(Path.is_file, manifests):
        name, *other_names = _names(*file.parts[-4:])  # HOST/NAMESPACE/MODEL/TAG
        if name.lower() in seen:  # a model may be in both trees
            continue
        seen.add(name.lower())
        model = FoundModel(name=name, store=store, path=file, other_names=tuple(other_names))
        try:
            yield _with_layers(model, _layers(read_json(file, _Manifest), folder / "blobs"))
        except (SetupError, OSError) as error:
            yield structs.replace(model, error=str(error))


def _names(host: str, namespace: str, model: str, tag: str) -> list[str]:
    """Return a model's shortest name with its tag, such as qwen3:8b, and then its other spellings."""
    path = f"{namespace}/{model}"
    if host in _OWN_HOSTS:
        stems = [path, *(f"{own_host}/{path}" for own_host in _OWN_HOSTS)]
        if namespace == "library":
            stems.insert(0, model)
    else:
        stems = [f"{host.replace('%3A', ':')}/{path}"]  # a folder's name has %3A for the colon before a port
        if host in _HUB_HOSTS:
            stems.append(path)
    names = [f"{stem}:{tag}" for stem in stems]
    return names + stems if tag == "latest" else names


def _layers(manifest: _Manifest, blobs: Path) -> dict[str, list[Path]]:
    """Return the files of the layers by their kind, which is the last word of the media type."""
    files = defaultdict(list)
    for layer in _manifest_for_gguf(manifest, blobs).layers or ():
        files[layer.media_type.split(".")[-1]].append(_blob(blobs, layer.digest))
    return files


def _manifest_for_gguf(manifest: _Manifest, blobs: Path) -> _Manifest:
    """Return the first listed manifest that is for a runner of GGUF files and has layers, or else `manifest` itself."""
    for runner in ("llamacpp", "ollama"):
        for listed in manifest.manifests or ():
            if listed.runner != runner:
                continue
            # Only the manifests for the runners that were pulled have their files. One that is missing reads as empty.
            complete = listed if listed.layers else read_json(_blob(blobs, listed.digest), _Manifest)
            if complete.layers:
                return complete
    return manifest


def _blob(blobs: Path, digest: str) -> Path:
    if not (match := _DIGEST.fullmatch(digest)):
        raise SetupError(f"its manifest has {digest!r:.80} in place of a digest")
    return blobs / f"sha256-{match[1]}"


def _with_layers(model: FoundModel, layers: dict[str, list[Path]]) -> FoundModel:
    if not layers["model"]:
        raise SetupError("Ollama has no GGUF file of it, as it runs the model in its cloud or on MLX")
    if len(layers["model"]) > 1:
        raise SetupError("Ollama keeps it in several files, whose names llama.cpp cannot follow")
    if not all(file.is_file() for kind in ("model", "projector", "adapter") for file in layers[kind]):
        raise SetupError(f"one of its files is missing; run `ollama pull {model.name}` again")
    parameters = read_json(layers["params"][-1], JsonObject) if layers["params"] else {}
    return structs.replace(
        model,
        path=layers["model"][0],
        keys={"mmproj": layers["projector"][0].name} if layers["projector"] else {},
        adapters=tuple(Adapter(file.name, file) for file in layers["adapter"]),
        sampling={ours: parameters[theirs] for theirs, ours in _SAMPLER_NAMES.items() if theirs in parameters},
        system_message=read_text(layers["system"][-1]) if layers["system"] else "",
    )
