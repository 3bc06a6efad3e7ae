"""Sample output for each bundled format, with the calls that it contains.

The samples are literal text and do not come from the writer. A wrong marker in a format changes the writer and the
parser alike, so only literal text can reveal it.
"""

TIDE = ("get_tide", {"port": "Brest", "days": 2})
TIME = ("get_time", {})

_COHERE_CALLS = (
    "<|START_THINKING|>Look it up.<|END_THINKING|><|START_ACTION|>[\n"
    '    {"tool_call_id": "0", "tool_name": "get_tide", "parameters": {"port": "Brest", "days": 2}},\n'
    '    {"tool_call_id": "1", "tool_name": "get_time", "parameters": {}}\n'
    "]<|END_ACTION|>"
)

SAMPLES = {
    "cohere_command3": [(_COHERE_CALLS, [TIDE, TIME]), ("<|START_RESPONSE|>It is high.<|END_RESPONSE|>", [])],
    "cohere_command4": [(_COHERE_CALLS, [TIDE, TIME]), ("<|START_TEXT|>It is high.<|END_TEXT|>", [])],
    "deepseek_v3": [
        (
            "<think>Look it up.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_tide\n"
            '```json\n{"port": "Brest", "days": 2}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
            [TIDE],
        )
    ],
    "deepseek_v31": [
        (
            "<think>Look it up.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_tide<｜tool▁sep｜>"
            '{"port": "Brest", "days": 2}<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
            [TIDE],
        )
    ],
    "deepseek_v32": [
        (
            "<think>Look it up.</think>\n\n"
            "<｜DSML｜function_calls>\n"
            '<｜DSML｜invoke name="get_tide">\n'
            '<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
            "</｜DSML｜invoke>\n"
            "</｜DSML｜function_calls>",
            [TIDE],
        )
    ],
    "functiongemma": [
        ("<start_function_call>call:get_tide{port:<escape>Brest<escape>,days:2}<end_function_call>", [TIDE]),
        (
            "<start_function_call>call:get_tide{port:<escape>Brest<escape>,days:<escape>2<escape>}<end_function_call>",
            [TIDE],
        ),
    ],
    "granite": [
        (
            '<think>Look it up.</think><|tool_call|>[{"name": "get_tide", "arguments": {"port": "Brest", "days": 2}}, '
            '{"name": "get_time", "arguments": {}}]',
            [TIDE, TIME],
        )
    ],
    "kimi_k3": [
        (
            "<|open|>think<|sep|>Look it up.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
            '<|open|>tools<|sep|><|open|>call tool="get_tide" index="1"<|sep|>'
            '<|open|>argument key="port" type="string"<|sep|>Brest<|close|>argument<|sep|>'
            '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
            "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
            [TIDE],
        )
    ],
    "llama3_json": [
        ('<|python_tag|>{"name": "get_tide", "parameters": {"port": "Brest", "days": 2}}', [TIDE]),
        (
            '<|python_start|><|python_end|>{"name": "get_time", "parameters": {}}; '
            '{"type": "function", "name": "get_tide", "parameters": {"port": "Brest", "days": 2}}',
            [TIME, TIDE],
        ),
    ],
    "minimax_m3": [
        (
            '<mm:think>Look it up.</mm:think>]<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name="get_tides">'
            "]<]minimax[>[<port>Brest]<]minimax[>[</port>"
            "]<]minimax[>[<days>]<]minimax[>[<item>2]<]minimax[>[</item>]<]minimax[>[</days>"
            "]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>",
            [("get_tides", {"port": "Brest", "days": [2]})],
        )
    ],
    "phi4_mini_json": [
        (
            'functools[{"name": "get_tide", "arguments": {"port": "Brest", "days": 2}}, '
            '{"name": "get_time", "arguments": {}}]',
            [TIDE, TIME],
        )
    ],
    "pythonic": [
        ('<|python_start|>[get_tide(port="Brest", days=2), get_time()]<|python_end|>', [TIDE, TIME]),
        ("<|python_tag|>[get_time()]", [TIME]),
    ],
    "deepseek_v4": [
        (
            "<think>Look it up.</think>\n\n"
            "<｜DSML｜tool_calls>\n"
            '<｜DSML｜invoke name="get_tide">\n'
            '<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
            "</｜DSML｜invoke>\n"
            "</｜DSML｜tool_calls>",
            [TIDE],
        )
    ],
    "deepseek_v41": [
        (
            "<think>Look it up.</think>\n\n"
            "<｜DSML｜ calls>\n"
            '<｜DSML｜ invoke name="get_tide">\n'
            '<｜DSML｜ parameter name="port" string="true">Brest</｜DSML｜ parameter>\n'
            '<｜DSML｜ parameter name="days" string="false">2</｜DSML｜ parameter>\n'
            "</｜DSML｜ invoke>\n"
            "</｜DSML｜ calls>",
            [TIDE],
        )
    ],
    "gemma4": [
        (
            "<|channel>thought\nLook it up.<channel|>"
            '<|tool_call>call:get_tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>',
            [("get_tide", {"days": 2, "port": "Brest"})],
        )
    ],
    "glm4_5": [
        (
            "<think>Look it up.</think>\n"
            "<tool_call>get_tide\n"
            "<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n"
            "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n"
            "</tool_call>",
            [TIDE],
        )
    ],
    "harmony": [
        (
            "<|channel|>analysis<|message|>Look it up.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.get_tide <|constrain|>json"
            '<|message|>{"port": "Brest", "days": 2}',
            [TIDE],
        ),
        ("<|channel|>final<|message|>It is high.", []),
    ],
    "hermes": [
        (
            "<think>\nLook it up.\n</think>\n\n"
            '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Brest", "days": 2}}\n</tool_call>',
            [TIDE],
        )
    ],
    "hy3": [
        (
            "<think:opensource>Look it up.</think:opensource>"
            "<tool_calls:opensource>\n"
            "<tool_call:opensource>get_tide<tool_sep:opensource>\n"
            "<arg_key:opensource>port</arg_key:opensource>\n<arg_value:opensource>Brest</arg_value:opensource>\n"
            "<arg_key:opensource>days</arg_key:opensource>\n<arg_value:opensource>2</arg_value:opensource>\n"
            "</tool_call:opensource>\n"
            "</tool_calls:opensource>",
            [TIDE],
        )
    ],
    "kimi": [
        (
            "<think>Look it up.</think><|tool_calls_section_begin|>"
            '<|tool_call_begin|>functions.get_tide:0<|tool_call_argument_begin|>{"port": "Brest", "days": 2}'
            "<|tool_call_end|><|tool_calls_section_end|>",
            [TIDE],
        )
    ],
    "lfm2": [('<|tool_call_start|>[get_tide(port="Brest", days=2), get_time()]<|tool_call_end|>', [TIDE, TIME])],
    "minimax_m2": [
        (
            "<think>Look it up.</think>\n"
            "<minimax:tool_call>\n"
            '<invoke name="get_tide">\n'
            '<parameter name="port">Brest</parameter>\n'
            '<parameter name="days">2</parameter>\n'
            "</invoke>\n"
            "</minimax:tool_call>",
            [TIDE],
        )
    ],
    "mistral": [
        (
            "[THINK]Look it up.[/THINK]"
            '[TOOL_CALLS]get_tide[ARGS]{"port": "Brest", "days": 2}[TOOL_CALLS]get_time[CALL_ID]x7Kq20bTe[ARGS]{}',
            [TIDE, TIME],
        )
    ],
    "mistral_old": [
        ('[TOOL_CALLS] [{"name": "get_tide", "arguments": {"port": "Brest", "days": 2}, "id": "x7Kq20bTe"}]', [TIDE])
    ],
    "muse_glimmer": [
        (
            " to=self<|message|>Look it up.<|eom|><|start|>assistant to=get_tide<|message|><atem:function_calls>\n"
            '<atem:invoke name="get_tide">\n'
            '<atem:parameter name="port">Brest</atem:parameter>\n'
            '<atem:parameter name="days">2</atem:parameter>\n'
            "</atem:invoke>\n"
            "</atem:function_calls>",
            [TIDE],
        ),
        (" to=user<|message|>It is high.", []),
    ],
    "olmo3": [
        (
            '<think>Look it up.</think><function_calls>get_tide(port="Brest", days=2)\nget_time()</function_calls>',
            [TIDE, TIME],
        )
    ],
    "qwen3_coder": [
        (
            "<think>\nLook it up.\n</think>\n\n"
            "<tool_call>\n<function=get_tide>\n"
            "<parameter=port>\nBrest\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n"
            "</function>\n</tool_call>",
            [TIDE],
        )
    ],
}
