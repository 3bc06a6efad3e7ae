"""`tabby-core inspect`, which reports what the server detects in a model without loading its weights."""

import json
import sys
from typing import Any

import click

from tabby_core.api import JsonObject, SetupError
from tabby_core.cli.options import config_option, json_option, load_config, name_entry, plugins_option, set_option
from tabby_core.cli.terminal import printable
from tabby_core.config.layers import Configuration
from tabby_core.models.description import describe_unloaded
from tabby_core.models.notices import format_warning
from tabby_core.models.plan import plan_model
from tabby_core.models.spec import ModelSpec
from tabby_core.plugins.loading import Plugins
from tabby_core.services.server import ServerServices


@click.command("inspect")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@json_option
@config_option
@set_option
@plugins_option
def command(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show each model's tool format and reasoning tags, and how they were detected.

    MODEL is a folder, a file, a name in model_dir or a Hugging Face id. No weights are loaded.
    """
    config = load_config(**options)
    ServerServices(config).create_filters()  # the filters' notes are in the report
    failed = False
    for name in models:
        try:
            report = _report(read_model(name, config), config.plugins)
        except SetupError as error:
            failed = True
            click.echo(f"Error: {printable(str(error))}", err=True)
            report = {"model": name, "tool_format": None, "reasoning": None, "error": str(error)}
        if as_json:
            click.echo(json.dumps(report))
        elif "error" not in report:
            click.echo(printable(_as_text(report)))
    sys.exit(int(failed))


def read_model(name: str, config: Configuration) -> ModelSpec:
    """Return a model with its template and tokenizer files read, but without its weights."""
    entry = config.model({"model_name": name_entry(name, origin=name)})
    model = ModelSpec.read(plan_model(entry, config, may_download=True), config)
    if model.plan.backend or model.plan.source.config or model.facts.chat_templates or model.facts.added_tokens:
        return model
    raise SetupError(f"{name} is no model: it has no config.json, tokenizer or chat template; give a model's folder")


def _report(model: ModelSpec, plugins: Plugins) -> JsonObject:
    style, plan = model.chat.style, model.plan
    runner_up = style.runner_up
    return {
        "model": plan.name,
        "tool_format": style.detected.name if style.detected else None,
        "reasoning": style.tags,
        "derived": style.is_derived,
        "summary": style.summary(),
        "evidence": style.evidence,
        "runner_up": {"tool_format": runner_up.format.name, "evidence": runner_up.evidence} if runner_up else None,
        "defines_tools": style.defines_tools,
        "warning": format_warning(model),
        "unread_probe": style.unread_probe or None,  # a call that the template prints, and no format can parse
        "stop_tokens": model.chat.stop_tokens,
        "architecture": model.facts.architecture,
        "context_length": model.facts.context_length,
        "backend": plan.backend.name if plan.backend else None,
        "notes": plugins.notes(describe_unloaded(model)),
    }


def _as_text(report: JsonObject) -> str:
    runner_up = report["runner_up"]
    rows = [
        ("parsing", report["summary"]),
        *(("evidence", line) for line in report["evidence"]),
        ("runner-up", f"{runner_up['tool_format']}: {runner_up['evidence']}" if runner_up else "none"),
        ("stop tokens", " ".join(report["stop_tokens"])),
        *report["notes"].items(),
        ("architecture", report["architecture"]),
        ("context", report["context_length"]),
        ("backend", report["backend"]),
        ("warning", report["warning"]),
        ("not read", report["unread_probe"] and repr(report["unread_probe"])),
    ]
    return "\n".join([report["model"], *(f"  {label:<13}{value}" for label, value in rows if value)])
