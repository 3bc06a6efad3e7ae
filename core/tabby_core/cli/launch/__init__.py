"""`tabby-core launch`, which runs a coding agent on a local model, and starts a server for it if need be."""

import asyncio
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from tabby_core.api import SetupError
from tabby_core.cli.launch.agents import AGENTS
from tabby_core.cli.options import load_config, model_options, needs_own_load, plugins_option

_AGENT_ARGUMENTS = "agent_arguments"


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Set aside what follows `--`. click would take its first word for MODEL."""
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_AGENT_ARGUMENTS] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGUMENTS]"]


@click.command("launch", cls=_Command)
@click.argument("name", metavar="AGENT", type=click.Choice(list(AGENTS), case_sensitive=False))
@click.argument("model", required=False)
@click.option("--print", "prints", is_flag=True, help="Show the agent's settings, and run nothing.")
@click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    # The working folder may be a stranger's project, whose config.yml could send the prompts to any host.
    default=os.devnull,
    help="Read this config file. Default: none, not even ./config.yml.",
)
@model_options
@plugins_option
def command(name: str, model: str | None, prints: bool, config_file: Path, **options: Any) -> None:
    """Run Claude Code, Codex or opencode on a local model.

    AGENT is claude, codex or opencode, and gets the ARGUMENTS after `--`. None of its files is changed.

    MODEL is as for `serve`. Default: the running server's first model, or else that of --config. If no running server
    has it, one is started, and stopped when the agent ends.
    """
    from tabby_core.cli.launch.session import print_settings, run_session
    from tabby_core.cli.servers.finding import server_with

    agent = AGENTS[name]
    arguments = click.get_current_context().meta[_AGENT_ARGUMENTS]
    if not (prints or shutil.which(name)):
        raise SetupError(f"`{name}` is not on PATH. To install {agent.title}, run: npm install -g {agent.package}")
    config = load_config(model, config_file=config_file, **options)
    running = None if needs_own_load(config.plugins, **options) else asyncio.run(server_with(model, config))
    if not (running or config.models()):
        raise click.UsageError("Name a MODEL, as no server has one. `tabby-core list` shows those on this machine.")
    if prints:
        print_settings(agent, arguments, running, config)
    else:
        sys.exit(run_session(agent, arguments, running, config))
