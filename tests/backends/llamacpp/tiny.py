"""Tiny random GGUF models in float32, one for each kind of llama.cpp's memory, and their projectors and adapters."""

import gguf
import numpy as np

from tests.support.weights.gguf import finish, projector_writer

WIDTH, HEADS, WIDE = 64, 2, 96
SPECIAL = ["<unk>", "<s>", "</s>"]
TOKENS = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
HEAD = WIDTH // HEADS

FEED_FORWARD = {"attn_norm": [WIDTH], "ffn_norm": [WIDTH], "ffn_gate": [WIDE, WIDTH], "ffn_up": [WIDE, WIDTH]}
FEED_FORWARD["ffn_down"] = [WIDTH, WIDE]
ATTENTION = {f"attn_{part}": [WIDTH, WIDTH] for part in ("q", "k", "v", "output")}
NORMED_ATTENTION = ATTENTION | {"attn_q_norm": [HEAD], "attn_k_norm": [HEAD]}
SLIDING = NORMED_ATTENTION | {"post_attention_norm": [WIDTH], "post_ffw_norm": [WIDTH]}
CONVOLUTION = {
    "shortconv.conv": [WIDTH, 3],
    "shortconv.in_proj": [3 * WIDTH, WIDTH],
    "shortconv.out_proj": [WIDTH, WIDTH],
}
ADAPTED = "blk.0.attn_v.weight"
LAYERS = {"llama": [ATTENTION] * 2, "gemma3": [SLIDING] * 2, "lfm2": [CONVOLUTION, NORMED_ATTENTION]}


def write_tiny(architecture, file, *, context_length=256, experts=0, **writer_options):
    layers = LAYERS.get(architecture, LAYERS["llama"])
    writer = gguf.GGUFWriter(file, architecture, **writer_options)
    writer.add_context_length(context_length)
    writer.add_block_count(len(layers))
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDE)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv([0 if layer is CONVOLUTION else HEADS for layer in layers])
    writer.add_layer_norm_rms_eps(1e-5)
    feed_forward = FEED_FORWARD
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(1)
        norms = {name: shape for name, shape in FEED_FORWARD.items() if len(shape) == 1}
        stacked = {f"{name}_exps": [experts, *shape] for name, shape in FEED_FORWARD.items() if name not in norms}
        feed_forward = norms | stacked | {"ffn_gate_inp": [experts, WIDTH]}
    if SLIDING in layers:
        writer.add_sliding_window(8)
    if CONVOLUTION in layers:
        writer.add_shortconv_l_cache(3)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.BYTE for token in TOKENS])

    last_norm = "token_embd_norm" if CONVOLUTION in layers else "output_norm"
    shapes = {"token_embd": [len(TOKENS), WIDTH], "output": [len(TOKENS), WIDTH], last_norm: [WIDTH]}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (layer | feed_forward).items()}
    _add_random(writer, {f"{name}.weight": shape for name, shape in shapes.items()})
    return file


def write_tiny_projector(architecture, file, *, width=WIDTH, side=4):
    """For "gemma3", an image is `side` by `side` tokens. For "qwen2vl", each token covers 4 by 4 pixels."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = {"gemma3": "gemma3", "qwen2vl": "qwen2vl_merger"}[architecture]
    writer = projector_writer(file, kind, sizes | {"patch_size": 2, "image_size": 2 * side}, width)
    shapes = {"v.patch_embd.weight": [32, 3, 2, 2]}
    for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down", "ln1", "ln2"):
        shapes |= {f"v.blk.0.{name}.weight": [32] if "ln" in name else [32, 32], f"v.blk.0.{name}.bias": [32]}
    if architecture == "gemma3":
        writer.add_vision_projector_scale_factor(1)
        shapes |= {"v.position_embd.weight": [side * side, 32], "mm.soft_emb_norm.weight": [32]}
        shapes |= {"mm.input_projection.weight": [32, width]}
    else:
        shapes |= {"v.patch_embd.weight.1": [32, 3, 2, 2], "mm.0.weight": [32, 128], "mm.0.bias": [32]}
        shapes |= {"mm.2.weight": [width, 32], "mm.2.bias": [width]}
    _add_random(writer, shapes)
    return file


def write_tiny_adapter(file, *, architecture="llama", seed=1, rank=4, alpha=8.0):
    """Write a LoRA for the first layer's values, and return what it adds to that matrix at a scaling of 1."""
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    down, up = _add_random(writer, {f"{ADAPTED}.lora_a": [rank, WIDTH], f"{ADAPTED}.lora_b": [WIDTH, rank]}, seed)
    return alpha / rank * up @ down


def _add_random(writer, shapes, seed=0):
    """Finish a file with random matrices and with vectors of ones, and return them."""
    random, tensors = np.random.default_rng(seed), []
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, shape[-1] ** -0.5, shape)
        tensors.append(values.astype(np.float32))
        writer.add_tensor(name, tensors[-1])
    finish(writer)
    return tensors
