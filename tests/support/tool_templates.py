"""Chat templates in the formats in which well-known models call tools."""

import json
from typing import NamedTuple


class Family(NamedTuple):
    template: str
    special: list[str]
    """Its special tokens, beside <s> and </s>."""
    added: list[str]
    calls: str
    """How it writes ONE and then, if it can, TWO."""


ONE, TWO = '{"city": "Orléans \\"}<", "days": 3}', "{}"
_FIRST, _SECOND = (
    f'"name": "weather", "arguments": {ONE}',
    f'"name": "weather_now", "arguments": {TWO}',
)
_EACH = "{% for m in messages %}"
_CALLS = "{% for c in m.tool_calls %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif %}"

_HERMES = (
    "{% if tools %}<|turn|>system\n{{ tools | tojson }}</s>{% endif %}"
    + _EACH
    + "<|turn|>{{ m.role + '\n' + m.content }}"
    + _CALLS
    + "{{ '\n' if m.content or not loop.first else '' }}"
    + '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    + "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>{% endfor %}"
    + "{% if add_generation_prompt %}<|turn|>{{ 'assistant\n' }}"
    + "{% if opened %}<think>{% elif closed %}<think></think>{% endif %}{% endif %}"
)
_HERMES_CALLS = f"<tool_call>\n{{{_FIRST}}}\n</tool_call>\n<tool_call>\n{{{_SECOND}}}\n</tool_call>"
_LLAMA = (
    "{% if tools is not none %}<|turn|>system\n{{ tools | tojson(indent=2) }}</s>{% endif %}"
    + _EACH
    + "<|turn|>{{ m.role + '\n' }}{% if 'tool_calls' in m %}"
    + "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call') }}{% endif %}"
    + '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": '
    + "{{ m.tool_calls[0].function.arguments | tojson }}}"
    + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    + "{% if add_generation_prompt %}<|turn|>{{ 'assistant\n' }}{% endif %}"
)


def _mistral(calls):
    return (
        "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}"
        + _EACH
        + "{% if m.tool_calls is defined %}"
        + calls
        + "</s>{% elif m.role == 'assistant' %} {{ m.content }}</s>"
        + "{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }}: {{ m.content }}"
        + "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
    )


