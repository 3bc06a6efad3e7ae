"""GLM 4.5 and later, Laguna, Spark and Ling. Some of them leave the newlines out.

<tool_call>get_tide
<arg_key>port</arg_key>
<arg_value>Brest</arg_value>
</tool_call>
"""

from tabby_core.api import Call, Maybe, Name, Parameters, ToolFormat, hookimpl

GLM4_5 = ToolFormat(
    "glm4_5",
    aliases=("glm4_6", "glm4_7", "laguna", "poolside_v1", "spark2_5", "ling3"),
    call=Call(
        "<tool_call>",
        Name(),
        Maybe("\n"),
        Parameters(key=("<arg_key>", "</arg_key>"), value=("<arg_value>", "</arg_value>"), gap="\n"),
        Maybe("\n", written=False),  # Ling writes an empty line in a call without arguments
        "</tool_call>",
    ),
    separator="\n",
    lead="\n",
    reasoning=("<think>", "</think>"),
    # GLM has no end-of-turn token. It ends its turn by writing the next role's token.
    stop_tokens=("<|user|>", "<|observation|>", "<|endoftext|>", "<|role_end|>", "</assistant>"),
    stop_strings=("</assistant>",),
    architectures=("Glm", "Laguna", "Spark", "Bailing"),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [GLM4_5]
