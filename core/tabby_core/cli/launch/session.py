"""Brings an agent together with a running server, or with one that is started for it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import click

from tabby_core.api import SetupError
from tabby_core.cli.launch.agents import Agent, Target
from tabby_core.cli.launch.running import as_script, run_agent
from tabby_core.cli.servers.client import ServerClient
from tabby_core.cli.servers.finding import ModelCard, ServedModel, card_of, configured_server
from tabby_core.cli.servers.records import as_guest
from tabby_core.cli.terminal import printable
from tabby_core.config.layers import Configuration
from tabby_core.services.server import open_services


def run_session(agent: Agent, arguments: Sequence[str], running: ServedModel | None, config: Configuration) -> int:
    """Run the agent on the `running` server, or else on one that is started for it. Return its exit status."""

    def run(client: ServerClient, card: ModelCard | None) -> int:
        target = _target(agent, client.url, card)
        click.echo(printable(f"Running {agent.title} on {target.model} at {target.url}"), err=True)
        return run_agent(agent, target, client.key(), arguments)

    if running:
        with as_guest(config.data_dir, running.client.record):
            return run(running.client, running.card)

    from tabby_core.cli.launch.own_server import own_server  # the HTTP stack is slow to import

    with own_server(config) as client:
        return run(client, asyncio.run(card_of(client, model=None)))  # its first language model, if it has one


def print_settings(agent: Agent, arguments: Sequence[str], running: ServedModel | None, config: Configuration) -> None:
    """Print the settings for the running server, or else for the one that `serve` would start in this folder."""
    if running:
        record = running.client.record
        card = running.card
        has_keys = running.client.keys_file.exists()
    else:
        record = configured_server(config)
        card = asyncio.run(_expected_card(config))
        has_keys = not config.network.disable_auth
        click.echo("No running server has this model. These settings expect `tabby-core serve` here.", err=True)
    keys_file = Path(record.keys_file) if has_keys else None
    click.echo(printable(as_script(agent, _target(agent, record.url, card), keys_file, arguments)))


async def _expected_card(config: Configuration) -> ModelCard:
    async with open_services(config) as services:
        model = await services.models.describe(name="", task="generate")
    return ModelCard(model.name, model.context_length, model.capabilities)


def _target(agent: Agent, url: str, card: ModelCard | None) -> Target:
    """Refuse a model that cannot chat, and warn of one with which the agent would fail later and less clearly."""
    if card is None or "generate" not in card.capabilities:
        name = card.id if card else "this one"
        raise SetupError(f"{agent.title} needs a language model, and {name} is for embeddings or ranking")
    warnings = []
    if "tools" not in card.capabilities:
        warnings.append(f"{card.id} has no tool format, so {agent.title} cannot read or change files with it.")
    if card.context_length is None:
        warnings.append(f"The context length of {card.id} is unknown. Give the server --context-length.")
    elif card.context_length < agent.least_context:
        warnings.append(
            f"{card.id} has a context of {card.context_length} tokens, and {agent.title} needs about "
            f"{agent.least_context}. If the model allows it, raise --context-length."
        )
    for warning in warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
    return Target(url, card.id, card.context_length, "vision" in card.capabilities)
