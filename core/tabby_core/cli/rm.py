"""`tabby-core rm`, which deletes a download from the Hugging Face hub's cache. It deletes nothing anywhere else."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from msgspec import structs
from rich.filesize import decimal

from tabby_core.api import Backend, ModelSource, SetupError
from tabby_core.cli.options import config_option, load_config, set_option
from tabby_core.cli.terminal import printable
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.files.folder import files_in
from tabby_core.models.files.hub_cache import cached_snapshots, snapshots_of
from tabby_core.models.files.hub_removal import Removal
from tabby_core.models.files.locate import HUB_ID, SMALL_FILES
from tabby_core.models.plan import check_entry
from tabby_core.runtime.spelling import suggestion


@click.command("rm")
@click.argument("model")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Without a terminal, this is required.")
@config_option
@set_option
def command(model: str, yes: bool, **options: Any) -> None:
    """Delete a model that was downloaded from the Hugging Face hub.

    MODEL is OWNER/REPOSITORY[@REVISION][:VARIANT]. Other revisions and variants stay, and so do the models in model_dir
    and those of Ollama and LM Studio.
    """
    removal, variants = _plan(model, load_config(**options))
    if foreign := removal.foreign_files():
        raise SetupError(f"nothing is deleted, as {foreign[0]} is no download and may be the only copy; move it first")
    commit_count = sum(path.is_dir() for path in removal.paths)  # each folder is one commit's snapshot
    more_commits = f" and {commit_count - 1} more of its commits" if commit_count > 1 else ""
    with_variants = f" with the variants {', '.join(variants)}" if len(variants) > 1 else ""
    what = printable(f"{model}{with_variants}{more_commits} ({decimal(removal.size)}) from {removal.home.parent}")
    if not yes:
        if not sys.stdin.isatty():
            raise SetupError(f"there is no terminal to ask in; add --yes to delete {what}")
        click.confirm(f"Delete {what}?", abort=True, err=True)
    removal.carry_out()
    click.echo(f"Deleted {what}.")


def _plan(model: str, config: Configuration) -> tuple[Removal, list[str]]:
    """Return what to delete, and the variants that go with it. The last variant takes the whole revision along."""
    hub_id = HUB_ID.fullmatch(model)
    snapshots = snapshots_of(hub_id["repository"], hub_id["revision"]) if hub_id else []
    if not (hub_id and snapshots):
        raise SetupError(_why_not(model, config))
    folders = [snapshot.folder.absolute() for snapshot in snapshots]
    whole_revision = Removal.of_revision(folders, hub_id["revision"])
    variants = list(_variants_in(folders, config))
    names = list(dict.fromkeys(name for name, _backend, _source in variants))
    wanted = hub_id["variant"]
    if wanted is None:
        return whole_revision, names

    weights: set[Path] = set()
    companions: set[Path] = set()  # other variants may share these, such as a vision projector
    for name, backend, source in variants:
        if name.lower() == wanted.lower():
            weights.update(source.folder / file for file in backend.weights(source))
            companions.update(source.folder / file for file in backend.extra_files(source, backend.settings()))
    if not weights:
        raise SetupError(f"the download has no variant {wanted}; it has: {', '.join(names) or 'none'}")
    all_files = {file for folder in folders for file in folder.rglob("*") if file.is_file()}
    other_files = all_files - weights - companions
    are_all_small = all(any(map(file.match, SMALL_FILES)) for file in other_files)
    if are_all_small and not snapshots[0].unfinished_downloads():
        return whole_revision, [wanted]
    return Removal(whole_revision.home, tuple(weights)), [wanted]


def _variants_in(folders: list[Path], config: Configuration) -> Iterator[tuple[str, Backend[Any], ModelSource]]:
    for folder in folders:
        source = ModelSource(folder, files_in(folder))
        for backend in config.plugins.backends.values():
            for name in backend.variants(source):
                yield name, backend, structs.replace(source, variant=name)


def _why_not(model: str, config: Configuration) -> str:
    """Return why a name that is not in the hub's cache cannot be deleted here, and how it can be."""
    try:
        location = check_entry(config.model({"model_name": Entry(model, "MODEL")}), config.plugins)
    except SetupError:
        location = None
    stored = location.copy_in_a_store() if location else None
    if stored and stored.store == "ollama":
        return f"{model} is Ollama's, so delete it with: ollama rm {stored.name}"
    if stored and stored.store == "lmstudio":
        return f"{model} is LM Studio's, so delete it there"
    if stored or (location and not location.is_on_hub):
        return f"{model} is not in the hub's cache, and may be the only copy. To delete it, remove its files yourself"
    return f"there is no download '{model}'{suggestion(model, cached_snapshots())}"
