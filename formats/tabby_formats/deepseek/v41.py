"""DeepSeek-V4.1, which has a space in every tag. The markers use ｜ (U+FF5C), not the ASCII |.

<｜DSML｜ calls>
<｜DSML｜ invoke name="get_tide">
<｜DSML｜ parameter name="port" string="true">Brest</｜DSML｜ parameter>
<｜DSML｜ parameter name="days" string="false">2</｜DSML｜ parameter>
</｜DSML｜ invoke>
</｜DSML｜ calls>
"""

from tabby_core.api import ToolFormat, hookimpl
from tabby_formats.deepseek.dsml import dsml

DEEPSEEK_V41 = dsml("deepseek_v41", aliases=("dsv41",), prefix="｜DSML｜ ", wrapper="calls", architecture="DeepseekV41")


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [DEEPSEEK_V41]