_MISTRAL = _mistral(
    "[TOOL_CALLS] ["
    + _CALLS
    + _NINE
    + '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]" if loop.last else ", " }}'
    + "{% endfor %}"
)
_MISTRAL_SMALL = _mistral(
    _CALLS
    + _NINE
    + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
    + "{{ c.function.arguments | tojson }}{% endfor %}"
)
_MISTRAL_TOKENS = ["[TOOLS]", "[RESULT]", "[INST]", "[/INST]", "[TOOL_CALLS]"]
_PHI = (
    _EACH
    + "<|turn|>{{ m.role + ':' + m.content }}"
    + "{% if m.tools %}{{ '<|tool|>' + m.tools }}{% endif %}</s>{% endfor %}"
    + "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
_SMOL = (
    "{% if xml_tools %}<|turn|>system:{{ xml_tools }} Call them so:\n"
    + '<tool_call>\n{"name": <its name>, "arguments": <an object>}\n</tool_call></s>{% endif %}'
    + _EACH
    + "<|turn|>{{ m.role + ':' + m.content }}</s>{% endfor %}"
    + "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
FAMILIES = {
    "hermes": Family(_HERMES, ["<|turn|>"], _TAGS, _HERMES_CALLS),
    "hermes in plain text": Family(_HERMES, ["<|turn|>"], [], _HERMES_CALLS),
    "llama": Family(
        _LLAMA, ["<|turn|>", "<|python_tag|>"], [], f'{{"name": "weather", "parameters": {ONE}}}'
    ),
    "mistral": Family(
        _MISTRAL,
        _MISTRAL_TOKENS,
        [],
        f'[TOOL_CALLS] [{{{_FIRST}, "id": "abcdefgh1"}}, {{{_SECOND}, "id": "abcdefgh2"}}]',
    ),
    "mistral small": Family(
        _MISTRAL_SMALL,
        [*_MISTRAL_TOKENS, "[CALL_ID]", "[ARGS]"],
        [],
        f"[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]{ONE}"
        f"[TOOL_CALLS]weather_now[CALL_ID]abcdefgh2[ARGS]{TWO}",
    ),
    "phi": Family(
        _PHI,
        ["<|turn|>"],
        ["<|tool|>", "<|tool_call|>", "<|/tool_call|>"],
        f"<|tool_call|>[{{{_FIRST}}}, {{{_SECOND}}}]<|/tool_call|>",
    ),
    "smollm3": Family(_SMOL, ["<|turn|>"], _TAGS, _HERMES_CALLS),
}

_ARGUMENTS = "{% for key, value in c.function.arguments | items %}"
_XML = (
    "{% if tools %}<|turn|>system\n{{ tools | tojson }}</s>{% endif %}"
    + _EACH
    + "<|turn|>{{ m.role + '\n' + m.content }}"
    + _CALLS
    + "{{ '\n' if m.content or not loop.first else '' }}"
    + "<tool_call>\n<function={{ c.function.name }}>\n"
    + _ARGUMENTS
    + "<parameter={{ key }}>\n"
    + "{{ value | tojson if value is iterable and value is not string else value }}"
    + "\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}</s>{% endfor %}"
    + "{% if add_generation_prompt %}<|turn|>{{ 'assistant\n' }}{% endif %}"
)
_TOOL_LIST = "{% if tools %}<|turn|>system:{{ tools | tojson }}</s>{% endif %}" + _EACH
_REPLY = "</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
_PYTHONIC = (
    _TOOL_LIST
    + "<|turn|>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>["
    + _CALLS
    + "{{ c.function.name }}("
    + _ARGUMENTS
    + "{{ key }}={% if value is string %}'{{ value }}'"
    + "{% else %}{{ value | tojson if value is mapping else value }}{% endif %}"
    + "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}"
    + "]<|tool_call_end|>{% endif %}"
    + _REPLY
)
_PYTHONIC_TOKENS = ["<|turn|>", "<|tool_call_start|>", "<|tool_call_end|>"]
_PYTHONIC_CALLS = "<|tool_call_start|>[weather(city={}, days=3), weather_now()]<|tool_call_end|>"
_GEMMA = (
    '{% macro shown(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    + "{% elif v is mapping %}{{ '{' }}{% for key, each in v | dictsort %}"
    + "{{ key }}:{{ shown(each) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    + "{% elif v is iterable %}[{% for each in v %}{{ shown(each) }}{{ '' if loop.last else ',' }}"
    + "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + "{% if enable_thinking %}<|think|>{% endif %}"
    + "{% for tool in tools or [] %}<|tool>{{ shown(tool.function) }}{% endfor %}"
    + _EACH
    + "{% if m.role == 'tool' %}{{ shown(m.content) }}<tool_response|>"
    + "{% else %}<|turn>{{ m.role }}:"
    + _CALLS
    + "<|tool_call>call:{{ c.function.name }}{{ shown(c.function.arguments) }}<tool_call|>"
    + "{% endfor %}{% if m.tool_calls %}<|tool_response>"
    + "{% elif m.role == 'assistant' %}{{ m.content.split('<channel|>')[-1] }}</s>"
    + "{% else %}{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}"
    + "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant:"
    + "{% if closed %}<|channel>thought\n<channel|>{% endif %}"
    + "{% elif add_generation_prompt and enable_thinking %}<|channel>thought\n{% endif %}"
)
_GEMMA_TOKENS = """
    <|turn> <|think|> <|channel> <channel|> <|tool> <|tool_call> <tool_call|> <|tool_response>
    <tool_response|> <|"|>
""".split()
_CITY = json.loads(ONE)["city"]
FAMILIES |= {
    "xml": Family(
        _XML,
        ["<|turn|>"],
        _TAGS,
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{_CITY}\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
    ),
    "pythonic": Family(_PYTHONIC, _PYTHONIC_TOKENS, [], _PYTHONIC_CALLS.format(f"'{_CITY}'")),
    "pythonic, unwritten": Family(
        _TOOL_LIST + "<|turn|>{{ m.role }}:{{ m.content }}" + _REPLY,
        _PYTHONIC_TOKENS,
        [],
        _PYTHONIC_CALLS.format(json.dumps(_CITY, ensure_ascii=False)),
    ),
    "gemma": Family(
        _GEMMA,
        _GEMMA_TOKENS,
        [],
        f'<|tool_call>call:weather{{city:<|"|>{_CITY}<|"|>,days:3}}<tool_call|>'
        "<|tool_call>call:weather_now{}<tool_call|>",
    ),
}
