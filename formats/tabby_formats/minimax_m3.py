"""MiniMax-M3. Each tag has the token ]<]minimax[>[ before it, which is left out here.

<tool_call>
<invoke name="get_tide"><port>Brest</port><days><item>1</item><item>2</item></days></invoke>
</tool_call>
"""

from tabby_core.api import Call, Elements, Name, ToolFormat, Wrapper, hookimpl

_PREFIX = "]<]minimax[>["

MINIMAX_M3 = ToolFormat(
    "minimax_m3",
    wrapper=Wrapper(open=(f"{_PREFIX}<tool_call>\n",), close=(f"\n{_PREFIX}</tool_call>",)),
    call=Call(
        f'{_PREFIX}<invoke name="',
        Name(),
        '">',
        Elements(open=(f"{_PREFIX}<", ">"), close=(f"{_PREFIX}</", ">"), item="item"),
        f"{_PREFIX}</invoke>",
    ),
    separator="\n",
    reasoning=("<mm:think>", "</mm:think>"),
    markup=("</mm:think>",),  # a reply without reasoning begins with this closing tag alone
    stop_tokens=("[e~[",),
    architectures=("MiniMaxM3",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [MINIMAX_M3]
