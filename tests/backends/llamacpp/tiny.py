"""Tiny random GGUF models in float32, one for each kind of memory that llama.cpp keeps."""

import gguf
import numpy as np

from tests.support.gguf import finish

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
LAYERS = {"llama": [ATTENTION] * 2, "gemma3": [SLIDING] * 2, "lfm2": [CONVOLUTION, NORMED_ATTENTION]}


def write_tiny(architecture, file, *, context_length=256, experts=0, **writer_options):
    layers = LAYERS[architecture]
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
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.BYTE for token in TOKENS])

    last_norm = "token_embd_norm" if CONVOLUTION in layers else "output_norm"
    shapes = {"token_embd": [len(TOKENS), WIDTH], "output": [len(TOKENS), WIDTH], last_norm: [WIDTH]}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (layer | feed_forward).items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, shape[-1] ** -0.5, shape)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    finish(writer)
    return file
