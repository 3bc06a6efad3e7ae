"""SmolLM2 and SmolVLM as GGUF files. The hub's copies are in safetensors, so they are converted once and cached."""

import json
import os

import gguf
import numpy as np
from platformdirs import user_cache_path

from tests.support.files import smollm2_folder
from tests.support.images import smolvlm_folder

Q8_0 = gguf.GGMLQuantizationType.Q8_0

# SmolVLM was trained on up to 16 tiles of 512 pixels. One tile of half that size still shows a colour, much sooner.
TILE_PIXELS = 256


def smollm2_gguf():
    """The path of the Q8_0 file."""
    return _cached("SmolLM2-135M-Instruct-Q8_0.gguf", lambda file: write_llama_gguf(smollm2_folder(), file))


def smolvlm_gguf():
    """The paths of the language model and of its projector, which share a folder."""
    return (
        _cached("SmolVLM/SmolVLM-256M-Q8_0.gguf", lambda file: write_llama_gguf(smolvlm_folder(), file)),
        _cached("SmolVLM/mmproj-SmolVLM-256M-Q8_0.gguf", lambda file: _write_projector(smolvlm_folder(), file)),
    )


def _cached(name, write):
    target = user_cache_path("tabby-core-tests") / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        write(partial)
        partial.replace(target)
    return target


def write_llama_gguf(folder, target, **writer_options):
    """Convert a Llama model that has SmolLM2's kind of tokenizer, or the text half of SmolVLM. Matrices become Q8_0."""
    config = _read(folder / "config.json")
    config = config.get("text_config", config)
    writer = gguf.GGUFWriter(target, "llama", **writer_options)
    _add_shape(writer, config)
    add_vocabulary(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in _read_bfloat16_tensors(folder / "model.safetensors"):
        if _is_vision(name):
            continue
        if heads := rotary_heads.get(name.split(".")[-2]):
            tensor = _interleave_halves(tensor, heads)
        _add_tensor(writer, names.get_name(name.replace("text_model.", ""), try_suffixes=[".weight"]), tensor)
    finish(writer)


def _write_projector(folder, target):
    """Convert SmolVLM's image encoder, for tiles of `TILE_PIXELS`. An image becomes one tile and one overview."""
    config = _read(folder / "config.json")
    vision, width = config["vision_config"], config["text_config"]["hidden_size"]
    writer = projector_writer(target, "idefics3", vision | {"image_size": TILE_PIXELS}, width)
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_preproc_image_size(TILE_PIXELS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    side, step = TILE_PIXELS // vision["patch_size"], vision["image_size"] // TILE_PIXELS
    for name, tensor in _read_bfloat16_tensors(folder / "model.safetensors"):
        if "position_embedding" in name:  # A smaller tile has fewer patches, which get the mean of several positions.
            smaller = tensor.reshape(side, step, side, step, -1).mean((1, 3))
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), smaller.reshape(side * side, -1))
        elif _is_vision(name):
            _add_tensor(writer, names.get_name(name, try_suffixes=[".weight", ".bias"]), tensor)
    finish(writer)


def projector_writer(target, kind, vision, model_width):
    """Begin a projector file. `vision` has the keys of a `vision_config`."""
    writer = gguf.GGUFWriter(target, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(model_width)
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    return writer


def _is_vision(name):
    return name.startswith(("model.vision_model.", "model.connector."))


def _add_tensor(writer, name, tensor):
    if tensor.ndim == 2:
        writer.add_tensor(name, gguf.quantize(tensor, Q8_0), raw_dtype=Q8_0)
    else:
        writer.add_tensor(name, tensor)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer, folder, word_splitter="smollm"):
    tokenizer = _read(folder / "tokenizer.json")
    spellings = {token_id: text for text, token_id in tokenizer["model"]["vocab"].items()}
    spellings |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.NORMAL] * len(spellings)
    for token in tokenizer["added_tokens"]:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(word_splitter)
    writer.add_token_list([spellings[token_id] for token_id in range(len(spellings))])
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    config, ids = _read(folder / "tokenizer_config.json"), {text: token_id for token_id, text in spellings.items()}
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])


def _add_shape(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])


def _interleave_halves(matrix, heads):
    """llama.cpp rotates neighbouring rows of a head, where transformers pairs its first half with its second."""
    rows = np.arange(len(matrix)).reshape(heads, 2, -1).transpose(0, 2, 1)
    return matrix[rows.ravel()]


def _read_bfloat16_tensors(file):
    """numpy has no bfloat16, but its bits are the upper half of a float32's."""
    data = np.memmap(file, np.uint8, "r")
    header_end = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(bytes(data[8:header_end])).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            start, end = entry["data_offsets"]
            bits = np.array(data[header_end + start : header_end + end]).view("<u2")
            yield name, (bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def _read(file):
    return json.loads(file.read_bytes())
