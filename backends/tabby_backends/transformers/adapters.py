"""Merges LoRA adapters into a model's weights, so that they cost nothing in a forward pass.

Each adapter's change to a weight is measured from the base model and multiplied by the adapter's scaling. The changes
are added up in float32, and rounded to the model's dtype once.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tabby_backends.common.adapters import refusal
from tabby_backends.transformers.adapter_files import AdapterFiles

# By the end of a tensor's name: the parameter that it changes, and its role. LoRA adds the product `up @ down`. DoRA
# also has a `magnitude` for each row. A `whole` tensor replaces the parameter.
_ROLES = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_embedding_A": ("weight", "down"),
    "lora_embedding_B": ("weight", "up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "lora_B.bias": ("bias", "up"),
    "base_layer.weight": ("weight", "whole"),
    "base_layer.bias": ("bias", "whole"),
}
# These parts of a layer's name differ between versions of transformers, and between a model with and without vision.
_WRAPPERS = {"model", "language_model", "text_model"}
_VISION_LAYER = re.compile("vision|visual|multi_modal")
_PLAIN_DTYPES = {torch.float32, torch.float16, torch.bfloat16}


@dataclass(frozen=True)
class _Change:
    """What one adapter does to one parameter of a layer."""

    files: AdapterFiles
    layer: str  # as the adapter names it
    parameter: str
    parts: dict[str, Tensor]  # by role

    def difference(self, base: Tensor, *, transposed: bool) -> Tensor:
        """Return the adapted parameter minus `base`. A `transposed` weight has a row for each input."""
        parts = {role: tensor.to(base.device, torch.float32) for role, tensor in self.parts.items()}
        adapted = parts.pop("whole", base)  # peft saves `modules_to_save` and trained biases whole.
        self._require_shape(adapted.shape, base.shape)
        if parts and self.parameter == "bias":
            self._require_shape(parts["up"].shape, base.shape)
            # lora_B's own bias is scaled like the product, by a factor that depends on the rank: lora_A's row count.
            rank = len(self.files.tensors.get(f"{self.layer}.lora_A.weight", ())) or 1
            adapted = adapted + self.files.factor(self.layer, rank) * parts["up"]
        elif parts:
            adapted = self._with_product(adapted.T, parts).T if transposed else self._with_product(adapted, parts)
        difference = (adapted - base) * self.files.adapter.scaling
        if not difference.isfinite().all():
            raise refusal(self.files.adapter, f"it gives {self.layer} weights that are infinite or not a number")
        return difference

    def _with_product(self, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        """Return `weight + factor * up @ down`. A convolution's further axes are flattened for the product."""
        expected = {"down", "up", "magnitude"} if self.files.config.use_dora else {"down", "up"}
        if parts.keys() != expected or min(parts["down"].ndim, parts["up"].ndim) < 2:
            needed = "lora_A, lora_B and DoRA's magnitudes" if self.files.config.use_dora else "lora_A and lora_B"
            raise refusal(self.files.adapter, f"its tensors for {self.layer} are not exactly {needed}")
        down, up = parts["down"], parts["up"].flatten(1)
        rank = len(down)
        if rank == 0 or up.shape[1] != rank:
            raise refusal(self.files.adapter, f"lora_A and lora_B of {self.layer} are not of one rank")
        self._require_shape((len(up), *down.shape[1:]), weight.shape)
        rows = torch.addmm(weight.flatten(1), up, down.flatten(1), alpha=self.files.factor(self.layer, rank))
        if "magnitude" in parts:  # DoRA keeps each row's direction, and gives it a trained length.
            self._require_shape((parts["magnitude"].numel(),), (len(rows),))
            rows *= parts["magnitude"].reshape(-1, 1) / rows.norm(dim=1, keepdim=True)
        return rows.reshape(weight.shape)

    def _require_shape(self, given: Sequence[int], needed: Sequence[int]) -> None:
        if tuple(given) != tuple(needed):
            reason = f"it has the shape {list(given)} for {self.layer}, where the model has {list(needed)}"
            raise refusal(self.files.adapter, f"{reason}, so it was trained for another model")


