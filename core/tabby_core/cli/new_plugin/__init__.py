"""`tabby-core new-plugin`, which writes the starting files of a plugin package."""

import click

from tabby_core.cli.inspect import read_model
from tabby_core.cli.new_plugin.from_model import Proposal, no_proposal, propose_format
from tabby_core.cli.new_plugin.scaffold import KINDS, check_name, write_package
from tabby_core.cli.new_plugin.source import Source
from tabby_core.cli.options import plugins_option
from tabby_core.config.layers import Configuration
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.plugins.loading import Plugins


@click.command("new-plugin")
@click.argument("kind", type=click.Choice(list(KINDS)))
@click.argument("name")
@click.option("--from-model", "model", metavar="FOLDER", help="Derive a format from this model's chat template.")
@plugins_option
def command(kind: str, name: str, model: str | None, plugin_choice: list[str] | None) -> None:
    """Create a plugin package with tests.

    It is written to the new folder ./tabby-KIND-NAME.
    """
    if model is not None and kind != "format":
        raise click.UsageError("--from-model derives only formats: use `new-plugin format`, or leave the option out")
    check_name(name)
    plugins = Plugins(plugin_choice, allow_clashes=True)
    proposal = None if model is None else _proposal(name, model, plugins)
    folder = write_package(kind, name, proposal)

    notes: list[str] = []
    if proposal:
        click.echo(f"This is the description that fits the template:\n\n{Source(proposal.format).text}\n")
        notes += proposal.doubts
        for other in proposal.replaces:
            notes.append(f"the installed format '{other}' reads this model too; leave one out with --plugins")
    if name.lower() in _taken_names(plugins):
        notes.append(f"an installed plugin has the name '{name}'; pick one with --plugins DISTRIBUTION:NAME")
    for note in notes:
        click.echo(f"Note: {note}.", err=True)
    click.echo(f"Wrote {folder}. Next:\n\n    cd {folder}\n    pip install -e '.[test]'\n    pytest")


def _proposal(name: str, location: str, plugins: Plugins) -> Proposal:
    model = read_model(location, Configuration(plugins, read_files=False))
    if not model.chat.probe:
        raise no_proposal(f"a chat template in {location}")
    return propose_format(name, Specimens(model.chat.probe, model.facts), plugins.formats.values())


def _taken_names(plugins: Plugins) -> set[str]:
    aliases = (alias for format_ in plugins.formats.values() for alias in (format_.name, *format_.aliases))
    return {name.lower() for name in (*aliases, *(plugin.name for plugin in plugins.all))}
