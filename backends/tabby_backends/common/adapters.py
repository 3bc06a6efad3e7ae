"""Reads the config of a LoRA adapter in peft's format, and refuses the kinds that would be applied wrongly."""

import json
import re
from collections.abc import Collection

import msgspec

from tabby_core.api import Adapter, SetupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# peft turns each variant of LoRA on with a key of its own, and keeps adding them. So an unknown key must be unset.
_KNOWN_KEYS = {
    # These describe the adapter or its training, and change no result.
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("lora_dropout", "megatron_config", "megatron_core", "merge_weights", "qalora_group_size", "runtime_config"),
    "velora_config",
    # These count only with the `init_lora_weights` of their name.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    # The tensors show what these say.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("bias", "lora_bias", "modules_to_save", "ensure_weight_tying", "fan_in_fan_out"),
}
# The other ways to start training, such as PiSSA, may change the base model, whose new weights the adapter lacks.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig(msgspec.Struct):
    """The keys of adapter_config.json that decide the result. Ranks and targets follow from the tensors."""

    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True


def read_config(adapter: Adapter, unsupported: Collection[str] = ()) -> PeftConfig:
    """Check an adapter's folder, or raise `SetupError`. `unsupported` names known keys that a backend cannot follow."""
    if not adapter.path.is_dir():
        raise refusal(adapter, f"it is a single file, and this backend needs a folder with {CONFIG} and {WEIGHTS}")
    if not (adapter.path / CONFIG).is_file():
        raise refusal(adapter, f"it has no {CONFIG}")
    if not (adapter.path / WEIGHTS).is_file():
        raise refusal(adapter, f"it has no {WEIGHTS}, and pickled weights are never read because they can hold code")
    try:
        entries = json.loads((adapter.path / CONFIG).read_bytes())
        config = msgspec.convert(entries, PeftConfig)
        for pattern in config.alpha_pattern or {}:
            re.compile(rf"(.*\.)?({pattern})")  # peft matches the names of layers against this.
    except (OSError, ValueError, re.error) as error:
        raise refusal(adapter, f"its {CONFIG} is not valid: {error}") from error
    if config.peft_type.upper() != "LORA":
        raise refusal(adapter, f"its peft_type is {config.peft_type}, and only LORA is supported")
    supported = _KNOWN_KEYS.union(PeftConfig.__struct_fields__).difference(unsupported)
    unsupported_keys = (key for key, value in entries.items() if value and key not in supported)
    if (key := next(unsupported_keys, None)) is not None:
        raise refusal(adapter, f"it uses {key}, which this backend does not support: merge it into the model with peft")
    if config.init_lora_weights not in _PLAIN_STARTS:
        reason = f"its init_lora_weights is {config.init_lora_weights}, which may change the base model"
        raise refusal(adapter, f"{reason}: convert it to a plain LoRA with peft")
    return config


def refusal(adapter: Adapter, reason: str) -> SetupError:
    return SetupError(f"cannot apply the LoRA adapter '{adapter.name}' ({adapter.path}): {reason}")
