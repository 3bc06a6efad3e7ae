"""Writes model folders that the library can run: tiny random ones, and SmolLM2 at a width that the library accepts."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn import functional

VOCAB_SIZE = 512  # This is more than the tokenizer has, as in many real models.
END = "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = """The weather in the city is sunny, and the harbour is calm. Hello, help me count: one two three four five.
You may call these functions: {"name": "weather", "arguments": {"type": "object", "properties": {"required": true}}}"""
TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "heads": 2, "kv_heads": 2}


def write_random_llama(folder, *, seed=0, vocab_size=VOCAB_SIZE, shape=TINY, added_tokens=(), **config):
    folder.mkdir(parents=True)
    write_tokenizer(folder, added_tokens)
    width, inner = shape["hidden_size"], shape["intermediate_size"]
    kv_width = width // shape["heads"] * shape["kv_heads"]
    generator = torch.Generator().manual_seed(seed)

    def random(rows, columns, gain=1):
        return (torch.randn(rows, columns, generator=generator) * gain / columns**0.5).half()

    weights = {
        "model.embed_tokens.weight": random(vocab_size, width, gain=width**0.5),
        "model.norm.weight": torch.ones(width).half(),
        "lm_head.weight": random(vocab_size, width, gain=2),
    }
    for layer in range(shape["num_hidden_layers"]):
        parts = {
            "input_layernorm": torch.ones(width).half(),
            "post_attention_layernorm": torch.ones(width).half(),
            "self_attn.q_proj": random(width, width, gain=2),
            "self_attn.k_proj": random(kv_width, width),
            "self_attn.v_proj": random(kv_width, width),
            "self_attn.o_proj": random(width, width),
            "mlp.gate_proj": random(inner, width),
            "mlp.up_proj": random(inner, width),
            "mlp.down_proj": random(width, inner),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": tensor for name, tensor in parts.items()}
    save_file(weights, folder / "model.safetensors")

    llama = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": shape["num_hidden_layers"],
        "num_attention_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "vocab_size": vocab_size,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(llama | config))
    return folder


def write_random_with_mtp(folder):
    """Write a Qwen3.5 with a prediction head. The library treats it as recurrent, though every layer attends."""
    layers = ["full_attention"] * TINY["num_hidden_layers"]
    write_random_llama(folder, layer_types=layers, mtp_num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "q_proj" in name]:
        weights[name] = torch.cat([weights[name], weights[name].flip(0)])  # Each query has a gate beside it.
        weights |= {name.replace("q_proj", norm): torch.ones(64).half() for norm in ("q_norm", "k_norm")}
    weights |= {name: tensor - 1 for name, tensor in weights.items() if "norm" in name}  # Norms are stored minus 1.

    # The head is the first layer again, fed with the newest token alone, so its drafts are often right.
    head = {name.replace("model.", "mtp."): tensor.clone() for name, tensor in weights.items() if ".0." in name}
    width = TINY["hidden_size"]
    head["mtp.fc.weight"] = torch.eye(width, 2 * width).half()
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{norm}.weight"] = torch.zeros(width).half()
    weights = {name.replace("model.", "model.language_model."): tensor for name, tensor in weights.items()}
    save_file(weights | head, folder / "with_head.safetensors")
    (folder / "model.safetensors").unlink()
    _add_vision_config(folder)
    return folder


def _add_vision_config(folder):
    """The library looks for a prediction head only in the multimodal variant. The tower has no weights to load."""
    sizes = ("depth", "hidden_size", "intermediate_size", "num_heads", "num_position_embeddings", "out_hidden_size")
    patches = dict.fromkeys(("patch_size", "temporal_patch_size", "spatial_merge_size", "merge_size"), 1)
    vision = dict.fromkeys(sizes, 1) | {"model_type": "qwen3_5", "hidden_act": "gelu", "deepstack_visual_indexes": []}
    images = {"size": {"shortest_edge": 1, "longest_edge": 1}, "image_mean": [], "image_std": []}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": json.loads((folder / "config.json").read_text()),
        "vision_config": vision | patches,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(
        json.dumps(images | patches | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    )


def write_random_with_vision(folder):
    """Write a Mistral 3 with a vision tower, and return the same model in transformers."""
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    folder.mkdir(parents=True)
    write_tokenizer(folder, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
    sizes |= {"initializer_range": 0.1, "num_hidden_layers": 2}
    text = sizes | {"model_type": "mistral", "num_key_value_heads": 2, "vocab_size": VOCAB_SIZE, "sliding_window": None}
    config = Mistral3Config(
        vision_config=sizes | {"patch_size": 8, "image_size": 64, "hidden_act": "silu"},
        text_config=text | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "eos_token_id": 1},
        image_token_index=Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("[IMG]"),
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = Mistral3ForConditionalGeneration(config).half()
    model.save_pretrained(folder)
    images = {"image_processor_type": "PixtralImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images |= {"resample": 3, "rescale_factor": 1 / 255, "size": {"longest_edge": 64}, "patch_size": 8}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return model.float().eval()


def write_tokenizer(folder, added_tokens, size=0):
    """With `size`, made-up words fill the vocabulary up, so that sampling costs what it does on a real model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|im_start|>", END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    if size:
        trained = json.loads(tokenizer.to_str())
        trained["model"]["vocab"] |= {f"Ġw{id_}": id_ for id_ in range(tokenizer.get_vocab_size(), size)}
        tokenizer = Tokenizer.from_str(json.dumps(trained))
    tokenizer.add_special_tokens(list(added_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    added = tokenizer.get_added_tokens_decoder()
    settings = {
        "eos_token": END,
        "chat_template": TEMPLATE,
        "added_tokens_decoder": {id_: {"content": token.content, "special": True} for id_, token in added.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_widened(original, folder):
    """Copy SmolLM2 with every width padded by zeros to a multiple of 128. It computes the same function."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    config = json.loads((original / "config.json").read_text())
    narrow, wide, head = config["hidden_size"], 640, 64
    heads, kv_heads = 12, 4  # The ratio stays three to one, so each query keeps its keys.
    shapes = {
        "q_proj": (heads * head, wide),
        "k_proj": (kv_heads * head, wide),
        "v_proj": (kv_heads * head, wide),
        "o_proj": (wide, heads * head),
        "down_proj": (wide, config["intermediate_size"]),
    }
    # The zeros lower the mean square that a norm divides by. Its weights and its epsilon make up for that.
    shrink = narrow / wide
    weights = {}
    for name, tensor in load_file(original / "model.safetensors").items():
        if tensor.dim() == 1:
            weights[name] = functional.pad(tensor.float() * shrink**0.5, (0, wide - narrow)).half()
        else:
            rows, columns = shapes.get(name.split(".")[-2], (len(tensor), wide))
            weights[name] = functional.pad(tensor.half(), (0, columns - tensor.shape[1], 0, rows - len(tensor)))
    save_file(weights, folder / "model.safetensors")
    config |= {"hidden_size": wide, "head_dim": head, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": config["rms_norm_eps"] * shrink}))
    return folder
