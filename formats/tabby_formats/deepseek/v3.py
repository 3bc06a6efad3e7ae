"""DeepSeek-V3 and R1. The markers use ｜ (U+FF5C) and ▁ (U+2581), not the ASCII | and _.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_tide
```json
{"port": "Brest"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

from tabby_core.api import Call, Name, Object, ToolFormat, Wrapper, hookimpl

DEEPSEEK_V3 = ToolFormat(
    "deepseek_v3",
    aliases=("deepseek_r1",),
    wrapper=Wrapper(open=("<｜tool▁calls▁begin｜>",), close=("<｜tool▁calls▁end｜>",)),
    call=Call(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", Name(), "\n```json\n", Object(), "\n```", "<｜tool▁call▁end｜>"
    ),
    separator="\n",
    reasoning=("<think>", "</think>"),
    stop_tokens=("<｜end▁of▁sentence｜>",),
    architectures=("DeepseekV3",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [DEEPSEEK_V3]
