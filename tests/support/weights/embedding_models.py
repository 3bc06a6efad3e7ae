"""Tiny models with random weights that embed or rank, and a way to run any such model without a server."""

import json
import shutil

import numpy as np

from tests.support.files import smollm2_folder
from tests.support.weights.embedding_gguf import MINILM, hub_folder

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Cats purr. " * 200,
    "",
]
TEXTS = [QUERY, "Ünïcode CAFÉ, 日本語 and 🌦", "A title [SEP] its abstract", "def f(x):\n\treturn x", DOCUMENTS[2]]


def outputs(model, inputs, prompt_name=""):
    """Run the inputs in one batch if the model allows that, since padding and neighbours must not change a result."""
    items = model.prepare([(one,) if isinstance(one, str) else one for one in inputs], prompt_name)
    short = [item for item in items if len(item.ids) < 100]
    rows = iter(model.forward(short) if short else ())
    return np.array([next(rows) if item in short else model.forward([item])[0] for item in items])


def cosines(first, second):
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def tiny_model(folder, class_name, **options):
    """Save a model of this class of transformers. A decoder gets SmolLM2's tokenizer, and an encoder gets BERT's."""
    import torch
    import transformers

    model_class = getattr(transformers, class_name)
    is_decoder = class_name.startswith("Qwen3")
    tokenizer = smollm2_folder() if is_decoder else hub_folder(MINILM)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape |= {"max_position_embeddings": 256, "initializer_range": 0.2}
    shape |= {"vocab_size": 49152, "num_key_value_heads": 1, "head_dim": 32} if is_decoder else {"vocab_size": 30522}
    torch.manual_seed(0)
    model_class(model_class.config_class(**shape | options)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    return folder
