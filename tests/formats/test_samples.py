"""The samples catch a mistake in any one marker of a bundled format."""

import dataclasses

import pytest

from tabby_core.api import Call, Maybe, ToolFormat
from tabby_core.testing.formats import FormatConformance
from tests.formats.bundled import FORMATS
from tests.formats.samples import SAMPLES


def corruptions(value):
    """Yield copies of a format, or of a part of one, in each of which exactly one string is wrong."""
    if isinstance(value, str):
        if marker := value.strip():
            middle = (len(marker) + 1) // 2
            yield value.replace(marker, f"{marker[:middle]}Z{marker[middle:]}")
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from ((*value[:index], wrong, *value[index + 1 :]) for wrong in corruptions(item))
    elif isinstance(value, Call):
        yield from (Call(*parts) for parts in corruptions((*value.head, value.body, *value.tail)))
    elif isinstance(value, Maybe):
        yield from (Maybe(*parts, written=value.written) for parts in corruptions(value.parts))
    elif dataclasses.is_dataclass(value):
        for name in fields_with_markers(value):
            yield from (dataclasses.replace(value, **{name: wrong}) for wrong in corruptions(getattr(value, name)))


def fields_with_markers(value):
    if isinstance(value, ToolFormat):
        return ["call", "wrapper", "messages", "separator", "reasoning", "answer", "markup"]
    return [field.name for field in dataclasses.fields(value) if field.name != "pattern"]


def passes_its_samples(format_):
    kit = type("Kit", (FormatConformance,), {"format": format_, "samples": SAMPLES[format_.name]})()
    try:
        kit.test_reads_its_samples()
        kit.test_its_samples_show_every_marker()
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("name", FORMATS)
def test_any_one_wrong_marker_fails(name):
    wrong_formats = list(corruptions(FORMATS[name]))
    assert passes_its_samples(FORMATS[name])
    assert len(wrong_formats) >= 2
    assert [wrong for wrong in wrong_formats if passes_its_samples(wrong)] == []
