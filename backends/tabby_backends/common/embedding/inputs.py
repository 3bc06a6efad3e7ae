"""Turns texts, pairs of texts and token ids into what an embedding model or a reranker reads.

That means adding the model's prompt and its special tokens, and cutting the result to the model's length. A prompt is a
prefix such as "query: ". The markers are the tokens around the texts: in `[CLS] query [SEP] document [SEP]`, the three
in brackets.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import Struct, structs

from tabby_core.api import ApiError, SetupError


class Pair(NamedTuple):
    """What a reranker reads for one score."""

    query: str
    document: str


Input = str | Pair | list[int]

_CHARACTERS_PER_TOKEN = 16  # Few texts have more, so the first attempt of `_leading_ids` is nearly always enough.


@cache
def placeholders() -> tuple[str, str]:
    """Return what stands for the two texts while a template is rendered. They are secret, so no prompt holds them."""
    return f"first{secrets.token_hex(8)}", f"second{secrets.token_hex(8)}"


class Item(Struct, frozen=True):
    """One input that is ready for a forward pass."""

    ids: list[int]
    pooled_from: int = 0  # the tokens before this are a prompt that pooling must leave out
    second_from: int | None = None  # the tokens from here on have type 1, which marks a cross-encoder's document
    is_truncated: bool = False


class Layout(Struct, frozen=True):
    """What stands around the texts of an input."""

    markers: Sequence[list[int]]  # the tokens before the first text, between the texts, and after the last
    prefix: str = ""  # a prompt, which is put before the first text
    pools_prefix: bool = True
    second_from: int | None = None  # how many of the tokens between the texts still have type 0, if types differ
    template: Sequence[str] = ()  # the markers as text, if they come from a chat template


class TextEncoder(Struct, frozen=True):
    """A model's tokenizer. Neither function adds special tokens."""

    encode: Callable[[str], list[int]]
    encode_plain: Callable[[str], list[int]]  # a special token's spelling stays text
    special_tokens: Collection[str]
    size: int

    def template_layout(self, rendered: str) -> Layout:
        """Return the layout of a template that was rendered with `placeholders()` for its texts."""
        query, document = placeholders()
        parts = re.split(f"{query}|{document}", rendered)
        if re.findall(f"{query}|{document}", rendered) not in ([query, document], [query]):
            raise SetupError("the model's template must print each text once, and the query before the document")
        return Layout(list(map(self.encode, parts)), template=parts)


class InputBuilder:
    """Makes items for one model. `layouts` has one for each prompt's name, and the default under the empty name."""

    def __init__(
        self, encoder: TextEncoder, layouts: Mapping[str, Layout], length: int, *, lower_case: bool = False
    ) -> None:
        # An input needs its markers, and one token for each text between them.
        needed = max(sum(map(len, layout.markers)) + len(layout.markers) - 1 for layout in layouts.values())
        if length < needed:
            raise SetupError(f"max_seq_len is {length}, and this model's special tokens need at least {needed}")
        self.length = length
        self.prompt_names = frozenset(layouts) - {""}
        self._encoder = encoder
        self._layouts = layouts
        self._lower_case = lower_case
        spellings = [re.escape(token) for token in encoder.special_tokens if token]
        self._special = re.compile("|".join(spellings) or "(?!)")  # With no spellings, it matches nothing.

    def build(self, given: Input, prompt_name: str = "") -> Item:
        layout = self._layouts[prompt_name]
        if isinstance(given, list):
            item = self._from_ids(given, layout)
        else:
            item = self._from_texts([given] if isinstance(given, str) else given, layout)
        if not item.ids:
            raise ApiError("an input has no tokens", param="input")
        return item

    def _from_ids(self, ids: list[int], layout: Layout) -> Item:
        """Make an item of a client's ids. Markers that the client has added are taken off first, so none is doubled."""
        size = self._encoder.size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            bad_id = min(ids) if min(ids) < 0 else max(ids)
            raise ApiError(
                f"the token id {bad_id} is not in this model's vocabulary, which has the ids 0 to {size - 1}. "
                "Send text, or ids from the model's own tokenizer. LangChain sends the ids of OpenAI's tokenizer "
                "unless check_embedding_ctx_length is False.",
                param="input",
            )
        before, after = layout.markers
        start = len(before) if ids[: len(before)] == before else 0
        end = len(ids) - len(after) if ids[len(ids) - len(after) :] == after else len(ids)
        return self._framed([ids[start:end]], layout)

    def _from_texts(self, given: Sequence[str], layout: Layout) -> Item:
        first, *others = given
        texts = [self._cased(text) for text in (layout.prefix + first, *others)]
        # A lone text may spell a special token, as in sentence-transformers. In a pair or a template it stays text,
        # because a document could otherwise end its own part early and forge a reranker's answer.
        is_framed = len(texts) > 1 or bool(layout.template)
        needs_escaping = is_framed and any(map(self._special.search, texts))
        encode = self._encoder.encode_plain if needs_escaping else self._encoder.encode
        may_fit = sum(map(len, texts)) < self.length * _CHARACTERS_PER_TOKEN
        if layout.template and not needs_escaping and may_fit:
            # The whole is tried first, because a token may span the border between the template and a text.
            pairs = zip(layout.template, [*texts, ""], strict=True)  # No text follows the template's last part.
            whole = encode("".join(marker + text for marker, text in pairs))
            if len(whole) <= self.length:
                return Item(whole)
        item = self._framed([self._leading_ids(text, encode) for text in texts], layout)
        if layout.prefix and not layout.pools_prefix:
            # Pooling skips the prompt, but must be left at least one token.
            prompt_length = len(layout.markers[0]) + len(encode(self._cased(layout.prefix)))
            return structs.replace(item, pooled_from=min(prompt_length, len(item.ids) - 1))
        return item

    def _cased(self, text: str) -> str:
        return text.lower() if self._lower_case else text

    def _leading_ids(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Encode enough of the text to fill the model's length, so that a huge text costs no more than a long one."""
        characters = self.length * _CHARACTERS_PER_TOKEN
        # Twice the length is encoded, so that the cut, which may fall inside a word, is far from the tokens in use.
        while len(ids := encode(text[:characters])) < 2 * self.length and characters < len(text):
            characters *= 4
        return ids

    def _framed(self, texts: list[list[int]], layout: Layout) -> Item:
        kept = _cut(texts, self.length - sum(map(len, layout.markers)))
        ids = list(layout.markers[0])
        for text, marker in zip(kept, layout.markers[1:], strict=True):
            ids += text + marker
        second_from = None if layout.second_from is None else len(layout.markers[0]) + len(kept[0]) + layout.second_from
        return Item(ids, second_from=second_from, is_truncated=kept != texts)


def _cut(texts: list[list[int]], room: int) -> list[list[int]]:
    """Shorten the texts to `room` tokens in all. Of two, the longer loses its end first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    if len(first) > len(second):
        return _cut([second, first], room)[::-1]
    first = first[: room // 2]
    return [first, second[: room - len(first)]]
