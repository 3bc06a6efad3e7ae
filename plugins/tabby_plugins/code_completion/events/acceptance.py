"""`tabby-core events`, which reads the event log and reports how often users accepted the completions they saw."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import click
import msgspec
from msgspec import Meta, Struct

from tabby_core.api import Config, SetupError
from tabby_plugins.code_completion.events.records import VERSION


class _Line(Struct):
    version: Annotated[int, Meta(ge=VERSION, le=VERSION)]  # a line of any other version does not decode
    type: str
    completion_id: str = ""
    language: str = "unknown"


class AcceptanceRow(Struct, frozen=True):
    """One row of the report. Each completion counts at most once in a column, however many events it has."""

    language: str
    completions: int
    shown: int
    accepted: int
    dismissed: int
    rate: float | None  # accepted / shown, or None if none was shown


def events_command(load_config: Callable[[Path | None], Config]) -> click.Command:
    @click.command()
    @click.option(
        "--config", "config_file", type=click.Path(path_type=Path), help="Read this config file. Default: ./config.yml."
    )
    @click.option("--json", "as_json", is_flag=True, help="Print a JSON list with one object for each language.")
    def events(config_file: Path | None, as_json: bool) -> None:
        """Print how often users accepted code completions, for each language."""
        folder = load_config(config_file).data_dir / "events"
        counts = _count(_read(folder))
        rows = [_row(language, counts[language]) for language in sorted(counts)]
        if as_json:
            click.echo(msgspec.json.encode(rows))
        elif rows:
            _print_table([*rows, _row("all", sum(counts.values(), Counter()))])
        else:
            click.echo(f"There are no events in {folder}.")

    return events


def _read(folder: Path) -> Iterator[_Line]:
    decode = msgspec.json.Decoder(_Line).decode
    for file in sorted(folder.glob("*.jsonl")):
        skipped = 0
        try:
            with file.open(encoding="utf-8-sig", errors="replace") as lines:
                for text in filter(str.strip, lines):
                    try:
                        yield decode(text)
                    except msgspec.DecodeError:
                        skipped += 1
        except OSError as error:
            raise SetupError(f"cannot read {file}: {error.strerror}") from error
        if skipped:
            click.echo(f"{file}: skipped {skipped} lines that are cut short or not of version {VERSION}", err=True)


def _count(lines: Iterator[_Line]) -> dict[str, Counter[str]]:
    """Return, for each language, how many completions belong in each column of the report."""
    languages: dict[str, str] = {}
    ids: dict[str, set[str]] = defaultdict(set)  # the completions' ids, by the type of record
    for line in lines:
        ids[line.type].add(line.completion_id)
        if line.type == "completion":
            languages[line.completion_id] = line.language
    shown = ids["view"] | ids["select"] | ids["dismiss"]  # any event of an editor proves that it was shown
    columns = {
        "completions": ids["completion"] | shown,
        "shown": shown,
        "accepted": ids["select"],
        "dismissed": ids["dismiss"] - ids["select"],
    }
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for column, members in columns.items():
        for completion_id in members:
            counts[languages.get(completion_id, "unknown")][column] += 1
    return counts


def _row(language: str, counts: Counter[str]) -> AcceptanceRow:
    shown, accepted = counts["shown"], counts["accepted"]
    rate = accepted / shown if shown else None
    return AcceptanceRow(language, counts["completions"], shown, accepted, counts["dismissed"], rate)


def _print_table(rows: list[AcceptanceRow]) -> None:
    table = [AcceptanceRow.__struct_fields__]
    for row in rows:
        language, *numbers, rate = msgspec.structs.astuple(row)
        name = repr(language)[1:-1]  # escaped, because a client's text must not control the terminal
        table.append((name, *map(str, numbers), "-" if rate is None else f"{rate:.1%}"))
    width = max(len(name) for name, *_ in table)
    for name, *cells in table:
        click.echo(name.ljust(width) + "".join(cell.rjust(13) for cell in cells))
