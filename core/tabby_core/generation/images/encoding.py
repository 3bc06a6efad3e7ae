"""Encodes a rendered prompt, with the token ids of its images in their places. This runs on a worker."""

from collections.abc import Sequence

from tabby_core.api import ApiError, Media, Prompt
from tabby_core.generation.images.checks import CheckedImage
from tabby_core.models.token_tables import TokenTables
from tabby_core.prompt.escaping import unescaped, with_broken_tokens
from tabby_core.prompt.images import IMAGE_MARK
from tabby_core.runtime.worker_task import checkpoint

_SHOWN_IMAGE = "[image]"  # stands for an image in `Prompt.text`, which people read


def encode_prompt(
    text: str, images: Sequence[CheckedImage], token_tables: TokenTables | None, context_length: int | None
) -> tuple[Prompt, tuple[Media, ...]]:
    """Return the prompt, and each image's place in it. Without a tokenizer, a place is counted in characters."""
    pieces = IMAGE_MARK.split(text) if images else [text]  # alternately a text and an image's number
    first_text, numbers, texts_after = pieces[0], pieces[1::2], pieces[2::2]
    if len(set(numbers)) < len(images):
        raise ApiError("the chat template drops a message that has an image", param="messages", code="template_error")
    if texts_after and not texts_after[-1]:
        raise ApiError("the prompt may not end with an image: add some text after it", param="messages")
    # Control tokens that a user typed are escaped. An engine that gets text must not find them whole again.
    as_text = unescaped if token_tables else with_broken_tokens
    shown = as_text(first_text)
    media = []
    ids = token_tables.encode(first_text, context_length) if token_tables else None
    for number, after in zip(numbers, texts_after, strict=True):
        checkpoint()
        image = images[int(number)]
        if token_tables is None or ids is None:
            media.append(Media(image.attachment, len(shown), 0, image.digest))
        else:
            media.append(Media(image.attachment, len(ids), len(image.ids), image.digest))
            ids += [*image.ids, *token_tables.encode(after, context_length)]
            shown += _SHOWN_IMAGE
        shown += as_text(after)
    return Prompt(shown, ids), tuple(media)
