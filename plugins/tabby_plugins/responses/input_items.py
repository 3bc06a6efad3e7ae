"""Gives ids to a stored response's input items, and lists them a page at a time."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tabby_core.api import ApiError, JsonObject, read_field
from tabby_plugins.responses.history import kind_of

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
# The fields that a request may leave out of a content part, and that the SDKs expect in a list.
_PART_DEFAULTS: dict[str, JsonObject] = {"input_image": {"detail": "auto"}, "output_text": {"annotations": []}}


class PageQuery(Struct):
    """The query string of `GET /v1/responses/{id}/input_items`."""

    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def with_ids(items: list[JsonObject]) -> list[JsonObject]:
    """Return the items, each with an id that no other has. A client pages through them by their ids."""
    taken: set[str] = set()
    copies: Counter[bytes] = Counter()  # equal items are numbered, so that their ids differ
    named = []
    for item in items:
        item_id = item.get("id")
        while not isinstance(item_id, str) or not item_id or item_id in taken:
            # A new id comes from the content, so an item that a client sends with each turn is stored only once.
            json = msgspec.json.encode(item)
            copies[json] += 1
            digest = hashlib.sha256(b"%d%b" % (copies[json], json)).hexdigest()
            prefix = _ID_PREFIXES.get(str(kind_of(item)), "item")
            item_id = f"{prefix}_{digest[:32]}"
        taken.add(item_id)
        named.append(item | {"id": item_id})
    return named


def page_of(items: list[JsonObject], query: Mapping[str, str]) -> JsonObject:
    wanted = read_field(query, PageQuery, strict=False)
    ordered = items if wanted.order == "asc" else items[::-1]
    ids = [item["id"] for item in ordered]
    if wanted.after and wanted.after not in ids:
        message = f"after: the response has no input item {wanted.after!r:.80}"
        raise ApiError(message, param="after", code="invalid_value")
    start = ids.index(wanted.after) + 1 if wanted.after else 0
    page = [_listed(item) for item in ordered[start : start + wanted.limit]]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": start + wanted.limit < len(ordered),
    }


def _listed(item: JsonObject) -> JsonObject:
    """Return an item in its full form, in which a message's content is always a list of parts."""
    item = item | {"type": kind_of(item), "status": item.get("status") or "completed"}
    if item["type"] != "message":
        return item
    parts = item["content"] or []
    if isinstance(parts, str):
        parts = [{"type": "output_text" if item["role"] == "assistant" else "input_text", "text": parts}]
    return item | {"content": [_PART_DEFAULTS.get(str(part.get("type")), {}) | part for part in parts]}
