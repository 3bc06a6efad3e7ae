"""Proposes a tool format for a new plugin from a chat template, by the same derivation that the server uses at load."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from tabby_core.api import JsonObject, SetupError, ToolFormat
from tabby_core.detection.derive import Derivation, DerivationError, derive_format
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.detection.ranking import is_native
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.writer import WrittenCall, write_calls

EXAMPLE: JsonObject = {"days": 2, "port": "Brest"}


class Proposal(Struct, frozen=True):
    """A tool format for `new-plugin` to write out, with an example and any warnings."""

    format: ToolFormat
    example: str  # a call of `NAME` with `EXAMPLE`, as the template prints it
    doubts: list[str] = []  # what its author should check against the model
    replaces: list[str] = []  # the names of the installed formats that fit the template too


def propose_format(name: str, specimens: Specimens, installed: Iterable[ToolFormat] = ()) -> Proposal:
    try:
        derivation = derive_format(specimens, name)
    except DerivationError as error:
        raise no_proposal(str(error), error.probe) from None
    format_ = derivation.format
    example = specimens.calls(EXAMPLE) if derivation.is_printed else write_calls(format_, [WrittenCall(NAME, EXAMPLE)])
    replaces = [other.name for other in installed if is_native(other, specimens)]
    return Proposal(format_, example, list(_doubts(derivation, specimens)), replaces)


def no_proposal(missing: str, found: str = "") -> SetupError:
    """Return the error that says why no format could be derived. `found` is the call that the template printed."""
    shown = f"\nFound: the template prints a call of {NAME} as\n\n{found}\n" if found else ""
    return SetupError(
        f"no description could be derived.{shown}\nMissing: {missing}.\n"
        "Run the command without --from-model, and edit the description that it writes."
    )


def _doubts(derivation: Derivation, specimens: Specimens) -> Iterator[str]:
    if specimens.forgets_escapes:
        yield "the template puts strings in quotes and escapes nothing, so the model may not escape them either"
    if not derivation.is_printed:
        yield "the template prints no usable calls, so the description follows the example that the model's files give"
    if not derivation.format.parallel:
        yield "the template prints only one call in each turn, so the description says parallel=False"
