"""Checks the images of a rendered prompt, and encodes the prompt with their token ids. This runs on a worker."""

import base64
import io
from collections.abc import Sequence

from msgspec import structs

from tabby_core.api import IMAGE_TYPES, ApiError, Attachment, Media, Prompt
from tabby_core.cache_scope import current_scope
from tabby_core.config.settings import Limits
from tabby_core.models.model import Model
from tabby_core.models.token_tables import TokenTables
from tabby_core.prompt.escaping import unescaped
from tabby_core.prompt.images import IMAGE_MARK
from tabby_core.worker_task import checkpoint

_SHOWN_IMAGE = "[image]"  # stands for an image in `Prompt.text`, which people read
_FORMATS = [media_type.removeprefix("image/") for media_type in sorted(IMAGE_TYPES)]
_IN_BASE64_URLS = bytes.maketrans(b"-_", b"+/")


def encode_prompt(
    text: str,
    attachments: Sequence[Attachment],
    model: Model,
    token_tables: TokenTables | None,
    limits: Limits,
    context_length: int | None,
) -> tuple[Prompt, tuple[Media, ...]]:
    """Return the prompt for a rendered text, and the places of the images that are marked in it."""
    first, *rest = IMAGE_MARK.split(text) if attachments else [text]
    if len(set(rest[::2])) < len(attachments):
        raise ApiError("the chat template drops a message that has an image", param="messages", code="template_error")
    if rest and not rest[-1]:
        raise ApiError("the prompt may not end with an image: add some text after it", param="messages")
    shown, media = unescaped(first), []
    ids = token_tables.encode(first, context_length) if token_tables else None
    for number, after in zip(rest[::2], rest[1::2], strict=True):
        checkpoint()
        attachment, digest, image_ids = _read(attachments[int(number)], model, limits)
        if token_tables is None or ids is None:
            media.append(Media(attachment, len(shown), 0, digest))
        else:
            media.append(Media(attachment, len(ids), len(image_ids), digest))
            ids += [*image_ids, *token_tables.encode(after, context_length)]
            shown += _SHOWN_IMAGE
        shown += unescaped(after)
    return Prompt(shown, ids), tuple(media)


def _read(given: Attachment, model: Model, limits: Limits) -> tuple[Attachment, bytes, Sequence[int]]:
    """Return the decoded attachment, its digest and its ids. An image that was seen before is not decoded again."""
    data = _decode_url(given) if given.url else given.data
    attachment = Attachment(data=data, field=given.field, cache_scope=current_scope())
    digest = attachment.digest()
    if known := model.known_images.get(digest):
        return structs.replace(attachment, media_type=known.media_type), digest, known.ids
    attachment = structs.replace(attachment, media_type=_media_type(data, given, limits.max_image_pixels))
    if attachment.media_type not in model.media_types:
        raise _invalid(given, f"this model cannot read {attachment.media_type}")
    ids = model.engine.media_ids(attachment) if model.tokenizer else []
    model.known_images.add(digest, attachment.media_type, ids)
    return attachment, digest, ids


def _decode_url(attachment: Attachment) -> bytes:
    header, _, payload = attachment.url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _invalid(attachment, "a data: URL must be in base64, as in data:image/png;base64,...")
    try:
        return base64.b64decode(payload.encode().translate(_IN_BASE64_URLS) + b"==")  # some clients drop the padding
    except ValueError:
        raise _invalid(attachment, "the image's base64 is broken") from None


def _media_type(data: bytes, attachment: Attachment, max_pixels: int) -> str:
    """Decode the whole image, so that a broken one never reaches an engine. Its size is checked first."""
    from PIL import Image, UnidentifiedImageError

    too_large = f"the image has more than {max_pixels} pixels (limits.max_image_pixels)"
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height <= max_pixels:
                image.load()
                return f"image/{image.format}".lower().replace("mpo", "jpeg")  # MPO is a JPEG with further frames
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise _invalid(attachment, f"the data is no image of the types {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise _invalid(attachment, f"the image is broken: {error}") from None
    raise _invalid(attachment, too_large)


def _invalid(attachment: Attachment, reason: str) -> ApiError:
    return ApiError(f"{attachment.field or 'an image'}: {reason}", param=attachment.field or None, code="invalid_image")
