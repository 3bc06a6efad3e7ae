"""OpenAI's shapes for a model's entry and for a list, which TabbyAPI's routes have too."""

import time
from collections.abc import Iterable

from tabby_core.api import JsonObject

STARTED = int(time.time())  # when the server started, which every entry gives as its `created`


def card_of(name: str, kind: str = "model") -> JsonObject:
    return {"id": name, "object": kind, "created": STARTED, "owned_by": "tabby-core"}


def list_of(entries: Iterable[object]) -> JsonObject:
    return {"object": "list", "data": list(entries)}
