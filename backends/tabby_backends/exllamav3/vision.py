"""Loads a model's vision tower, and keeps the embeddings of the images that it has encoded.

The library gives each embedding fresh token ids, and its prefix cache compares ids. So an image that is sent again hits
the cache only while its embedding is kept here.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from cachetools import LRUCache
from exllamav3 import Model

from tabby_core.api import ApiError, Attachment, EngineError, Media

logger = logging.getLogger(__name__)


class VisionTower:
    """The part of a model that turns images into embeddings. Its caller holds the library's lock."""

    def __init__(self, config: Any, tokenizer: Any, cache_bytes: int) -> None:
        self.model = Model.from_config(config, component="vision")
        self._tokenizer = tokenizer
        self._embeddings: LRUCache[bytes, Any] = LRUCache(cache_bytes, _size_of)

    def length_of(self, attachment: Attachment) -> int:
        """Return the most tokens that the image can take in a prompt."""
        return len(self._embedding(attachment, attachment.digest()).token_list)

    def insert(self, prompt: list[int], images: Sequence[Media]) -> tuple[list[int], list[Any]]:
        """Return the prompt with the library's own ids in the images' places, and the embeddings that they refer to."""
        embeddings: dict[bytes, Any] = {}
        ids: list[int] = []
        done = 0
        for media in images:
            if media.digest not in embeddings:
                embeddings[media.digest] = self._embedding(media.attachment, media.digest)
            ids += prompt[done : media.start]
            ids += embeddings[media.digest].token_list_at(len(ids))  # some models pad an image by its position
            done = media.start + media.length
        return ids + prompt[done:], list(embeddings.values())

    def unload(self) -> None:
        self._embeddings.clear()
        self.model.unload()

    def _embedding(self, attachment: Attachment, digest: bytes) -> Any:
        if (known := self._embeddings.get(digest)) is not None:
            return known
        image = attachment.image()
        with torch.inference_mode():
            try:
                embedding = self.model.get_image_embeddings(self._tokenizer, image)
            except (ValueError, AssertionError) as error:  # the library refuses some shapes, such as a thin line
                reason = f"{attachment.field or 'an image'}: this model cannot read the image: {error}"
                raise ApiError(reason, param=attachment.field or None, code="invalid_image") from None
            except Exception as error:
                logger.exception("An image could not be encoded")
                raise EngineError(f"The engine failed to encode an image: {error}") from None
            if _size_of(embedding) <= self._embeddings.maxsize:
                self._embeddings[digest] = embedding
        return embedding


def _size_of(embedding: Any) -> int:
    return sum(tensor.nbytes for tensor in (embedding.embeddings, *(embedding.deepstack_embeddings or ())))
