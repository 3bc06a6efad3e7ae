"""Writes random LoRA adapters in the format of the peft library, without needing that library."""

import json

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file


def write_adapter(model_folder, folder, *, seed=0, rank=4, alpha=8, targets=("q_proj", "v_proj"), size=0.1, **config):
    """Write an adapter for each layer of the model whose name ends in one of `targets`, and return `folder`.

    `size` is the standard deviation of its numbers. Other keywords go into `adapter_config.json`.
    """
    shapes = {}
    for file in model_folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as weights:
            names = [name for name in weights.offset_keys() if name.endswith(tuple(f".{t}.weight" for t in targets))]
            shapes |= {name.removesuffix(".weight"): weights.get_slice(name).get_shape() for name in names}
    assert shapes, f"{model_folder} has no layer named {targets}"
    draw, tensors = np.random.default_rng(seed), {}
    for layer, (outputs, inputs) in sorted(shapes.items()):
        for part, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
            tensors[f"base_model.model.{layer}.{part}.weight"] = draw.normal(0, size, shape).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    entries = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha}
    (folder / "adapter_config.json").write_text(json.dumps(entries | {"target_modules": list(targets)} | config))
    return folder
