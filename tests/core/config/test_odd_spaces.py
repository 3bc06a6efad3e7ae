"""A config that was copied from a web page, with no-break spaces in it."""

import pytest

from tabby_core.api import SetupError
from tabby_core.config.yaml_file import read_yaml

LINES = ["network:", "  host: localhost", "  port: 5001", "models:", "  - model_name: a", "    alias: b # note"]


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u3000"])
@pytest.mark.parametrize(("line", "column"), [(2, 0), (2, 1), (2, 7), (3, 0), (3, 7), (5, 3), (5, 15), (6, 2), (6, 10)])
def test_the_error_names_the_line_and_the_character(tmp_path, space, line, column):
    lines = list(LINES)
    assert lines[line - 1][column] == " "
    lines[line - 1] = lines[line - 1][:column] + space + lines[line - 1][column + 1 :]
    (file := tmp_path / "config.yml").write_text("\r\n".join(lines))
    with pytest.raises(SetupError, match=rf"line {line}: .*U\+{ord(space):04X}"):
        read_yaml(file)


def test_one_in_a_value_or_a_comment_stays(tmp_path):
    (file := tmp_path / "config.yml").write_text('a: "Note\xa0:\xa0x"  # see:\xa0y\nb: |\n  \xa0indented\n')
    assert read_yaml(file) == {"a": "Note\xa0:\xa0x", "b": "\xa0indented\n"}
