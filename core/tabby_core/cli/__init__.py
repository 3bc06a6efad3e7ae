"""The `tabby-core` command. Each subcommand is a module, imported only when it is needed.

`--help` imports them all, so a command imports the HTTP libraries, which are slow to import, only once it runs.
"""

import logging
import sys
from functools import cached_property
from importlib import import_module
from pathlib import Path

import click

from tabby_core.api import ApiError, SetupError
from tabby_core.cli.terminal import printable, quiet_log
from tabby_core.plugins.plugin import Plugin, installed_plugins
from tabby_core.runtime.logs import LogFormatter

logger = logging.getLogger(__name__)

_EVERYDAY_COMMANDS = ("serve", "launch", "chat", "status", "pull", "list", "rm", "keys")
_OWN_COMMANDS = (*_EVERYDAY_COMMANDS, "inspect", "verify", "parse", "plugins", "doctor", "new-plugin")
_MODULES = {"list": "list_models", "new-plugin": "new_plugin"}  # any other module has the name of its command
# No plugin may override these, because an operator needs them to find a harmful plugin and to run without it.
_RESERVED = frozenset({"serve", "plugins", "doctor"})
_LONGEST_SUMMARY = 160


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*_OWN_COMMANDS, *self._of_plugins]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Return a plugin's command of this name, or else the core's. Plugins load only if one could have it."""
        if cmd_name not in _OWN_COMMANDS:
            return self._of_plugins.get(cmd_name)
        if cmd_name not in _RESERVED and not all(plugin.is_bundled for plugin in installed_plugins()):
            with quiet_log(logging.WARNING):  # the command loads the plugins again, and reports those that fail
                overriding = self._of_plugins.get(cmd_name)
            if overriding:
                logger.info("A plugin's command '%s' overrides the bundled one", cmd_name)
                return overriding
        command: click.Command = import_module(f"{__name__}.{_MODULES.get(cmd_name, cmd_name)}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List each command with its whole first sentence, which click would cut at the end of the line."""
        rows = []
        for name in self.list_commands(ctx):
            command = self.get_command(ctx, name)
            if command and not command.hidden:
                rows.append((name, command.get_short_help_str(_LONGEST_SUMMARY)))
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    @cached_property
    def _of_plugins(self) -> dict[str, click.Command]:
        """The commands that plugins add, by name. Clashes are allowed, or one would stop every command."""
        # These are slow to import, and only a search for plugins' commands needs them.
        from tabby_core.cli.options import load_plugins
        from tabby_core.config.layers import Configuration
        from tabby_core.plugins.loading import Plugins
        from tabby_core.services.server import open_services

        def load_config(owner: Plugin, file: Path | None) -> Configuration:
            # The `+` makes the command's own plugin load, even if the config leaves it out.
            return Configuration(load_plugins([f"+{owner}"], file, allow_clashes=True), file)

        commands = Plugins(allow_clashes=True).commands(load_config, open_services)
        return {command.name or "": command for command in commands}


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="To see a command's options, run: tabby-core COMMAND -h",
)
@click.version_option(package_name="tabby-core")
def commands() -> None:
    """Serve local language models, with tool calls that say what the model meant."""


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler])
    for package in ("tabby_core", "tabby_backends", "tabby_plugins"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        commands(prog_name="tabby-core")
    except (SetupError, ApiError) as error:
        sys.exit(f"Error: {printable(str(error))}")
