"""The conformance kit for tool formats, and a benchmark of their parsing. A plugin's tests use the kit like this:

class TestMine(FormatConformance):
    format = MY_FORMAT
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.conformance")

from tabby_core.testing.formats.conformance import FormatConformance  # noqa: E402
from tabby_core.testing.formats.cost import WORKLOADS, seconds_per_chunk  # noqa: E402

__all__ = ["WORKLOADS", "FormatConformance", "seconds_per_chunk"]
