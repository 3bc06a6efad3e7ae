"""`tabby-core doctor` lists what each backend needs on this machine, and how to supply what is missing."""

import json
import logging
from concurrent.futures import wait
from functools import partial
from typing import Any

import click
import msgspec

from tabby_core.api import Backend, Check
from tabby_core.cli.options import json_option, plugins_option
from tabby_core.plugins.loading import Plugins
from tabby_core.runtime.threads import start_detached

TIME_LIMIT_SECONDS = 60.0


@click.command("doctor")
@click.argument("names", metavar="[BACKEND]...", nargs=-1)
@json_option
@plugins_option
def command(names: tuple[str, ...], as_json: bool, plugin_choice: list[str] | None) -> None:
    """Check what each backend needs, and print the commands that supply what is missing.

    Name backends to check only those. The exit status is then 1 if one of them cannot run.
    """
    plugins = Plugins(plugin_choice, allow_clashes=True)
    backends = [plugins.backend(name) for name in names] or list(plugins.backends.values())
    results = _run_checks(backends)
    if as_json:
        rows = [{"backend": name, "ready": _is_ready(checks), "checks": checks} for name, checks in results.items()]
        click.echo(json.dumps(msgspec.to_builtins(rows), indent=2))
    else:
        click.echo("\n\n".join(_report(name, checks) for name, checks in results.items()) or "No backend is installed.")
    if names and not all(map(_is_ready, results.values())):
        raise SystemExit(1)


def _run_checks(backends: list[Backend[Any]]) -> dict[str, list[Check]]:
    """Run each backend's checks on a thread of their own, so that one which raises or hangs cannot hide the rest."""
    collected: dict[str, list[Check]] = {backend.name: [] for backend in backends}
    runs = {backend.name: start_detached(partial(_collect, backend, collected[backend.name])) for backend in backends}
    wait(runs.values(), TIME_LIMIT_SECONDS)
    timed_out = Check("checks", passed=False, detail=f"they did not finish in {TIME_LIMIT_SECONDS:g} seconds")
    return {name: checks if runs[name].done() else [*checks, timed_out] for name, checks in collected.items()}


def _collect(backend: Backend[Any], checks: list[Check]) -> None:
    """Append each check as it comes, so that those before a failure or a hang are kept."""
    try:
        for check in backend.checks():
            if not isinstance(check, Check):
                raise TypeError(f"Backend.checks must give instances of Check, and gave {check!r:.80}")
            checks.append(check)
    except (Exception, SystemExit) as error:
        logging.getLogger(__name__).debug("The checks of %s failed", backend.name, exc_info=True)
        checks.append(Check("checks", passed=False, detail=f"they stopped with {type(error).__name__}: {error}"))


def _is_ready(checks: list[Check]) -> bool:
    return all(check.passed or check.optional for check in checks)


def _status(check: Check) -> str:
    if check.passed:
        return "ok"
    return "note" if check.optional else "missing"


def _report(name: str, checks: list[Check]) -> str:
    lines = [f"{name}: {'ready' if _is_ready(checks) else 'not ready'}"]
    for check in checks:
        detail = f": {check.detail}" if check.detail else ""
        lines.append(f"  {_status(check):<8} {check.name}{detail}")
        if check.fix and not check.passed:
            lines.append(f"  {'':<8} fix: {check.fix}")
    return "\n".join(lines)
