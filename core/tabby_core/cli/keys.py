"""`tabby-core keys`, which adds, lists, limits and revokes API keys. A server sees a change at its next request."""

import json
from pathlib import Path

import click
import msgspec

from tabby_core.api import JsonObject, SetupError
from tabby_core.cli.options import json_option
from tabby_core.cli.terminal import table
from tabby_core.http.keys.editing import add_key, create_keys_file, limit_key, revoke_key
from tabby_core.http.keys.file import KEYS_FILE, Key, read_keys
from tabby_core.runtime.request_context import KeyLimits

_SHORTEST_TO_HINT_AT = 24  # the first characters of a shorter key would give away too much of it

_file_option = click.option(
    "--file",
    type=click.Path(path_type=Path, dir_okay=False),
    default=KEYS_FILE,
    help="The file with the keys. Default: ./api_tokens.yml, which a server reads in its own working folder.",
)
_max_requests_option = click.option(
    "--max-requests", type=click.IntRange(min=1), help="The most requests that the key may have at once."
)
_models_option = click.option(
    "--model", "models", multiple=True, help="A model that the key may use. Repeat it for several. Default: all."
)


@click.group("keys")
def command() -> None:
    """Add, list, limit and revoke API keys."""


@command.command("add")
@click.argument("name")
@click.option("--admin", is_flag=True, help="Let the key use the admin routes too.")
@_max_requests_option
@_models_option
@_file_option
def add(name: str, admin: bool, max_requests: int | None, models: tuple[str, ...], file: Path) -> None:
    """Make a key, and print it. NAME appears in the log and the metrics."""
    if create_keys_file(file):
        click.echo(f"Created {file.absolute()}, which also has the server's own api_key and admin_key.", err=True)
    key = add_key(file, name.strip(), is_admin=admin, limits=KeyLimits(max_requests, models or None))
    click.echo(f"Added the {key.access} key '{key.name}' to {file}.", err=True)
    click.echo(key.secret)


@command.command("limit")
@click.argument("name")
@_max_requests_option
@_models_option
@_file_option
def limit(name: str, max_requests: int | None, models: tuple[str, ...], file: Path) -> None:
    """Replace a key's limits. Without options, it has none."""
    limits = KeyLimits(max_requests, models or None)
    limit_key(_existing(file), name.strip(), limits)
    click.echo(f"The key '{name.strip()}' has {_in_words(limits) or 'no limits'}.")


@command.command("list")
@_file_option
@json_option
def list_keys(file: Path, as_json: bool) -> None:
    """Show each key's name, access, id and limits, and never the whole key."""
    keys = read_keys(_existing(file))
    if as_json:
        click.echo(json.dumps([_row(key) for key in keys], indent=2))
        return
    headings = ["NAME", "ACCESS", "ID", "KEY", "LIMITS" if any(_in_words(key.limits) for key in keys) else ""]
    cells = [[key.name or None, key.access, key.short_id, _hint(key), _in_words(key.limits)] for key in keys]
    click.echo(table([headings, *cells]))


@command.command("revoke")
@click.argument("key", metavar="NAME|ID")
@_file_option
def revoke(key: str, file: Path) -> None:
    """Remove a key, by its name or by the id that `list` shows."""
    revoked = revoke_key(_existing(file), key.strip())
    click.echo(f"Revoked the {revoked.access} key '{revoked.name or revoked.short_id}'.")
    if revoked.access == "admin" and all(other.access != "admin" for other in read_keys(file)):
        click.echo("No admin key is left. To make one, run: tabby-core keys add --admin NAME", err=True)


def _existing(file: Path) -> Path:
    if not file.exists():
        raise SetupError(f"there is no {file.absolute()}; run this in the server's working folder, or give --file")
    return file


def _row(key: Key) -> JsonObject:
    limits: JsonObject = msgspec.to_builtins(key.limits)
    return {"name": key.name, "access": key.access, "id": key.short_id, "key": _hint(key)} | limits


def _hint(key: Key) -> str:
    return f"{key.secret[:5]}..." if len(key.secret) >= _SHORTEST_TO_HINT_AT else "..."


def _in_words(limits: KeyLimits) -> str:
    requests = f"at most {limits.max_requests} requests at once" if limits.max_requests else ""
    models = "" if limits.models is None else f"only the models: {', '.join(limits.models) or 'none'}"
    return "; ".join(filter(None, (requests, models)))
