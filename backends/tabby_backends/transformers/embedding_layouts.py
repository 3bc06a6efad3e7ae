"""Finds how a model's inputs are written, from its tokenizer, its chat template and its sentence-transformers files."""

from contextlib import suppress
from itertools import groupby
from typing import Any

import tokenizers
from jinja2 import TemplateError
from msgspec import structs

from tabby_backends.common.embedding.files import SentenceFiles
from tabby_backends.common.embedding.inputs import InputBuilder, Layout, TextEncoder, placeholders
from tabby_core.api import SetupError

# A causal reranker whose chat template has no place for a query gets the prompt on which Qwen's rerankers were trained.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def input_builder(
    tokenizer: Any, files: SentenceFiles, *, length: int, size: int, ranks: bool, is_causal: bool, pools_prompt: bool
) -> InputBuilder:
    """Return a builder with a layout for each prompt. The model reads `length` tokens, and knows `size` ids."""
    full, plain = _copy(tokenizer), _copy(tokenizer)
    plain.encode_special_tokens = True  # The spelling of a special token is then encoded as ordinary text.
    vocabulary = TextEncoder(
        encode=lambda text: full.encode_batch_fast([text], add_special_tokens=False)[0].ids,
        encode_plain=lambda text: plain.encode_batch_fast([text], add_special_tokens=False)[0].ids,
        special_tokens=[token.content for token in full.get_added_tokens_decoder().values() if token.special],
        size=size,
    )
    # A model that sentence-transformers has saved says whether it uses its chat template. Any other does if it has one.
    has_template = tokenizer.chat_template and (not files.modules or "message" in files.inputs.modality_config)
    stated_options = (files.inputs.processing_kwargs or {}).get("chat_template", {})
    options = {key: value for key, value in stated_options.items() if isinstance(value, bool | str)}
    bare = _special_token_layout(full, ranks, has_types="token_type_ids" in tokenizer.model_input_names)
    layouts = {}
    for name, prompt in files.prompts.items():
        rendered = None
        if has_template and ranks:
            rendered = _render_pair(tokenizer, prompt, options, is_causal=is_causal)
        elif has_template:
            text_placeholder, _ = placeholders()
            rendered = _render(tokenizer, {"system": prompt, "user": text_placeholder}, options)
        prefixed = structs.replace(bare, prefix=prompt, pools_prefix=pools_prompt)
        layouts[name] = vocabulary.template_layout(rendered) if rendered else prefixed
    return InputBuilder(vocabulary, layouts, length, lower_case=files.inputs.do_lower_case)


def _copy(tokenizer: Any) -> tokenizers.Tokenizer:
    """Return the tokenizer as transformers has set it up, without the padding and cutting that its file may ask for."""
    copy = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    return copy


def _special_token_layout(tokenizer: tokenizers.Tokenizer, is_pair: bool, *, has_types: bool) -> Layout:
    """Encode an example, to see which tokens the tokenizer puts around the texts."""
    example = tokenizer.encode("a", "b" if is_pair else None)
    gaps: list[list[int]] = [[]]  # the positions of the tokens before, between and after the texts
    for text_number, positions in groupby(range(len(example)), key=lambda position: example.sequence_ids[position]):
        if text_number is None:
            gaps[-1] = list(positions)
        else:
            gaps.append([])
    if len(gaps) != (3 if is_pair else 2):
        raise SetupError("the model's tokenizer does not keep the texts of an input apart")
    markers = [[example.ids[position] for position in gap] for gap in gaps]
    if is_pair and has_types and 1 in example.type_ids:  # BERT gives the document's tokens type 1.
        _before, between, _after = gaps
        return Layout(markers, second_from=sum(example.type_ids[position] == 0 for position in between))
    return Layout(markers)


def _render_pair(tokenizer: Any, prompt: str, options: dict[str, Any], *, is_causal: bool) -> str | None:
    """Return a pair as the chat template writes it, or None if the model should read it without the template."""
    query, document = placeholders()
    with suppress(TemplateError):  # A template that is not made for ranking may refuse these roles, or skip them.
        rendered = _render(tokenizer, {"system": prompt, "query": query, "document": document}, options)
        if query in rendered and document in rendered:
            return rendered
    # A classifier can read a bare pair, but a causal model must be asked a question that it answers with yes or no.
    if not is_causal:
        return None
    question = f"<Instruct>: {prompt or _INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
    defaults = {"add_generation_prompt": True, "enable_thinking": False}
    return _render(tokenizer, {"system": _JUDGE, "user": question}, defaults | options)


def _render(tokenizer: Any, contents: dict[str, str], options: dict[str, Any]) -> str:
    messages = [{"role": role, "content": content} for role, content in contents.items() if content]
    return str(tokenizer.apply_chat_template(messages, **(options | {"tokenize": False})))
