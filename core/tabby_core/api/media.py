"""Images on their way from a client's message to an engine."""

import hashlib
import io
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp"})


class Attachment(Struct, frozen=True):
    """An image in a message.

    A protocol gives either `data` or `url`. Before an engine sees the attachment, the core has decoded or fetched the
    URL into `data`, has checked that it is a whole image of an allowed size, and has set `media_type` from its bytes.
    """

    media_type: str = ""
    data: bytes = b""
    offset: int = 0  # its place in the message's text, in characters
    url: str = ""  # a data: URL or a web address
    field: str = ""  # the request's field that held it, for error messages
    cache_scope: str = ""  # that of the request's jobs; the core sets it

    def digest(self) -> bytes:
        """Return the key under which to cache the image: the SHA-256 of its scope and its data. This blocks."""
        digest = hashlib.sha256(self.cache_scope.encode())
        digest.update(self.data)
        return digest.digest()

    def image(self) -> "Image":
        """Decode the data to an upright RGB image, with white behind any transparent part. This blocks."""
        from PIL import Image, ImageOps

        layer = ImageOps.exif_transpose(Image.open(io.BytesIO(self.data)))
        if layer.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
            layer = layer.point(lambda value: value / 256)
        return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer.convert("RGBA")).convert("RGB")


class Media(Struct, frozen=True):
    """An attachment, and the place in a job's prompt that holds the ids which `Engine.media_ids` gave for it.

    In a prompt that is text, `start` counts characters and `length` is 0.
    """

    attachment: Attachment
    start: int
    length: int
    digest: bytes  # that of the attachment; two images may have the same ids, so a cache must compare this
