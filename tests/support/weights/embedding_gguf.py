"""Small real models that embed and rank: their folders from the hub, and GGUF files converted from those and cached."""

import json
import os
from functools import cache

import gguf
import numpy as np
from platformdirs import user_cache_path
from safetensors.numpy import load_file

from tests.support.weights.gguf import finish
from tests.support.weights.hub import hub_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


@cache
def hub_folder(repository):
    return hub_model(repository, "*.json", "model.safetensors")


def minilm_gguf():
    """The path of all-MiniLM-L6-v2 with float16 matrices, which pools by the mean."""
    return cached_gguf(MINILM, gguf.PoolingType.MEAN)


def cross_encoder_gguf():
    """The path of ms-marco-MiniLM-L6-v2 with float16 matrices, whose metadata says that it ranks."""
    return cached_gguf(CROSS_ENCODER, gguf.PoolingType.RANK)


def cached_gguf(repository, pooling):
    target = user_cache_path("tabby-core-tests", ensure_exists=True) / f"{repository.partition('/')[2]}-F16.gguf"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        write_bert_gguf(hub_folder(repository), partial, pooling)
        partial.replace(target)
    return target


def write_bert_gguf(folder, target, pooling, matrix_type=gguf.GGMLQuantizationType.F16):
    """Convert a BERT model. With a `pooling` of None the metadata names none, as in many rerankers' files."""
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if pooling is not None:
        writer.add_pooling_type(pooling)
    writer.add_token_type_count(config["type_vocab_size"])
    _add_word_pieces(writer, json.loads((folder / "tokenizer.json").read_bytes()))

    tensors = {name.removeprefix("bert."): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part == "position_ids" or (layer in _HEAD and "classifier.weight" not in tensors):
            continue
        gguf_name = f"{_HEAD.get(layer) or names.get_name(layer)}.{part}"
        if tensor.ndim == 2 and gguf_name.startswith(("blk.", "token_embd.")):
            writer.add_tensor(gguf_name, gguf.quantize(tensor, matrix_type), raw_dtype=matrix_type)
        else:
            writer.add_tensor(gguf_name, tensor.astype(np.float32))
    finish(writer)


def _add_word_pieces(writer, tokenizer):
    """BERT marks a piece that continues a word with ##. llama.cpp marks one that starts a word with ▁ instead."""
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    pieces = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [piece if piece in special else piece[2:] if piece.startswith("##") else "▁" + piece for piece in pieces]
    )
    writer.add_token_types([gguf.TokenType.CONTROL if piece in special else gguf.TokenType.NORMAL for piece in pieces])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_eos_token_id(ids["[SEP]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_bool("tokenizer.ggml.add_sep_token", False)
