"""DeepSeek-V3.1 and V3.2-Exp. The markers use ｜ (U+FF5C) and ▁ (U+2581), not the ASCII | and _.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

from tabby_core.api import Call, Name, Object, ToolFormat, Wrapper, hookimpl

DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31",
    wrapper=Wrapper(open=("<｜tool▁calls▁begin｜>",), close=("<｜tool▁calls▁end｜>",)),
    call=Call("<｜tool▁call▁begin｜>", Name(), "<｜tool▁sep｜>", Object(), "<｜tool▁call▁end｜>"),
    reasoning=("<think>", "</think>"),
    stop_tokens=("<｜end▁of▁sentence｜>",),
    architectures=("DeepseekV3",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [DEEPSEEK_V31]
