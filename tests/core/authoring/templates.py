"""Chat templates of made-up model families, one for each way of writing arguments that `new-plugin` can draft."""

_FRAME = """\
{%- if tools %}{{ '<|im_start|>system\\nTools: ' ~ (tools | tojson) ~ '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' ~ message.content }}
    {%- if message.tool_calls %}OPEN
        {%- for call in message.tool_calls %}{% set f = call.function %}CALL{% endfor %}CLOSE
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def template(call, opener="", closer=""):
    return _FRAME.replace("OPEN", opener).replace("CLOSE", closer).replace("CALL", call)


JSON_BODY = template("<use>{{ f.name }}<with>{{ f.arguments | tojson }}</use>", "<acts>", "</acts>")
JOINED_TEXT = template("{{ '<do>' + f.name + '<args>' + f.arguments + '</do>' }}")
ENVELOPE = template('<act>{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}</act>')
TAGGED = template(
    "<run tool='{{ f.name }}'>{% for key, value in f.arguments.items() %}"
    "<set key='{{ key }}'>{{ value if value is string else value | tojson }}</set>{% endfor %}</run>"
)
KEYWORDS = template(
    "<py>{{ f.name }}({% for key, value in f.arguments.items() %}"
    "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})</py>"
)
