"""Ranks the installed tool formats by the evidence that a model writes them.

The evidence comes from the chat template and the tokenizer, and never from the folder's name. Where it is equally
strong, the fewest misread samples win, then the most markers, and then the model's architecture.
"""

import json
from collections.abc import Iterable
from enum import IntEnum, auto

from msgspec import Struct

from tabby_core.api import Envelope, ModelFacts, Reply, Tool, ToolFormat
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.prompt import probe as sample
from tabby_core.syntax.literals import all_markers, tags
from tabby_core.syntax.parser.reply import ParseOptions, Parser

_MISREAD_CALL = 2  # the penalty for each misread sample call; markup that is left in an answer costs only 1


class Strength(IntEnum):
    """The kinds of evidence for a format, from weak to strong."""

    TOO_WEAK = auto()
    IN_SOURCE = auto()  # the template's source has its markers
    IN_TOKENIZER = auto()  # the tokenizer has its tags as tokens
    IN_PROMPT = auto()  # a prompt with tools has its markers
    READS_BACK = auto()  # it parses a call that the template has printed to that call's name and arguments


class Candidate(Struct, frozen=True):
    """An installed format, with the evidence that a model writes it."""

    format: ToolFormat
    strength: Strength
    misreadings: int  # a penalty for the samples that it misreads; see `count_misreadings`
    markers: int  # how many markers the evidence rests on
    architecture: int  # the length of its longest prefix that matches the model's architecture
    evidence: str

    @property
    def rank(self) -> tuple[int, ...]:
        return self.strength, -self.misreadings, self.markers, self.architecture

    @property
    def is_proven(self) -> bool:
        return self.strength >= Strength.IN_PROMPT and self.misreadings < _MISREAD_CALL


def rank_formats(formats: Iterable[ToolFormat], specimens: Specimens | None, facts: ModelFacts) -> list[Candidate]:
    """Return the formats for which there is evidence, best first."""
    prompt = specimens.probe.render(sample.QUESTION) if specimens else ""
    architecture = facts.architecture
    candidates = []
    for format_ in formats:
        strength, markers, evidence = _evidence(format_, specimens, facts, prompt)
        if not markers and strength != Strength.READS_BACK:
            continue
        prefix_length = max(map(len, filter(architecture.startswith, format_.architectures)), default=0)
        if prefix_length:
            evidence += f", and the architecture is {architecture}"
        misreadings = count_misreadings(format_, specimens) if specimens and strength == Strength.READS_BACK else 0
        candidates.append(Candidate(format_, strength, misreadings, len(markers), prefix_length, evidence))
    return sorted(candidates, key=lambda candidate: candidate.rank, reverse=True)


def count_misreadings(format_: ToolFormat, specimens: Specimens) -> int:
    """Return the format's penalty for misreading the template's sample calls and its sample answer."""
    # Samples cannot be cut out of a series of messages, and they name no tool if a template prints only a call's id.
    if format_.messages or sample.NAME not in specimens.calls(sample.ARGUMENTS):
        return 0
    misread_calls = list(specimens.unread_probes(format_))
    return _MISREAD_CALL * len(misread_calls) + (0 if specimens.reads_answer(format_) else 1)


def _evidence(
    format_: ToolFormat, specimens: Specimens | None, facts: ModelFacts, prompt: str
) -> tuple[Strength, list[str], str]:
    """Return the strength of the best evidence, the markers it rests on, and a description. `prompt` has a tool."""
    written = specimens.first_call if specimens else ""
    markers = _signature(format_)
    if specimens and written and is_native(format_, specimens):
        return Strength.READS_BACK, markers, "it reads back a call that the template printed"
    if format_.at_start:
        return Strength.TOO_WEAK, [], ""  # it has no markers to look for
    # If the template prints a call that the format cannot read, markers in its text prove nothing.
    if not written and all(marker in prompt for marker in markers):
        return Strength.IN_PROMPT, markers, f"the prompt shows {' '.join(markers)}"
    tokens = needed_tokens = tags(format_, optional=False)
    if messages := format_.messages:  # only the tags around each message count
        framing = messages.start + messages.body + messages.end + messages.reasoning
        needed_tokens = [token for token in tokens if token in framing]
    if needed_tokens and all(token in facts.added_tokens for token in needed_tokens):
        # The tokenizer is no evidence if the template prints calls in another format. The exception is a format of
        # messages, whose tokens frame the whole reply.
        strength = Strength.IN_TOKENIZER if messages or not written else Strength.TOO_WEAK
        return strength, needed_tokens, f"the tokenizer has {' '.join(needed_tokens)}"
    source = specimens.probe.template.source if specimens else ""
    if not written and all(marker in source for marker in markers):
        return Strength.IN_SOURCE, markers, f"the template's source has {' '.join(markers)}"
    shared = [token for token in tokens if token in written or token in prompt]
    return Strength.TOO_WEAK, shared, f"the template has only {' '.join(shared)}"


def best(candidates: list[Candidate]) -> ToolFormat | None:
    """Return the first candidate's format, or None if its evidence is too weak or another format ties with it."""
    if not candidates or candidates[0].strength == Strength.TOO_WEAK:
        return None
    first = candidates[0]
    rivals = [other.format for other in candidates[1:] if other.rank == first.rank]
    # Formats that share one `Call` and differ in their answer tags do not count as a tie.
    are_siblings = all(rival.call is first.format.call and rival.answer != first.format.answer for rival in rivals)
    return first.format if are_siblings else None


def is_native(format_: ToolFormat, specimens: Specimens) -> bool:
    """Return whether the template prints calls in this format."""
    # A call without a marker counts only at the start of the text, so such a format gets the call without the markup.
    if _reads_back(format_, specimens.calls(sample.ARGUMENTS) if format_.at_start else specimens.first_call):
        return True
    # Some templates print the tool's name only within the call's id, so an id of the format's own shape is tried too.
    shaped_id = format_.ids.spell(sample.NAME, 0) if format_.ids else ""  # any call's number would do
    return bool(shaped_id) and _reads_back(format_, specimens.probe.written_call(shaped_id))


def _reads_back(format_: ToolFormat, written: str) -> bool:
    """Return whether the format finds the sample call in this text. As in `specimens.reads`, recovery is off."""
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
    """Return the required markers and JSON keys that identify the format in a text. A short marker proves nothing."""
    body = format_.call.body
    keys = [f'"{body.name}"', f'"{body.arguments}"'] if isinstance(body, Envelope) else []
    return [marker for marker in all_markers(format_, optional=False) if len(marker) > 2] + keys
