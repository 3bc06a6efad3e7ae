"""Reads a LoRA adapter in the format of the peft library."""

import math
import re
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from tabby_backends.common.adapters import CONFIG, WEIGHTS, PeftConfig, read_config, refusal
from tabby_backends.transformers.errors import first_line
from tabby_core.api import Adapter
from tabby_core.stepping.state_files import weights_identity


@dataclass(frozen=True)
class AdapterFiles:
    """The contents of an adapter's folder."""

    adapter: Adapter
    config: PeftConfig
    tensors: dict[str, Tensor]  # by their names in the model, without peft's prefix

    def factor(self, layer: str, rank: int) -> float:
        """Return the number that peft multiplies this layer's low-rank product by."""
        patterns = (self.config.alpha_pattern or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        return next(alphas, self.config.lora_alpha) / (math.sqrt(rank) if self.config.use_rslora else rank)


def read_adapter(adapter: Adapter) -> AdapterFiles:
    config = read_config(adapter)
    try:
        tensors = safetensors.torch.load_file(adapter.path / WEIGHTS)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise refusal(adapter, first_line(error)) from error
    named = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    return AdapterFiles(adapter, config, named)


def adapters_identity(adapters: tuple[Adapter, ...]) -> str:
    """Return a text for `Runner.state_key` that changes with the adapters' files and scalings."""
    return repr([(weights_identity([one.path / CONFIG, one.path / WEIGHTS]), one.scaling) for one in adapters])
