"""`tabby-core index`, which adds repositories to the search index, updates them and removes them.

`tabby-core --help` imports this module. So the indexers, which need an optional extra, and the progress bar, which is
slow to import, are imported where they are used.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from tabby_core.api import ApiError, Config, Services, SetupError
from tabby_plugins.code_search.provider import missing_extra
from tabby_plugins.code_search.repositories import Repository, RepositoryError, parse_repository
from tabby_plugins.code_search.settings import SearchSettings

if TYPE_CHECKING:
    from tabby_plugins.code_search.indexer import Indexer

T = TypeVar("T")
OpenServices = Callable[[Config], AbstractAsyncContextManager[Services]]


def index_command(load_config: Callable[[Path | None], Config], open_services: OpenServices) -> click.Command:
    @click.command()
    @click.option(
        "--config", "config_file", type=click.Path(path_type=Path), help="Read this config file. Default: ./config.yml."
    )
    @click.option("--remove", is_flag=True, help="Take the named repositories out of the index.")
    @click.option("--rebuild", is_flag=True, help="Build a new index, even if the old one is unreadable or outdated.")
    @click.argument("names", metavar="[REPO]...", nargs=-1)
    def index(config_file: Path | None, remove: bool, rebuild: bool, names: tuple[str, ...]) -> None:
        """Index repositories for code search and code completion.

        Each REPO is a folder or a git URL. Without a REPO, index those that code_search.repositories lists in the
        config, and remove those that it listed before but no longer does.
        """
        if remove and (rebuild or not names):
            raise click.UsageError("--remove takes at least one REPO, and no --rebuild.")
        if reason := missing_extra():
            raise SetupError(reason)
        config = load_config(config_file)
        settings = config.section(SearchSettings)
        configured = _by_url(settings.repositories)
        chosen = _by_url(names) or configured
        if not chosen:
            raise SetupError("nothing to index: name a folder or a git URL, or list code_search.repositories")

        from tabby_plugins.code_search.indexer import Indexer  # it needs the extra, which was checked above

        with closing(Indexer(config.data_dir, settings, rebuild=rebuild)) as indexer:
            failed, dropped = [], []
            for url, repository in chosen.items():
                if remove:
                    if url not in indexer.manifests:
                        indexed = ", ".join(indexer.manifests) or "none"
                        raise SetupError(f"{url} is not indexed; the index has: {indexed}")
                    dropped.append(url)
                elif not _update(indexer, repository, configured=url in configured):
                    failed.append(url)
            if not names:  # remove what the config listed at an earlier run, and no longer does
                dropped = [url for url, old in indexer.manifests.items() if old.configured and url not in chosen]
            for url in dropped:
                indexer.remove(url)
                click.echo(f"{url}: removed")
            # A rebuild with failures is not committed, because the failed repositories would vanish from the index.
            if not (rebuild and failed):
                indexer.commit()
                if settings.embedding_model:  # The indexer's lock covers the vectors too.
                    asyncio.run(_update_vectors(config, open_services, settings.embedding_model, rebuild=rebuild))
        if failed:
            message = f"could not index {', '.join(failed)}"
            raise SetupError(f"nothing was rebuilt: {message}" if rebuild else message)

    return index


def _by_url(names: tuple[str, ...]) -> dict[str, Repository]:
    return {repository.url: repository for repository in map(parse_repository, names)}


def _update(indexer: Indexer, repository: Repository, *, configured: bool) -> bool:
    """Index one repository, print the result, and return whether it succeeded."""
    click.echo(f"{'Reading' if repository.folder else 'Fetching'} {repository.url}", err=True)
    try:
        summary = indexer.update(repository, configured=configured, track=_with_progress)
    except RepositoryError as error:
        click.echo(f"{repository.url}: {error}", err=True)
        return False
    for path, reason in summary.skipped.items():
        click.echo(f"Skipped {path!r}: {reason}", err=True)
    click.echo(
        f"{repository.url}: {summary.read} files read ({summary.definitions} definitions), "
        f"{summary.unchanged} unchanged, {summary.deleted} deleted, {len(summary.skipped)} skipped"
    )
    return True


async def _update_vectors(config: Config, open_services: OpenServices, model: str, *, rebuild: bool) -> None:
    from tabby_plugins.code_search.vector_indexer import update_vectors

    track = partial(_with_progress, description="Embedding")
    try:
        async with open_services(config) as services:
            embedded, kept = await update_vectors(config.data_dir / "index", services, model, track, rebuild=rebuild)
    except (ApiError, SetupError, OSError) as error:
        message = f"the keywords are indexed, but not the vectors (code_search.embedding_model): {error}"
        raise SetupError(message) from error
    click.echo(f"{model}: {embedded} definitions embedded, {kept} unchanged")


def _with_progress(items: Sequence[T], description: str = "Indexing") -> Iterator[T]:
    if not items:
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        yield from progress.track(items, description=description)
