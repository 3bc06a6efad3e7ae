"""Weightless model folders, with templates of our own."""

import json
import re
from functools import cache

from tests.support.files import smollm2_folder

PLAIN = """\
{%- for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# It prints tools, hermes calls and reasoning. The model opens its reasoning itself, unless that is switched off.
THINKING = """\
{%- if tools %}{{ '<|im_start|>system\\nTools: ' ~ (tools | tojson) ~ '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- ('\\n' if message.content or not loop.first else '') ~ '<tool_call>\\n{"name": "' ~ call.function.name }}
        {{- '", "arguments": ' ~ (call.function.arguments | tojson) ~ '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' ~ ('<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""

# It knows no tools, so any `tool_format` can be taught to it, and its prompt opens reasoning.
ALWAYS_THINKING = PLAIN + "{%- if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"


@cache
def small_tokenizer():
    """SmolLM2's tokenizer.json without its rarer plain words, which make masks and loads slow and test nothing."""
    layout = json.loads((smollm2_folder() / "tokenizer.json").read_text())
    model = layout["model"]
    kept = [token for token, id_ in model["vocab"].items() if id_ < 3000 or not re.fullmatch("Ġ?[A-Za-z]+", token)]
    model["vocab"] = vocab = {token: id_ for id_, token in enumerate(sorted(kept, key=model["vocab"].get))}
    model["merges"] = [pair for pair in model["merges"] if {*pair.split(), pair.replace(" ", "")} <= vocab.keys()]
    return json.dumps(layout)


def model_folder(parent, name="model", template=THINKING, *, tokenizer=False, context_length=8192):
    """With `tokenizer`, it has a part of SmolLM2's, so that prompts are ids and their length is known."""
    folder = parent / name
    folder.mkdir(parents=True)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": context_length}))
    tokens = dict(enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]))
    added = {id_: {"content": token, "special": True} for id_, token in tokens.items()}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "added_tokens_decoder": added})
    )
    if tokenizer:
        (folder / "tokenizer.json").write_text(small_tokenizer())
    return folder
