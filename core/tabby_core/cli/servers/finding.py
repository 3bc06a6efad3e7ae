"""Finds the running servers that a command may mean, and the one among them that has a model."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import click
import msgspec
from msgspec import Struct

from tabby_core.api import ApiError, JsonObject, SetupError
from tabby_core.cli.servers.addresses import may_be_own
from tabby_core.cli.servers.client import ServerClient
from tabby_core.cli.servers.records import ServerRecord, live_records, local_url
from tabby_core.cli.terminal import printable
from tabby_core.config.layers import Configuration
from tabby_core.config.settings import Network
from tabby_core.http.keys.file import KEYS_FILE
from tabby_core.models.names import match_name, name_of

_SECONDS_BETWEEN_LOOKS = 0.25


class ModelCard(Struct, frozen=True):
    """A model as `GET /v1/models` describes it."""

    id: str
    context_length: int | None = None
    capabilities: frozenset[str] = frozenset()


class ServedModel(NamedTuple):
    """A model that a running server has loaded."""

    client: ServerClient
    card: ModelCard


def configured_server(config: Configuration) -> ServerRecord:
    """Return where `serve` would listen if it ran in this folder with this config."""
    host, port = config.network.host, config.network.port
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return ServerRecord(local_url(url), str(Path.cwd()), str(KEYS_FILE.absolute()))


async def running_servers(config: Configuration) -> AsyncGenerator[ServerClient, None]:
    """Yield the servers that answer: that of this folder and its config, and then the user's others, newest first.

    A config that names an address means only its own server.
    """
    network = config.network
    configured = configured_server(config)
    names_address = (network.host, network.port) != (Network().host, Network().port)
    records = live_records(config.data_dir)
    at_address = [record for record in records if urlsplit(record.url).port == network.port]
    here = [record for record in records if record.folder == configured.folder]
    # A server in a container or of a service has no record here. Its address is tried only if one is expected.
    is_expected = names_address or (not here and (network.disable_auth or KEYS_FILE.exists()))
    # `may_be_own` keeps the key from going to another machine, or to another user's program.
    if not at_address and is_expected and may_be_own(network.host, network.port, KEYS_FILE):
        at_address = [configured]
    candidates = [*at_address, *here] if names_address else [*here, *at_address, *records]
    for record in dict.fromkeys(candidates):
        client = ServerClient(record)
        if await client.health():
            yield client


async def server_with(model: str | None, config: Configuration) -> ServedModel | None:
    """Return the first server that has the model, once that is loaded.

    Without a name, the model is the first language model of this folder's server. Another folder's server must have the
    config's first model, if there is one.
    """
    first_configured = next(map(name_of, config.models()), None)
    async for client in running_servers(config):
        default_model = None if client.record.folder == str(Path.cwd()) else first_configured
        try:
            if card := await card_of(client, model or default_model):
                return ServedModel(client, card)
        except (ApiError, SetupError) as error:
            if isinstance(error, ApiError) and error.code == "model_load_failed":  # it has the model, which is broken
                raise
            click.echo(f"The server at {client.url} is not used: {error}", err=True)
    return None


async def card_of(client: ServerClient, model: str | None) -> ModelCard | None:
    """Have the server load a model, or its first language model, and describe it. Return None if it has none."""
    try:
        name = await _served_name(client, model)
    except ApiError as error:
        if error.status == 404:
            return None
        raise
    if name is None:
        return None
    try:  # until a model is loaded, its context length is only a guess
        listing = await client.get("/v1/model/list")
        loaded = [card["id"] for card in listing["data"] if "meta" in card]  # only a loaded model has `meta`
        if name not in loaded:
            click.echo(printable(f"Waiting for the server at {client.url} to load {name}..."), err=True)
            await client.post("/v1/token/encode", {"model": name, "text": ""})  # a cheap request that loads it
    except ApiError as error:
        if error.status not in (400, 404):  # the model has no tokenizer, or the server lacks these routes
            raise
    return await _card(client, name)


async def _served_name(client: ServerClient, model: str | None) -> str | None:
    if model is None:
        return await _first_language_model(client)
    if path := _existing(model):  # two folders may have the same last name, so the server must have this very one
        return await _name_of_model_at(client, path)
    name = (await _card(client, model)).id
    if name == model or ("/" not in model and match_name(model, [name], {})):
        return name
    # The server also matches a name under any owner, or by a glob, which could be another model than the user means.
    # So the name counts only if it is the model's `model_name` or one of its aliases.
    for status in await _statuses(client):
        if status["name"] == name and model.lower() in map(str.lower, status["configured_names"]):
            return name
    return None


async def _first_language_model(client: ServerClient) -> str | None:
    if await client.health() == "loading":  # until that ends, its list is not complete
        click.echo(f"Waiting for the server at {client.url} to start...", err=True)
        while await client.health() == "loading":  # noqa: ASYNC110
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    cards = msgspec.convert((await client.get("/v1/models"))["data"], list[ModelCard])
    return next((card.id for card in cards if "generate" in card.capabilities), None)


async def _name_of_model_at(client: ServerClient, path: Path) -> str | None:
    for status in await _statuses(client):
        folder = Path(client.record.folder, status["folder"])
        places = [folder, *(folder / file for file in status["weight_files"])]
        if any(place.resolve() == path for place in places):
            return str(status["name"])
    return None


async def _statuses(client: ServerClient) -> list[JsonObject]:
    return list((await client.get("/v1/status", access="admin"))["models"])


async def _card(client: ServerClient, name: str) -> ModelCard:
    return msgspec.convert(await client.get(f"/v1/models/{quote(name)}"), ModelCard)


def _existing(model: str) -> Path | None:
    return Path(model).resolve() if Path(model).exists() else None
