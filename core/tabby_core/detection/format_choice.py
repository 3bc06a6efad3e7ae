"""Chooses a model's tool format: the configured one, an installed one that fits its template, or a derived one."""

from dataclasses import dataclass, replace

from tabby_core.api import ModelFacts, Parameters, ToolFormat
from tabby_core.detection.derive import DerivationError, derive_format, reads_what_it_writes
from tabby_core.detection.derive.atoms import TAG
from tabby_core.detection.derive.specimens import PLAIN, Specimens
from tabby_core.detection.ranking import Candidate, Strength, best, count_misreadings, rank_formats
from tabby_core.plugins.loading import Plugins
from tabby_core.syntax.literals import without_frame

AUTO = "auto"
NO_FORMAT = ("none", "off", "false")


@dataclass(frozen=True)
class FormatChoice:
    """The chosen format, or None, with the evidence for that choice."""

    format: ToolFormat | None
    evidence: str
    candidates: list[Candidate]
    is_derived: bool = False
    is_automatic: bool = True  # false if the config decided
    unread_probe: str = ""  # a sample call from the template that no format could read


def choose_format(
    plugins: Plugins, facts: ModelFacts, specimens: Specimens | None, name: str, allowed: list[ToolFormat]
) -> FormatChoice:
    """Return the format that `name`, the value of `tool_format`, stands for. Detection chooses among `allowed`."""
    candidates = rank_formats(allowed, specimens, facts)
    name = name.lower()
    named = None if name == AUTO or name in NO_FORMAT else plugins.format(name)
    detected = best(candidates)
    # A format with a `switch`, which is a config key of its own, structures the whole reply, as Harmony does. No
    # ordinary format could read that model's replies, so it wins over the configured one.
    if detected and detected.switch and not (named and named.switch):
        return FormatChoice(detected, candidates[0].evidence, candidates)
    if name != AUTO:
        configured = _framed_as_printed(named, specimens) if named else None
        return FormatChoice(configured, "set by tool_format", candidates, is_automatic=False)
    # If the format that fits the template is switched off, derive none, because that would bring it back.
    switched_off = [format_ for format_ in plugins.formats.values() if format_ not in allowed]
    may_derive = not (switched_off and best(rank_formats(switched_off, specimens, facts)))
    return detect_format(allowed, candidates, specimens if may_derive else None)


def detect_format(formats: list[ToolFormat], candidates: list[Candidate], specimens: Specimens | None) -> FormatChoice:
    """Return the best installed format. If its evidence is weak or it misreads a call, try to derive a better one."""
    winner = candidates[0] if best(candidates) else None
    if winner:
        adapted = _framed_as_printed(_with_answer_tags(winner.format, specimens), specimens)
        installed = FormatChoice(adapted, winner.evidence, candidates)
    else:
        with_evidence = [candidate for candidate in candidates if candidate.strength > Strength.TOO_WEAK]
        tied = [candidate.format.name for candidate in with_evidence if candidate.rank == candidates[0].rank]
        why_none = f"{' and '.join(tied)} match equally well" if tied else "no format matches"
        installed = FormatChoice(format=None, evidence=why_none, candidates=candidates)
    # A series of messages cannot be derived.
    if specimens is None or (winner and (winner.is_proven or winner.format.messages)):
        return installed
    try:
        derivation = derive_format(specimens)
    except DerivationError as error:
        return installed if winner else replace(installed, unread_probe=error.probe)
    derived = derivation.format
    if derivation.is_printed:
        if winner and count_misreadings(derived, specimens) >= winner.misreadings:
            return installed
        return FormatChoice(derived, "it reads back every call that the template printed", candidates, is_derived=True)
    # The derived format rests only on an example. An installed one wins if it parses a printed call, or else if it
    # parses calls that follow the example.
    if winner and winner.strength == Strength.READS_BACK:
        return installed
    for format_ in formats:
        if not format_.messages and reads_what_it_writes(format_, derived):
            return FormatChoice(format_, "it reads calls as the model's files describe them", candidates)
    return FormatChoice(derived, "the model's files describe such calls", candidates, is_derived=True)


def _with_answer_tags(format_: ToolFormat, specimens: Specimens | None) -> ToolFormat:
    """Return the format with the template's answer tags, for a model that writes known calls but has its own tags."""
    if not specimens or format_.messages or format_.answer:
        return format_
    answer = specimens.framing.answer
    return replace(format_, answer=answer) if answer and all(map(TAG.fullmatch, answer)) else format_


def _framed_as_printed(format_: ToolFormat, specimens: Specimens | None) -> ToolFormat:
    """Drop the newlines around values if the template prints none. Any that the model writes then belong to a value."""
    body = format_.call.body
    if not (specimens and isinstance(body, Parameters) and body.frame):
        return format_
    _, key_closer = body.key
    value_opener, value_closer = body.value
    # The sample call's first value with its tags right next to it, such as >Qfirst</parameter>.
    bare_value = (value_opener or key_closer) + PLAIN["Qa"] + value_closer.strip()
    return without_frame(format_) if bare_value in specimens.calls(PLAIN) else format_
