"""Checks one image and asks the engine for its token ids, unless a request of the same cache scope has sent it before.

A decoded image takes up to hundreds of megabytes, however small its file is, so only two are decoded at a time. An
engine may give the ids only between two forward passes, so the wait for them takes a thread kept for that model.

Pillow is imported late, so that a server that gets no images starts without it.
"""

import base64
import io
from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec import structs

from tabby_core.api import IMAGE_TYPES, ApiError, Attachment
from tabby_core.models.model import Model
from tabby_core.runtime.cache_scope import current_scope
from tabby_core.runtime.threads import WorkerPool, run_in_worker

_FORMATS = [media_type.removeprefix("image/") for media_type in sorted(IMAGE_TYPES)]
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_DECODERS = WorkerPool(2, "decode")


class CheckedImage(NamedTuple):
    """An image that the model can read."""

    attachment: Attachment  # with its bytes and its media type
    digest: bytes
    ids: Sequence[int]


async def check_image(given: Attachment, model: Model, max_pixels: int) -> CheckedImage:
    """Return the image with its bytes, its type and its token ids, or raise a 400 that names its field."""
    attachment, digest, lacked_end = await run_in_worker(partial(_with_data, given))
    if known := model.known_images.get(digest):
        media_type, ids = known
    else:
        media_type = await _DECODERS.run(partial(_media_type, attachment, max_pixels))
        if lacked_end and await _DECODERS.run(partial(_lacks_pixels, attachment.data)):
            raise _invalid(given, "the image is broken: the file is truncated")
        if media_type not in model.media_types:
            raise _invalid(given, f"this model cannot read {media_type}")
        measure = partial(model.engine.media_ids, structs.replace(attachment, media_type=media_type))
        ids = await model.image_threads.run(measure) if model.tokenizer else []
        model.known_images[digest] = media_type, array("q", ids)
    return CheckedImage(structs.replace(attachment, media_type=media_type), digest, ids)


def _with_data(given: Attachment) -> tuple[Attachment, bytes, bool]:
    """Return the attachment with its bytes, its digest, and whether it is a JPEG whose end marker had to be added."""
    data = _decode_url(given) if given.url else given.data
    # Some cameras leave that marker out. Viewers do not mind, but Pillow does.
    lacks_end = data.startswith(_JPEG_START) and data.rfind(_JPEG_END) < data.rfind(_JPEG_SCAN)
    if lacks_end:
        data = data.removesuffix(_JPEG_END[:1]) + _JPEG_END
    attachment = Attachment(data=data, field=given.field, cache_scope=current_scope())
    return attachment, attachment.digest(), lacks_end


def _lacks_pixels(jpeg: bytes) -> bool:
    """Return whether a JPEG is truncated, which its decoder does not report once the end marker has been added.

    The decoder makes up the missing pixels. So if filler bytes before that marker change the pixels, some were missing.
    """
    from PIL import Image

    padded = jpeg.removesuffix(_JPEG_END) + b"\x55" * 64 + _JPEG_END
    return hash(Image.open(io.BytesIO(jpeg)).tobytes()) != hash(Image.open(io.BytesIO(padded)).tobytes())


def _decode_url(attachment: Attachment) -> bytes:
    header, _, payload = attachment.url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _invalid(attachment, "a data: URL must be in base64, as in data:image/png;base64,...")
    try:
        return base64.b64decode(payload.encode().translate(_FROM_URL_SAFE) + b"==")  # some clients drop the padding
    except ValueError:
        raise _invalid(attachment, "the image's base64 is broken") from None


def _media_type(attachment: Attachment, max_pixels: int) -> str:
    """Decode the whole image, so that a broken one never reaches an engine. Its size is checked first."""
    from PIL import Image, UnidentifiedImageError

    too_large = f"the image has more than {max_pixels} pixels (limits.max_image_pixels)"
    try:
        with Image.open(io.BytesIO(attachment.data), formats=_FORMATS) as image:
            if image.width * image.height <= max_pixels:
                image.load()
                return f"image/{image.format}".lower().replace("mpo", "jpeg")  # MPO is a JPEG with further frames
    except Image.DecompressionBombError:
        raise _invalid(attachment, too_large) from None
    except UnidentifiedImageError:
        raise _invalid(attachment, f"the data is no image of the types {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise _invalid(attachment, f"the image is broken: {error}") from None
    raise _invalid(attachment, too_large)


def _invalid(attachment: Attachment, reason: str) -> ApiError:
    return ApiError(f"{attachment.field or 'an image'}: {reason}", param=attachment.field or None, code="invalid_image")
