"""The kit's tests. Their random examples have a fixed seed, so a failure repeats, and its message shows the text."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import ClassVar

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from tabby_core.api import Elements, Id, JsonObject, Keywords, Object, Parameters, ToolFormat
from tabby_core.models.files.folder import read_facts
from tabby_core.plugins.loading import Plugins
from tabby_core.syntax.grammar.calls import masked_calls
from tabby_core.syntax.grammar.free_calls import begun_call, forced_calls
from tabby_core.syntax.literals import closers, tags
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats.reading import comparable, read
from tabby_core.testing.formats.samples import ExampleGenerator, Sample, tool_for
from tabby_core.testing.formats.schemas import random_tools
from tabby_core.testing.formats.stand_in import detect_model, detect_stand_in
from tabby_core.testing.formats.walks import Walker

# Times go unchecked, because the library requires a zone and the grammars do not.
_FORMATS = FormatChecker(FormatChecker.checkers.keys() - {"time", "date-time"})


class FormatConformance:
    """The tests for every tool format. Subclass it under a name that starts with `Test`, and set `format`."""

    format: ClassVar[ToolFormat]
    # Literal output of a real model, each with the calls in it as (name, arguments). Reasoning may precede the calls.
    samples: ClassVar[Sequence[tuple[str, Sequence[tuple[str, JsonObject]]]]] = ()
    models: ClassVar[Sequence[Path]] = ()  # folders of real models that must be detected; no weights are needed
    replaces: ClassVar[Sequence[str]] = ()  # names of installed formats whose models this format is meant to take over
    seed = 0
    examples = 100  # how many random examples a quick test uses; slower tests use a fraction of this

    @pytest.fixture(scope="class")
    @classmethod
    def others(cls) -> list[ToolFormat]:
        installed = Plugins(allow_clashes=True).formats.values()
        return [format_ for format_ in installed if format_.name not in (cls.format.name, *cls.replaces)]

    @pytest.fixture
    def sampler(self) -> ExampleGenerator:
        return ExampleGenerator(self.format, self.seed)

    def replies(self, sampler: ExampleGenerator, share: float = 1) -> Iterator[Sample]:
        """Return random replies, as many as `share` times `examples`."""
        return (sampler.reply() for _ in range(max(1, int(self.examples * share))))

    def test_reads_its_samples(self) -> None:
        if not self.samples:
            pytest.skip("no samples are listed")
        for text, calls in self.samples:
            tools = [tool_for(WrittenCall(name, arguments)) for name, arguments in calls]
            # With None a call may have any name, so a sample without calls can show that text is mistaken for one.
            reading = read(self.format, text, tools or None)
            assert reading.whole_calls == [comparable(*call) for call in calls], f"{text!r} gives {reading}"
            assert not (calls and reading.content), f"{text!r} leaves {reading.content!r} beside its calls"

    def test_its_samples_show_every_marker(self) -> None:
        """A misspelled marker affects the writer and the parser alike, so only real output can reveal it."""
        if not self.samples:
            pytest.skip("no samples are listed")
        texts = [text for text, _ in self.samples]
        format_ = self.format
        framing = (format_.messages, format_.reasoning, format_.answer, format_.markup)
        markers = _words_in((format_.call, format_.wrapper, format_.separator, format_.lead, framing))
        missing = [marker for marker in markers if not any(marker in text for text in texts)]
        assert not missing, f"no sample has {missing}: add real output that shows these markers, or correct them"

    def test_reads_back_what_it_writes(self, sampler: ExampleGenerator) -> None:
        for sample in self.replies(sampler, 2):
            reading = read(self.format, sample.text, sample.tools)
            assert reading.whole_calls == _expected(sample), repr(sample.text)
            assert (reading.reasoning, reading.content) == (sample.reasoning, sample.content), repr(sample.text)

    @pytest.mark.parametrize("kind", ["valid", "mutated", "arbitrary"])
    def test_any_chunking_gives_the_same_result(self, sampler: ExampleGenerator, kind: str) -> None:
        for sample in self.replies(sampler, 0.3 if kind == "valid" else 1):
            texts = {"valid": sample.text, "mutated": sampler.mutated(sample.text), "arbitrary": sampler.text(30)}
            text = texts[kind]
            tools = sampler.random.choice((sample.tools, sample.tools, None))  # with None, any name makes a call
            cut_off = sampler.random.random() < 0.3
            whole = read(self.format, text, tools, cut_off=cut_off)
            for chunks in sampler.chunkings(text):
                assert read(self.format, chunks, tools, cut_off=cut_off) == whole, chunks

    @pytest.mark.parametrize("cut_off", [True, False], ids=["length", "stop"])
    def test_output_that_ends_anywhere_gives_whole_right_calls_or_none(
        self, sampler: ExampleGenerator, cut_off: bool
    ) -> None:
        for sample in self.replies(sampler, 0.03):
            expected = _expected(sample)
            calls_so_far = 0
            for length in range(len(sample.text) + 1):
                text = sample.text[:length]
                reading = read(self.format, text, sample.tools, cut_off=cut_off)
                calls = reading.whole_calls
                # `cut_off` means that a limit ended the output. Without it, the model itself has stopped there.
                if cut_off:  # a call that was complete in a shorter text must still be there
                    assert calls == expected[: max(calls_so_far, len(calls))], repr(text)
                    assert all(call.status != "broken" for call in reading.calls), repr(text)
                    calls_so_far = len(calls)
                elif not sample.holds_any(_raw_closers(self.format)):  # a stop there would look like the call's end
                    assert calls == expected[: len(calls)], repr(text)

    def test_without_tools_nothing_is_a_call(self, sampler: ExampleGenerator) -> None:
        for sample in self.replies(sampler, 0.1):
            assert not read(self.format, sample.text, []).calls, repr(sample.text)

    def test_the_grammars_take_what_it_writes(self, sampler: ExampleGenerator) -> None:
        """Each of the server's four grammars for calls must accept them as the format writes them.

        `forced` demands a call, and `named` a call of one tool. `begun` holds a call that the model has started by
        itself, and `masked` also holds the arguments to the tools' schemas.
        """
        format_ = self.format
        walker = Walker(format_)
        forced = walker.compile(forced_calls(format_, name=None, parallel=True))
        begun = walker.compile(begun_call(format_, parallel=True))
        string_closer = _raw_closers(format_)[:1]
        for sample in self.replies(sampler, 0.3):
            text = write_calls(format_, sample.calls)
            first_call = write_calls(format_, sample.calls[:1])
            named = walker.compile(forced_calls(format_, sample.calls[0].name, parallel=False))
            assert (walker.refused(forced, text), walker.refused(named, first_call)) == (None, None), repr(text)
            begun_text = first_call
            if format_.messages and not format_.named_by_header:  # `begun` then starts after the message's header
                _, _, begun_text = first_call.partition(format_.messages.body)
            assert walker.refused(begun, begun_text) is None, repr(begun_text)
            if not sample.holds_any(string_closer):  # `masked` forbids a string's own closer inside it
                masked = walker.compile(masked_calls(format_, sample.tools, parallel=True))
                assert walker.refused(masked, text) is None, repr(text)

    def test_every_walk_through_the_grammar_is_a_valid_call(self) -> None:
        format_ = self.format
        walker = Walker(format_)
        random = Random(f"{format_.name} {self.seed}")
        rounds = max(1, self.examples // 5)
        finished = 0
        for _ in range(rounds):
            tools = random_tools(random)
            parallel = random.random() < 0.3
            grammar = walker.compile(masked_calls(format_, tools, parallel=parallel))
            schemas = {tool.name: tool.parameters or {} for tool in tools}
            walks = (walker.walk(grammar, random) for _ in range(3))
            for text in filter(None, walks):
                finished += 1
                reading = read(format_, text, tools)
                assert {call.status for call in reading.calls} == {"complete"}, f"{text!r} gives {reading}"
                assert (reading.reasoning, reading.content) == ("", ""), repr(text)
                assert parallel or len(reading.calls) == 1, repr(text)
                for call in reading.calls:
                    validator = Draft202012Validator(schemas[call.name], format_checker=_FORMATS)
                    errors = [(error.message, error.schema) for error in validator.iter_errors(call.decoded())]
                    assert not errors, f"{errors[0]} in {call.arguments}, read from {text!r}"
        assert finished >= rounds, "most random texts from the grammar never end"

    def test_is_detected_in_a_template_that_prints_its_calls(self, others: list[ToolFormat]) -> None:
        found = detect_stand_in(self.format, [*others, self.format], prints_calls=True)
        assert found is self.format, f"detection finds {found.name if found else 'no single best format'}"

    @pytest.mark.parametrize("prints_calls", [True, False], ids=["template", "tokenizer"])
    def test_steals_no_other_formats_models(self, others: list[ToolFormat], prints_calls: bool) -> None:
        """A fake model of each other format must still be detected as that format, if it was without this one."""
        for other in others:
            if not prints_calls and set(tags(other)) == set(tags(self.format)):
                continue  # the two formats have the same tags, so a tokenizer cannot tell them apart
            if detect_stand_in(other, [*others, self.format], prints_calls=prints_calls) is not other:
                before = detect_stand_in(other, others, prints_calls=prints_calls)
                assert before is not other, f"with this format, the models of {other.name} are not detected"

    def test_is_detected_in_its_models(self, others: list[ToolFormat]) -> None:
        if not self.models:
            pytest.skip("no models are listed")
        for folder in self.models:
            assert detect_model(read_facts(Path(folder)), [*others, self.format]) is self.format, folder


def _words_in(part: object) -> Iterator[str]:
    """Yield every literal in a part of a format's description."""
    if isinstance(part, str):
        yield part.strip().replace("{type}", "number")  # {type} stands for a value's JSON type
    elif isinstance(part, tuple):
        yield from (word for item in part for word in _words_in(item))
    elif dataclasses.is_dataclass(part) and not isinstance(part, Id):  # an `Id` holds a pattern, not a literal
        yield from _words_in(tuple(vars(part).values()))


def _raw_closers(format_: ToolFormat) -> list[str]:
    """Return the markers that can end a string in which nothing is escaped. The string's own closer comes first."""
    match format_.call.body:
        case Parameters(value=(_, closer)):
            call_closer, _ = closers(format_)
            return [closer.strip(), call_closer]  # such as </value> and </call>
        case Elements(close=(closer, _)):
            return [closer]
        case Object(values=spelling) | Keywords(values=spelling) if spelling.raw_quote:
            return [spelling.raw_quote]
    return []


def _expected(sample: Sample) -> list[tuple[str, str]]:
    return [comparable(call.name, call.arguments) for call in sample.calls]
