"""Mistral's models from tokenizer v11 on. Only models with v11 write [CALL_ID] and an id.

[TOOL_CALLS]get_tide[ARGS]{"port": "Brest"}[TOOL_CALLS]get_time[CALL_ID]x7Kq20bTe[ARGS]{}
"""

import re

from tabby_core.api import Call, CallIds, Id, Maybe, Name, Object, ToolFormat, hookimpl

MISTRAL = ToolFormat(
    "mistral",
    call=Call("[TOOL_CALLS]", Name(), Maybe("[CALL_ID]", Id("[A-Za-z0-9]{9}"), written=False), "[ARGS]", Object()),
    # Mistral's templates reject any id that is not nine letters or digits.
    ids=CallIds(
        fits=lambda _name, id_: re.fullmatch("[A-Za-z0-9]{9}", id_),
        spell=lambda _name, number: f"{number:09x}"[-9:],
    ),
    reasoning=("[THINK]", "[/THINK]"),
    stop_tokens=("</s>",),
    architectures=("Mistral", "Ministral"),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [MISTRAL]
