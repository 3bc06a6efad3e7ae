"""`tabby-core pull`, which downloads a model from the Hugging Face hub without loading it."""

import shlex
import sys
from typing import Any

import click
from rich.filesize import decimal

from tabby_core.api import SetupError
from tabby_core.cli.options import backend_option, config_option, load_config, plugins_option, set_option
from tabby_core.cli.terminal import printable
from tabby_core.models.plan import plan_model

_INTERRUPTED = 130  # the exit status that shells give for Ctrl-C
_ROUTES = {"embed": "/v1/embeddings", "rank": "/v1/rerank"}


@click.command("pull")
@click.argument("model")
@config_option
@backend_option
@set_option
@plugins_option
def command(model: str, **options: Any) -> None:
    """Download a model from the Hugging Face hub.

    MODEL is OWNER/REPOSITORY[@REVISION][:VARIANT]. Only the files that its backend needs are downloaded. If the
    download is interrupted, the same command continues it. The model's folder is printed at the end.
    """
    config = load_config(model, **options)
    if not config.models():
        raise click.UsageError("MODEL is blank: give OWNER/REPOSITORY.")
    plan = plan_model(config.models()[0], config)  # this fetches only the small files
    folder = plan.source.folder
    backend = plan.require_backend(config.plugins)

    weights = plan.needed_files()
    missing = [file for file in weights if not (folder / file).exists()]
    if missing and not plan.location.is_on_hub:
        raise SetupError(f"{folder} lacks {missing[0]}, and is not from the hub; give OWNER/REPOSITORY")
    try:
        for number, file in enumerate(missing, 1):
            click.echo(printable(f"[{number}/{len(missing)}] Downloading {file}"), err=True)
            plan.location.fetch([file], resumable=True)
    except KeyboardInterrupt:
        click.echo("\nStopped. Run the same command to continue.", err=True)
        sys.exit(_INTERRUPTED)

    plan.location.mark_whole()  # from now on, this commit is the one that is used without the hub

    size = decimal(sum((folder / file).stat().st_size for file in weights))
    state = "is now" if missing else "was already"
    click.echo(f"{model} {state} on disk, with {size} of weights for the {backend.name} backend.", err=True)
    if reason := backend.unavailable():
        click.echo(f"To run it: {reason}", err=True)
    else:
        # A backend may read the task from the weights, which the first plan could not do before they had arrived.
        task = plan_model(config.models()[0], config).task
        advice = "Try it: tabby-core chat" if task == "generate" else f"Serve it at {_ROUTES[task]}: tabby-core serve"
        click.echo(f"{advice} {shlex.quote(model)}", err=True)
    click.echo(folder)
