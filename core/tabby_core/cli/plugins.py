"""`tabby-core plugins`, which loads the installed plugins and lists them."""

import json
import logging

import click

from tabby_core.cli.options import json_option, plugins_option
from tabby_core.cli.terminal import quiet_log
from tabby_core.config.layers import Configuration
from tabby_core.plugins.loading import Plugins
from tabby_core.services.server import ServerServices, open_services


@click.command("plugins")
@json_option
@plugins_option
@quiet_log(logging.WARNING)  # warnings would repeat the failures that the list shows
def command(as_json: bool, plugin_choice: list[str] | None) -> None:
    """List the installed plugins, how long each takes to import, what it provides, and why any cannot be used."""
    plugins = Plugins(plugin_choice, allow_clashes=True)
    config = Configuration(plugins, read_files=False)
    # The results are not needed. Calling these hooks adds to `plugin.provides`, or sets `plugin.error`.
    plugins.routes(ServerServices(config))
    plugins.commands(load_config=lambda _plugin, _file: config, open_services=open_services)

    rows = []
    for plugin in plugins.all:
        reasons = [plugin.error, *(part.unavailable() for part in plugin.checked_parts)]
        unavailable = "; ".join(filter(None, reasons)) or None
        rows.append(
            {
                "name": plugin.name,
                "package": plugin.package,
                "version": plugin.version,
                "provides": plugin.provides,
                "unavailable": unavailable,
                "import_seconds": round(plugin.import_seconds, 3),
            }
        )
        if not as_json:
            origin = f"{plugin.package} {plugin.version}"
            milliseconds = plugin.import_seconds * 1000
            click.echo(f"{plugin.name:<17} {origin:<20} {milliseconds:5.0f} ms  {_brief(plugin.provides)}".rstrip())
            if unavailable:
                click.echo(f"{'':<17} unavailable: {unavailable}")
    if as_json:
        click.echo(json.dumps(rows, indent=2))


def _brief(provides: list[str]) -> str:
    """Return what a plugin provides as one line. More than two routes are shown only as a count."""
    routes = [item for item in provides if item.startswith("route ")]
    if len(routes) <= 2:
        return ", ".join(provides)
    return ", ".join([*(item for item in provides if item not in routes), f"{len(routes)} routes"])
