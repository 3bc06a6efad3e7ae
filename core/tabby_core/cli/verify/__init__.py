"""`tabby-core verify`, which loads a model, holds short conversations with it, and reports whether its calls work."""

import asyncio
import logging
import sys
import textwrap
from typing import Any

import click
import msgspec

from tabby_core.api import JsonObject, Progress
from tabby_core.cli.options import config_option, json_option, load_config, model_options, plugins_option
from tabby_core.cli.terminal import printable, quiet_log
from tabby_core.cli.verify.checks import CHECKS
from tabby_core.cli.verify.filling_in import check_filling_in
from tabby_core.cli.verify.judging import Result, is_usable
from tabby_core.cli.verify.runner import run_check
from tabby_core.config.layers import Configuration
from tabby_core.models.notices import format_warning
from tabby_core.services.server import ServerServices


@click.command("verify")
@click.argument("model")
@json_option
@config_option
@model_options
@plugins_option
def command(model: str, as_json: bool, **options: Any) -> None:
    """Load a model, and test whether it makes correct tool calls and fills in code.

    The exit status is 0 if an agent can use the model, and 1 if not.
    """
    with quiet_log(logging.INFO):
        report = asyncio.run(_verify(load_config(model, **options)))
    click.echo(msgspec.json.encode(report) if as_json else _as_text(report))
    sys.exit(0 if report["usable"] else 1)


async def _verify(config: Configuration) -> JsonObject:
    def loading(name: str) -> Progress:
        click.echo(f"Loading {name}", err=True)
        return lambda _done, _total: None

    services = ServerServices(config)
    results = []
    try:
        await services.registry.start(loading)
        async with services.registry.using(name="") as (model, _):  # the empty name means the first model
            for number, check in enumerate(CHECKS, 1):
                click.echo(f"[{number}/{len(CHECKS)}] {check.name}: ", nl=False, err=True)
                results.append(await run_check(check, services, model.chat))
                click.echo(results[-1].status, err=True)
            usable = is_usable(results)  # the last check does not count, as an agent does not fill in code
            services.create_filters()  # one of them builds fill-in prompts
            results.append(await check_filling_in(services))
    finally:
        await services.registry.close()
    style = model.chat.style
    return {
        "model": model.name,
        "usable": usable,
        "tool_format": style.format.name if style.format else None,
        "parsing": style.summary(),
        "warning": format_warning(model.spec),
        "checks": results,
    }


def _as_text(report: JsonObject) -> str:
    results: list[Result] = report["checks"]
    lines = [f"{report['model']}: {report['parsing']}", "", f"  {'Check':<28}{'Result':<9}{'At fault':<10}Seconds"]
    for result in results:
        name = f"{result.name} *" if result.is_essential else result.name
        lines.append(f"  {name:<28}{result.status:<9}{result.fault or '':<10}{result.seconds:7.1f}")
    lines.append("  * An agent cannot do without this.")
    for result in results:
        if result.fault:
            output = textwrap.indent(printable(result.output) or "(no output)", "    | ")
            lines += ["", f"{result.name}: the {result.fault} is at fault: {result.reason}", output]
    passed = sum(result.status == "passed" for result in results)
    ran = sum(result.status != "skipped" for result in results)
    verdict = f"{passed} of {ran} checks passed. An agent {'can' if report['usable'] else 'cannot'} use this model."
    lines.append("")
    if report["warning"]:
        lines.append(report["warning"])
    return "\n".join([*lines, verdict])
