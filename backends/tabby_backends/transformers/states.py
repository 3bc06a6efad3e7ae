"""Turns a slot's tensors and counters into bytes for the disk cache, and back.

The bytes are a safetensors file, in which one tensor holds JSON that describes how the others are nested. Reading them
yields only numbers, text, containers and tensors, so a file cannot run code.
"""

import json
from collections import defaultdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

_LAYOUT = "layout"


def dump_state(state: object) -> bytes:
    """Return the bytes of nested plain data and tensors. Raise `TypeError` if it holds anything else."""
    tensors: dict[str, Tensor] = {}

    def describe(value: object) -> object:
        """Return a value as JSON, in which anything but a scalar is a list that begins with its kind."""
        match value:
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                name = str(len(tensors))
                tensors[name] = value.to("cpu", copy=True).contiguous()
                return ["tensor", name, value.is_cpu]
            case torch.dtype():
                return ["dtype", str(value)]
            case torch.device():
                return ["device", value.type == "cpu"]
            case list() | tuple():
                return ["list" if isinstance(value, list) else "tuple", [describe(item) for item in value]]
            case dict() if type(value) is dict or getattr(value, "default_factory", None) is list:
                kind = "dict" if type(value) is dict else "dict of lists"
                return [kind, [[describe(key), describe(item)] for key, item in value.items()]]
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    layout = bytearray(json.dumps(describe(state)).encode())
    try:
        return safetensors.torch.save(tensors | {_LAYOUT: torch.frombuffer(layout, dtype=torch.uint8)})
    finally:
        tensors.clear()  # `describe` refers to itself, so the copies would otherwise wait for a garbage collection.


def load_state(data: bytes, device: torch.device) -> Any:
    """Return what `dump_state` was given. Tensors that were not on the CPU go to `device`."""
    tensors = safetensors.torch.load(data)
    return _build(json.loads(tensors.pop(_LAYOUT).numpy().tobytes()), tensors, device)


def _build(layout: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    match layout:
        case ["tensor", name, on_cpu]:
            return tensors[name] if on_cpu else tensors[name].to(device)
        case ["dtype", name]:
            dtypes = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
            return dtypes[name]
        case ["device", is_cpu]:
            return torch.device("cpu") if is_cpu else device
        case ["list" | "tuple" as kind, items]:
            built = [_build(item, tensors, device) for item in items]
            return built if kind == "list" else tuple(built)
        case ["dict" | "dict of lists" as kind, pairs]:
            entries = {_build(key, tensors, device): _build(item, tensors, device) for key, item in pairs}
            return entries if kind == "dict" else defaultdict(list, entries)
    return layout
