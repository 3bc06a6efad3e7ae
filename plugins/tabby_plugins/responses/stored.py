"""Reads stored responses: for the routes that fetch and delete them, and for a request that continues one."""

from tabby_core.api import ApiError, HttpRequest, JsonObject, unsupported_field
from tabby_plugins.responses.history import kind_of
from tabby_plugins.responses.input_items import page_of
from tabby_plugins.responses.records import StoredResponse
from tabby_plugins.responses.store import ResponseStore


async def retrieve(store: ResponseStore, request: HttpRequest) -> JsonObject:
    if request.query.get("stream", "").lower() == "true":
        raise unsupported_field("stream", "this server stores no events, so fetch the response whole")
    return (await _named_in_path(store, request)).response


async def list_input_items(store: ResponseStore, request: HttpRequest) -> JsonObject:
    return page_of((await _named_in_path(store, request)).input, request.query)


async def delete(store: ResponseStore, request: HttpRequest) -> JsonObject:
    response_id = request.path_params["id"]
    if not await store.delete(request.key_id, response_id):
        raise _no_such_response(store, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


async def earlier_items(store: ResponseStore, owner: str, previous_response_id: str | None) -> list[JsonObject]:
    if not previous_response_id:
        return []
    if (previous := await store.response(owner, previous_response_id)) is None:
        name = f"the previous response {previous_response_id!r:.80}"
        raise store.not_found(name, status=400, code="previous_response_not_found", param="previous_response_id")
    return [*previous.input, *previous.response["output"]]


async def without_references(store: ResponseStore, owner: str, items: list[JsonObject]) -> list[JsonObject]:
    """Return a request's items, with the stored item in place of each `item_reference`."""
    if not (places := _places_of_references(items)):
        return items
    resolved = list(items)
    stored_items = await store.items(owner, list(places))
    for (item_id, index), item in zip(places.items(), stored_items, strict=True):
        if item is None:
            field = f"input[{index}]"
            raise store.not_found(f"{field}: the item {item_id!r:.80}", status=400, code="item_not_found", param=field)
        resolved[index] = item
    return resolved


def _places_of_references(items: list[JsonObject]) -> dict[str, int]:
    """Return the index of each reference, by the id that it names."""
    places: dict[str, int] = {}
    for index, item in enumerate(items):
        if kind_of(item) != "item_reference":
            continue
        item_id = item.get("id")
        field = f"input[{index}].id"
        if not isinstance(item_id, str):
            raise ApiError(f"{field}: a reference needs the id of an item", param=field, code="invalid_value")
        # With repeated references, a small request could grow beyond the server's memory.
        if item_id in places:
            message = f"{field}: input[{places[item_id]}] already refers to this item"
            raise ApiError(message, param=field, code="invalid_value")
        places[item_id] = index
    return places


async def _named_in_path(store: ResponseStore, request: HttpRequest) -> StoredResponse:
    response_id = request.path_params["id"]
    if stored := await store.response(request.key_id, response_id):
        return stored
    raise _no_such_response(store, response_id)


def _no_such_response(store: ResponseStore, response_id: str) -> ApiError:
    return store.not_found(f"the response {response_id!r:.80}", status=404, code="response_not_found")
