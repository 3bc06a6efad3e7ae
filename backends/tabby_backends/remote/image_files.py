"""Turns an attachment into a file that every engine reads in the same way.

llama-server reads no WebP, ignores a photo's orientation, shows what lies under transparent pixels, and aborts on an
image that is a mere line. So any file but a plain PNG or JPEG of an ordinary shape is written anew.
"""

import asyncio
import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache, cached

from tabby_core.api import Attachment

if TYPE_CHECKING:
    from PIL.Image import Image

_CACHED_BYTES = 64 * 2**20  # a client sends all its images again with each turn
_LONGEST_SIDE, _WIDEST_RATIO = 8192, 50
_DECODERS = ThreadPoolExecutor(2, thread_name_prefix="convert")  # few, because a decoded image is large


class ImageFile(NamedTuple):
    """An image in base64."""

    media_type: str
    data: str

    @property
    def url(self) -> str:
        """An engine must get only this kind of URL, since it would fetch or open any other."""
        return f"data:{self.media_type};base64,{self.data}"


async def read_image_file(attachment: Attachment) -> ImageFile:
    return await asyncio.get_running_loop().run_in_executor(_DECODERS, image_file, attachment)


@cached(LRUCache(_CACHED_BYTES, lambda file: len(file.data)), key=Attachment.digest, lock=threading.Lock())
def image_file(attachment: Attachment) -> ImageFile:
    """Return a plain image's own bytes, and any other as an upright RGB PNG. This blocks."""
    import PIL.Image  # it is slow to import, and most servers get no image

    with PIL.Image.open(io.BytesIO(attachment.data)) as given:
        is_plain = given.format in ("PNG", "JPEG") and given.mode == "RGB" and "transparency" not in given.info
        if is_plain and _is_upright(given) and min(given.size) * _WIDEST_RATIO >= max(given.size):
            return ImageFile(f"image/{given.format}".lower(), base64.b64encode(attachment.data).decode())
    image = attachment.image()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    least = max(image.size) // _WIDEST_RATIO  # A side that is thinner than this is stretched.
    stretched = image.resize((max(image.width, least), max(image.height, least)))
    file = io.BytesIO()
    stretched.save(file, "PNG", compress_level=1)
    return ImageFile("image/png", base64.b64encode(file.getvalue()).decode())


def _is_upright(image: "Image") -> bool:
    from PIL import ExifTags

    try:
        return bool(image.getexif().get(ExifTags.Base.Orientation, 1) == 1)
    except Exception:  # The EXIF is broken, and the engine might fail on it too.
        return False
