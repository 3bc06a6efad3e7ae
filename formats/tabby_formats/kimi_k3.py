"""Kimi K3. The line breaks in this example are only for reading; the model writes none.

<|open|>response<|sep|>One moment.<|close|>response<|sep|>
<|open|>tools<|sep|><|open|>call tool="get_tide" index="1"<|sep|>
<|open|>argument key="port" type="string"<|sep|>Brest<|close|>argument<|sep|>
<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>
<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>
"""

from tabby_core.api import Call, Index, Name, Parameters, ToolFormat, Wrapper, hookimpl

KIMI_K3 = ToolFormat(
    "kimi_k3",
    wrapper=Wrapper(open=("<|open|>tools<|sep|>",), close=("<|close|>tools<|sep|>",)),
    call=Call(
        '<|open|>call tool="',
        Name(),
        '" index="',
        Index(start=1),
        '"<|sep|>',
        Parameters(
            key=('<|open|>argument key="', '"'),
            value=(' type="string"<|sep|>', "<|close|>argument<|sep|>"),
            json_opener=' type="{type}"<|sep|>',
        ),
        "<|close|>call<|sep|>",
    ),
    reasoning=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    answer=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    markup=("<|close|>message<|sep|>",),
    stop_tokens=("<|end_of_msg|>",),
    architectures=("KimiK3",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [KIMI_K3]
