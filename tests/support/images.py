"""Images of one colour, in the forms in which clients and engines get them, and a real model that can name them."""

import base64
import hashlib
import io
from functools import cache

from PIL import Image

from tabby_core.api import Attachment, Media
from tests.support.weights.hub import hub_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@cache
def smolvlm_folder():
    return hub_model(SMOLVLM, "*.json", "model.safetensors", ignore="*/*")


def png(colour, size=(64, 64)):
    """The bytes of a PNG file. `colour` is a name such as "red", or a tuple of red, green and blue."""
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def png_base64(colour, size=(64, 64)):
    return base64.b64encode(png(colour, size)).decode()


def data_url(colour, size=(64, 64)):
    return f"data:image/png;base64,{png_base64(colour, size)}"


def attachment(colour, size=(64, 64)):
    return Attachment("image/png", png(colour, size))


def media(image, start, length):
    """The `Media` of a job or a feed, for an attachment whose ids lie at `start`."""
    return Media(image, start, length, hashlib.sha256(image.data).digest())
