"""DSML, the syntax of DeepSeek's calls from V3.2 on. Its markers use ｜ (U+FF5C), not the ASCII |."""

from tabby_core.api import Call, Maybe, Name, Parameters, ToolFormat, Wrapper


def dsml(name: str, *, prefix: str, wrapper: str, architecture: str, aliases: tuple[str, ...] = ()) -> ToolFormat:
    """Return the format in which every tag's name begins with `prefix`, and the tag `wrapper` encloses the calls."""
    return ToolFormat(
        name,
        aliases=aliases,
        wrapper=Wrapper(open=(f"<{prefix}{wrapper}>\n",), close=(f"\n</{prefix}{wrapper}>",)),
        call=Call(
            f'<{prefix}invoke name="',
            Name(),
            '">\n',
            Parameters(
                key=(f'<{prefix}parameter name="', '"'),
                value=(' string="true">', f"</{prefix}parameter>\n"),
                json_opener=' string="false">',
            ),
            Maybe("\n", written=False),  # a call without arguments may have an empty line here
            f"</{prefix}invoke>",
        ),
        separator="\n",
        lead="\n\n",
        reasoning=("<think>", "</think>"),
        stop_tokens=("<｜end▁of▁sentence｜>",),
        architectures=(architecture,),
    )
