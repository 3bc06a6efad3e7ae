"""DeepSeek-V3.2. The markers use ｜ (U+FF5C), not the ASCII |.

<｜DSML｜function_calls>
<｜DSML｜invoke name="get_tide">
<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

from tabby_core.api import ToolFormat, hookimpl
from tabby_formats.deepseek.dsml import dsml

DEEPSEEK_V32 = dsml("deepseek_v32", prefix="｜DSML｜", wrapper="function_calls", architecture="DeepseekV32")


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [DEEPSEEK_V32]
