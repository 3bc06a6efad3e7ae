"""DeepSeek-V3.2. The markers use ｜ (U+FF5C), not the ASCII |.

<｜DSML｜function_calls>
<｜DSML｜invoke name="get_tide">
<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

from tabby_core.api import Call, Maybe, Name, Parameters, ToolFormat, Wrapper, hookimpl

DEEPSEEK_V32 = ToolFormat(
    "deepseek_v32",
    wrapper=Wrapper(open=("<｜DSML｜function_calls>\n",), close=("\n</｜DSML｜function_calls>",)),
    call=Call(
        '<｜DSML｜invoke name="',
        Name(),
        '">\n',
        Parameters(
            key=('<｜DSML｜parameter name="', '"'),
            value=(' string="true">', "</｜DSML｜parameter>\n"),
            json_opener=' string="false">',
        ),
        Maybe("\n", written=False),  # a call without arguments may have an empty line here
        "</｜DSML｜invoke>",
    ),
    separator="\n",
    lead="\n\n",
    reasoning=("<think>", "</think>"),
    stop_tokens=("<｜end▁of▁sentence｜>",),
    architectures=("DeepseekV32",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [DEEPSEEK_V32]
