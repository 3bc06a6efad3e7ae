"""Images on their way from a client's message to an engine."""

import hashlib
import io
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp"})

_ORIENTATION = 0x112  # EXIF's tag, whose values from 2 on ask for these turns
_TURN_NAMES = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_TURNS: dict[object, str] = dict(enumerate(_TURN_NAMES, 2))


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
        # Every plugin imports this module, and only a request with an image needs Pillow.
        from PIL import Image

        layer: Image.Image = Image.open(io.BytesIO(self.data))
        layer.load()
        turn = _turn_of(layer)
        if layer.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
            transparent_grey = layer.info.get("transparency")
            to_8_bits = [255 if grey == transparent_grey else grey >> 8 for grey in range(2**16)]
            layer = layer.convert("I").point(to_8_bits, "L")
            layer.info.clear()
        if layer.has_transparency_data:
            layer = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer.convert("RGBA"))
        layer = layer.convert("RGB")
        layer.info.clear()  # a model's processor would read the EXIF again
        return layer.transpose(Image.Transpose[turn]) if turn else layer


def _turn_of(image: "Image") -> str | None:
    """Return the name of the transposition that makes the image upright. Like a viewer, it ignores broken EXIF."""
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except Exception:  # Pillow raises many kinds
        return None


class Media(Struct, frozen=True):
    """An attachment, and the place in a job's prompt that holds the ids which `Engine.media_ids` gave for it."""

    attachment: Attachment
    start: int  # in tokens, or in characters if the prompt is text
    length: int  # 0 if the prompt is text
    digest: bytes  # that of the attachment; two images may have the same ids, so a cache must compare this
