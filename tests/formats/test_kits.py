"""Runs `ReasoningConformance` on the built-in extractor, and checks that the conformance kits catch faulty plugins."""

import dataclasses

import pytest

from tabby_core.api import Call, Keywords, ModelText, Name, ToolFormat
from tabby_core.syntax.tags import TagPair, TagSplitter
from tabby_core.testing.formats import WORKLOADS, FormatConformance, seconds_per_chunk
from tabby_core.testing.formats.samples import ExampleGenerator
from tabby_core.testing.reasoning import ReasoningConformance
from tests.formats.bundled import FORMATS

for opener, closer in sorted({format_.reasoning for format_ in FORMATS.values() if format_.reasoning}):
    model = ModelText(template=opener, likely_tags=((opener, closer),))
    name = "TestTags_" + "".join(filter(str.isalpha, opener))
    globals()[name] = type(name, (ReasoningConformance,), {"extractor": TagPair(), "model": model})


def kit_for(format_):
    return type("Kit", (FormatConformance,), {"format": format_})()


def test_a_copy_of_another_format_is_caught_stealing():
    kit = kit_for(dataclasses.replace(FORMATS["hermes"], name="copy"))
    with pytest.raises(AssertionError, match="models of hermes"):
        kit.test_steals_no_other_formats_models(list(FORMATS.values()), prints_calls=True)


def test_a_marker_that_runs_into_the_name_is_caught():
    format_ = ToolFormat("glued", call=Call("<call>", Name(), "with", Keywords()))
    with pytest.raises(AssertionError):
        kit_for(format_).test_reads_back_what_it_writes(ExampleGenerator(format_, 0))


def test_a_splitter_that_forgets_a_partial_tag_is_caught():
    class Forgetful(TagSplitter):
        def flush(self):
            return []

    class Extractor(TagPair):
        def splitter(self, start):
            return Forgetful(self.opener, self.closer, is_open=True)

    with pytest.raises(AssertionError):
        ReasoningConformance().test_pieces_join_to_the_input_wherever_it_is_cut(Extractor(), "open")


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_format_reads_the_whole_of_each_workload(workload, monkeypatch):
    monkeypatch.setattr("tabby_core.testing.formats.cost.MOST_RUNS", 1)
    for format_ in FORMATS.values():
        seconds_per_chunk(format_, workload, 1000)  # it raises if the parser loses any of the workload