@torch.no_grad()
def merge_adapters(model: Any, adapters: Sequence[AdapterFiles], *, text_only: bool) -> None:
    """Change the model's weights, or raise `SetupError`. With `text_only`, absent vision layers are skipped."""
    changes: dict[tuple[nn.Module, str], list[_Change]] = defaultdict(list)
    for files in adapters:
        for layer, change in _changes(model, files, text_only=text_only):
            changes[layer, change.parameter].append(change)
    for (layer, name), parameter_changes in changes.items():
        old = _parameter(model, layer, parameter_changes[0])
        base = old.float()
        # These two kinds of layer have a row for each input, where a linear layer has one for each output.
        transposed = isinstance(layer, nn.Embedding | Conv1D)
        merged = sum((change.difference(base, transposed=transposed) for change in parameter_changes), start=base)
        # The parameter is replaced and not overwritten, because tied embeddings share it with a layer that must stay.
        setattr(layer, name, nn.Parameter(merged.to(old.dtype).contiguous(), requires_grad=False))


def _changes(model: Any, files: AdapterFiles, *, text_only: bool) -> list[tuple[nn.Module, _Change]]:
    """Pair each of an adapter's changes with its layer, found by its exact name or else by a unique short name."""
    layers = dict(model.named_modules())
    by_short_name = defaultdict(list)
    for name, layer in layers.items():
        by_short_name[_short_name(name)].append(layer)
    changes = []
    for change in _grouped(files):
        candidates = [layers[change.layer]] if change.layer in layers else by_short_name[_short_name(change.layer)]
        if len(candidates) == 1:
            changes.append((candidates[0], change))
        elif not (text_only and _VISION_LAYER.search(change.layer)):
            raise refusal(files.adapter, f"it has tensors for {change.layer}, and the model has no such layer")
    if not changes:
        raise refusal(files.adapter, "it has no tensor for any layer that is loaded")
    return changes


def _grouped(files: AdapterFiles) -> Iterator[_Change]:
    groups: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in files.tensors.items():
        layer, parameter, role = _parse_tensor_name(name)
        groups[layer, parameter][role] = tensor
    return (_Change(files, layer, parameter, parts) for (layer, parameter), parts in groups.items())


def _parse_tensor_name(name: str) -> tuple[str, str, str]:
    """Return a tensor's layer, parameter and role. One of no known role replaces the parameter whole."""
    for ending, (parameter, role) in _ROLES.items():
        if name.endswith(f".{ending}"):
            return name.removesuffix(f".{ending}"), parameter, role
    layer, _, parameter = name.rpartition(".")
    return layer, parameter, "whole"


def _short_name(name: str) -> tuple[str, ...]:
    parts = name.replace("vision_tower.vision_model.", "vision_tower.").split(".")
    return tuple(part for part in parts if part not in _WRAPPERS)


def _parameter(model: Any, layer: nn.Module, change: _Change) -> Tensor:
    """Return the tensor that a change applies to. A linear layer that lacks a bias counts as having zeros."""
    tensor = getattr(layer, change.parameter, None)
    if tensor is None and type(layer) is nn.Linear and change.parameter == "bias":
        return layer.weight.new_zeros(layer.out_features)
    # The exact type counts, because quantised weights can be subclasses that claim a plain dtype.
    if isinstance(tensor, Tensor) and type(tensor) in (nn.Parameter, Tensor) and tensor.dtype in _PLAIN_DTYPES:
        return tensor
    if tensor is not None or getattr(model, "is_quantized", False):
        reason = f"the weights of {change.layer} are quantised, so nothing can be merged into them"
        raise refusal(change.files.adapter, f"{reason}: use the model's unquantised weights")
    raise refusal(change.files.adapter, f"it has a tensor {change.layer}.{change.parameter}, which the model lacks")
