"""Ranks the installed tool formats by the evidence that a model writes them.

The evidence comes from the chat template and the tokenizer, and never from the folder's name. From strong to weak:
- The format parses a call that the template has printed.
- A prompt with tools contains the format's markers.
- The tokenizer has the format's tags as tokens.
- The template's source contains the format's markers.

Ties are broken by the fewest misread samples, then the most markers, and then the model's architecture.

`Specimens` holds sample calls as the model's chat template prints them. A format reads a call back if it parses the
printed text to the sample's own name and arguments.
"""

import json
from collections.abc import Iterable

from msgspec import Struct

from tabby_core.api import Envelope, ModelFacts, Reply, Tool, ToolFormat
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.prompt import probe as sample
from tabby_core.syntax.literals import all_markers, tags
from tabby_core.syntax.parser.reply import ParseOptions, Parser

TOO_WEAK, IN_SOURCE, IN_TOKENIZER, IN_PROMPT, READS_BACK = range(5)
MISREAD_CALL = 2  # the penalty for each misread sample call; markup that is left in an answer costs only 1


class Candidate(Struct, frozen=True):
    """An installed format, with the evidence that a model writes it."""

    format: ToolFormat
    strength: int
    misreadings: int  # a penalty for the samples that it misreads; see `count_misreadings`
    markers: int  # how many markers the evidence rests on
    architecture: int  # the length of its longest prefix that matches the model's architecture
    evidence: str

    @property
    def rank(self) -> tuple[int, ...]:
        return self.strength, -self.misreadings, self.markers, self.architecture


def rank_formats(formats: Iterable[ToolFormat], specimens: Specimens | None, facts: ModelFacts) -> list[Candidate]:
    """Return the formats for which there is evidence, best first."""
    clues = _Clues(specimens, facts)
    architecture = facts.architecture
    candidates = []
    for format_ in formats:
        strength, markers, evidence = clues.about(format_)
        if not markers and strength != READS_BACK:
            continue
        matching_prefixes = [prefix for prefix in format_.architectures if architecture.startswith(prefix)]
        prefix_length = max(map(len, matching_prefixes), default=0)
        if prefix_length:
            evidence += f", and the architecture is {architecture}"
        misreadings = count_misreadings(format_, specimens) if specimens and strength == READS_BACK else 0
        candidates.append(Candidate(format_, strength, misreadings, len(markers), prefix_length, evidence))
    return sorted(candidates, key=lambda candidate: candidate.rank, reverse=True)


def count_misreadings(format_: ToolFormat, specimens: Specimens) -> int:
    """Return the format's penalty for misreading the template's sample calls and its sample answer.

    It is 0 where the samples cannot be checked: in a reply that is a series of messages, they cannot be cut out, and if
    a template prints only a call's id, they have no tool name.
    """
    if format_.messages or sample.NAME not in specimens.calls(sample.ARGUMENTS):
        return 0
    misread_calls = list(specimens.unread_probes(format_))
    penalty = MISREAD_CALL * len(misread_calls)
    if not specimens.reads_answer(format_):
        penalty += 1
    return penalty


class _Clues:
    def __init__(self, specimens: Specimens | None, facts: ModelFacts) -> None:
        probe = specimens.probe if specimens else None
        self._specimens = specimens
        self._added_tokens = facts.added_tokens
        self._written = specimens.first_call if specimens else ""  # a printed call; empty if the template prints none
        self._prompt = probe.render(sample.QUESTION) if probe else ""  # a prompt with a sample tool
        self._source = probe.template.source if probe else ""

    def about(self, format_: ToolFormat) -> tuple[int, list[str], str]:
        """Return the strength of the best evidence for the format, the markers that it rests on, and a description."""
        written = self._written
        markers = _signature(format_)
        tokens = tags(format_, optional=False)
        # The tags that the tokenizer must have. In a series of messages, only those around each message count.
        framing = [token for token in tokens if not format_.messages or token in _framing(format_)]
        if self._specimens and written and is_native(format_, self._specimens):
            return READS_BACK, markers, "it reads back a call that the template printed"
        if format_.at_start:
            return TOO_WEAK, [], ""  # it has no markers to look for
        # If the template prints a call that the format cannot read, markers in its text prove nothing.
        if not written and all(marker in self._prompt for marker in markers):
            return IN_PROMPT, markers, f"the prompt shows {' '.join(markers)}"
        if framing and all(token in self._added_tokens for token in framing):
            # The tokenizer is no evidence if the template prints calls in another format. The exception is a format of
            # messages, whose tokens frame the whole reply.
            strength = IN_TOKENIZER if format_.messages or not written else TOO_WEAK
            return strength, framing, f"the tokenizer has {' '.join(framing)}"
        if not written and all(marker in self._source for marker in markers):
            return IN_SOURCE, markers, f"the template's source has {' '.join(markers)}"
        shared = [token for token in tokens if token in written or token in self._prompt]
        return TOO_WEAK, shared, f"the template has only {' '.join(shared)}"


def best(candidates: list[Candidate]) -> ToolFormat | None:
    """Return the first candidate's format, or None if its evidence is too weak or another format ties with it.

    Formats that share one `Call` and differ in their answer tags do not count as a tie.
    """
    if not candidates or candidates[0].strength == TOO_WEAK:
        return None
    first = candidates[0]
    rivals = [other.format for other in candidates[1:] if other.rank == first.rank]
    are_siblings = all(rival.call is first.format.call and rival.answer != first.format.answer for rival in rivals)
    return first.format if are_siblings else None


def is_native(format_: ToolFormat, specimens: Specimens) -> bool:
    """Return whether the template prints calls in this format.

    Some templates print the tool's name only within the call's id, so this also tries an id of the format's own shape.
    """
    call_in_markup = specimens.first_call
    # A call without a marker counts only at the start of the text, so such a format gets the call without the markup.
    printed = specimens.calls(sample.ARGUMENTS) if format_.at_start else call_in_markup
    if reads_back(format_, printed):
        return True
    call_number = 0  # an id holds a number, and only the id's shape matters here
    shaped_id = format_.ids.spell(sample.NAME, call_number) if format_.ids else ""
    if not shaped_id:
        return False
    return reads_back(format_, specimens.probe.written_call(shaped_id))


def reads_back(format_: ToolFormat, written: str) -> bool:
    """Return whether the format finds the sample call in this text.

    Recovery from mistakes is off, because it would let one family's format accept another's calls.
    """
    if format_.messages:
        # The parser begins after a start marker, with which every prompt ends.
        _, _, written = written.partition(format_.messages.start)
    parser = Parser(format_, ParseOptions(tools=[Tool(sample.NAME, parameters=sample.PARAMETERS)], recover=False))
    calls = Reply.of(parser.feed(written) + parser.finish()).calls
    try:
        return (sample.NAME, sample.ARGUMENTS) in [(call.name, json.loads(call.arguments)) for call in calls]
    except ValueError:
        return False


def _signature(format_: ToolFormat) -> list[str]:
    """Return the required markers and JSON keys by which the format can be recognised in a text."""
    body = format_.call.body
    keys = [f'"{body.name}"', f'"{body.arguments}"'] if isinstance(body, Envelope) else []
    return [marker for marker in all_markers(format_, optional=False) if len(marker) > 2] + keys


def _framing(format_: ToolFormat) -> str:
    messages = format_.messages
    return "".join((messages.start, messages.body, messages.end, messages.reasoning)) if messages else ""
