"""Turns images into a model's token ids and pixel tensors, with the processor that transformers has for the model."""

import json
import re
from copy import copy
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
    PROCESSOR_MAPPING_NAMES,
    processor_class_from_name,
)
from transformers.video_processing_utils import VideoProcessorMixin

from tabby_backends.transformers.errors import NoVisionError, first_line
from tabby_core.api import ModelSource
from tabby_core.stepping.state_files import weights_identity

# transformers names a package that it lacks in one of these ways.
_MISSING_PACKAGE = re.compile(r"(?:requires the |Missing optional dependencies: |No module named '|Package `)([\w-]+)")


class ImageProcessor:
    """A model's processor, and the text that stands for an image. `max_edge` bounds an image's longer side."""

    def __init__(self, source: ModelSource, max_edge: int | None) -> None:
        try:
            self._processor = _load(source)
            self.placeholder = _placeholder(self._processor)
        except Exception as error:  # Several libraries read these files, and each has its own exceptions.
            raise NoVisionError(_explanation(error)) from error
        self._max_edge = max_edge
        files = weights_identity(source.folder.glob("*processor_config.json"))
        # This names all that decides which tensors an image becomes.
        self.identity = repr((files, type(self._processor.image_processor).__name__, self.placeholder, max_edge))

    def with_max_edge(self, max_edge: int) -> "ImageProcessor":
        other = copy(self)
        other._max_edge = max_edge
        return other

    def process(self, text: str, images: list[Image]) -> dict[str, Any]:
        """Return the model's inputs for a text that has one `placeholder` for each image."""
        options = {}
        if max_edge := self._max_edge:
            images = [image.copy() for image in images]
            for image in images:
                image.thumbnail((max_edge, max_edge))
            # A size that is only a longest edge may be one that every image is enlarged to, as in SmolVLM.
            size = dict(getattr(self._processor.image_processor, "size", None) or {})
            if size.keys() == {"longest_edge"}:
                options["size"] = {"longest_edge": min(max_edge, size["longest_edge"])}
        inputs = self._processor(
            text=[text], images=[images], images_kwargs=options, add_special_tokens=False, return_tensors="pt"
        )
        # A single text has no padding, so its mask says nothing.
        return {name: value for name, value in inputs.items() if name != "attention_mask"}


def ids_of(inputs: dict[str, Tensor]) -> list[int]:
    return inputs["input_ids"][0].tolist()


def without_video(processor_class: Any) -> Any:
    """Return a subclass that accepts an empty video processor. A real one needs torchvision, and so does its check."""

    def check(self: Any, name: str, argument: object) -> Any:
        """Like transformers' own check, raise for an argument of a wrong class, and else return the right class."""
        if name != "video_processor":
            return processor_class.check_argument_for_proper_class(self, name, argument)
        return VideoProcessorMixin

    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": check})


def _load(source: ModelSource) -> Any:
    """Load the class that the model's files name, or else its architecture's. Both are always transformers' own."""
    files = (source.folder / f"{name}_config.json" for name in ("processor", "preprocessor", "tokenizer"))
    names = [json.loads(file.read_bytes()).get("processor_class") for file in files if file.is_file()]
    names.append(PROCESSOR_MAPPING_NAMES.get(str(source.config.get("model_type"))))
    classes = (processor_class_from_name(name) for name in names if name)
    processor_class = next(filter(None, classes), None)
    if processor_class is None or "image_processor" not in processor_class.get_attributes():
        raise ValueError("transformers has none for this model's images")
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if "video_processor" in processor_class.get_attributes():
        processor_class = without_video(processor_class)
        options["video_processor"] = VideoProcessorMixin()
    return processor_class.from_pretrained(source.folder, **options)


def _placeholder(processor: Any) -> str:
    """Return what the chat template prints for an image, which is the processor's image token and any markers."""
    token = str(getattr(processor, "image_token", ""))
    template = processor.chat_template or processor.tokenizer.chat_template
    if not template:
        return token

    def render(*parts: dict[str, str]) -> str:
        content = [{"type": "text", "text": "Qbefore"}, *parts, {"type": "text", "text": "Qafter"}]
        messages = [{"role": "user", "content": content}]
        default = template["default"] if isinstance(template, dict) else template
        return str(processor.tokenizer.apply_chat_template(messages, chat_template=default, tokenize=False))

    try:
        with_image, without_image = render({"type": "image"}), render()
    except Exception:  # A template that knows only text can fail in any way on a list of parts.
        return token
    printed = with_image.partition("Qbefore")[2].rpartition("Qafter")[0]  # what stands between the made-up words
    if token not in printed:  # Some templates move the images to the start of the message, as LLaVA's does.
        differences = (index for index, letter in enumerate(without_image) if with_image[index : index + 1] != letter)
        start = next(differences, 0)
        printed = with_image[start : start + len(with_image) - len(without_image)]  # the text that the image added
    return printed if token in printed else token


def _explanation(error: Exception) -> str:
    if missing := _MISSING_PACKAGE.search(str(error)):
        package = missing[1].lower().replace("_", "-")
        return f"its processor needs a package that is not installed: pip install {package}"
    return f"its processor cannot be loaded: {first_line(error)}"
