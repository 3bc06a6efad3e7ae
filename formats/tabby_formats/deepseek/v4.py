"""DeepSeek-V4. The markers use ｜ (U+FF5C), not the ASCII |.

<｜DSML｜tool_calls>
<｜DSML｜invoke name="get_tide">
<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜tool_calls>
"""

from tabby_core.api import ToolFormat, hookimpl
from tabby_formats.deepseek.dsml import dsml

DEEPSEEK_V4 = dsml("deepseek_v4", aliases=("dsv4",), prefix="｜DSML｜", wrapper="tool_calls", architecture="DeepseekV4")


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [DEEPSEEK_V4]
