"""Mistral's models before tokenizer v11. Only those with a SentencePiece tokenizer write a space after the marker.

[TOOL_CALLS] [{"name": "get_tide", "arguments": {"port": "Brest"}, "id": "x7Kq20bTe"}]
"""

import re

from tabby_core.api import Call, CallIds, Envelope, Maybe, ToolFormat, Wrapper, hookimpl

MISTRAL_OLD = ToolFormat(
    "mistral_old",
    wrapper=Wrapper(open=("[TOOL_CALLS]", Maybe(" "), "["), close=("]",)),
    call=Call(Envelope(id="id")),
    separator=", ",
    # Mistral's templates reject any id that is not nine letters or digits.
    ids=CallIds(
        fits=lambda _name, id_: re.fullmatch("[A-Za-z0-9]{9}", id_),
        spell=lambda _name, number: f"{number:09x}"[-9:],
    ),
    stop_tokens=("</s>",),
    architectures=("Mistral", "Mixtral"),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [MISTRAL_OLD]
