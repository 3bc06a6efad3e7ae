"""Writes a small random model of each family whose layers have kernels of their own."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.backends.exllamav3.weights.models import VOCAB_SIZE, write_tokenizer

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
FAMILIES = {
    "plain": ("llama", {}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True},
    ),
    "recurrent": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 32,
        },
    ),
    "sliding": (
        "gemma4_text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 256,
            "global_head_dim": 128,
            "hidden_size_per_layer_input": 0,
        },
    ),
}
# The library reads these for any Gemma 4. The tower has no weights, so the model serves text.
GEMMA_IMAGES = {"do_convert_rgb": True, "do_rescale": True, "do_normalize": False, "image_mean": [], "image_std": []}
GEMMA_IMAGES |= dict.fromkeys(("resample", "rescale_factor", "max_soft_tokens", "patch_size", "pooling_kernel_size"), 1)


def write_family(folder, family):
    """Write the model as transformers does."""
    model_type, entries = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | entries)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, weight in model.named_parameters():
        if "linear_attn" in name and "proj" not in name:  # The library takes these only in the published dtype.
            weight.data = weight.data.bfloat16()
        if family == "sliding" and "k_norm" in name:  # Gemma 4 has no other scale that keeps its scores small.
            weight.data /= 8
    model.save_pretrained(folder)
    write_tokenizer(folder, (), VOCAB_SIZE)  # A draft model would otherwise propose ids that cannot be sampled.
    return folder


def adapt_to_library(folder, family):
    """Lay the files out as those of the published models, which are multimodal in the last two families."""
    if family in ("recurrent", "sliding"):
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        nested = {
            name.replace("model.", "model.language_model.") if "language_model" not in name else name: tensor
            for name, tensor in weights.items()
        }
        save_file(nested, folder / "model.safetensors")
    if family == "experts":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_experts": config["num_local_experts"]}))
    if family == "sliding":
        text = json.loads((folder / "config.json").read_text())
        config = transformers.Gemma4Config(text_config=text, vision_config={}).to_dict()
        config |= {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
        (folder / "config.json").write_text(json.dumps(config | {"vision_soft_tokens_per_image": 1}))
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": GEMMA_IMAGES}))
    return folder
