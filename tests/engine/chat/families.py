"""A template for each family, and a reply in which its model reasons, speaks and calls a tool.

The templates are trl's real ones where it has them, and small stand-ins otherwise. The replies are
spelt out here, and not by the code under test.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from tokenloom.engine.chat.formats import MARKERS
from tokenloom.engine.tokenizer.tokenizer import Tokenizer

if (TRL := find_spec("trl")) is None:
    pytest.skip("`make test` installs trl, for its templates", allow_module_level=True)
FOLDER = Path(TRL.origin).parent / "chat_templates"

PROPERTIES = {"zip": {"type": "string", "maxLength": 5}, "days": {"enum": [1, 2], "default": 1}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["zip", "days"]}
WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}
ARGUMENTS = {"zip": "75001", "days": 2}
_JSON = json.dumps(ARGUMENTS)
_OBJECT = json.dumps({"name": "weather", "arguments": ARGUMENTS})

_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
_STAND_INS = {
    "kimi": _TOOLS + "{% for m in messages %}<|im_{{ m.role }}|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}{{ m.tool_call_id }} gave {% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>{% endif %}",
    "glm4": _TOOLS + "{% for m in messages if m.role != 'tool' %}"
    "{{ '<|observation|>' if m.role == 'observation' else '<|' + m.role + '|>' }}"
    "{{ m.metadata }}\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    "granite": _TOOLS + "{# <|tool_call|> #}"
    "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}",
    "smollm3": "{% if xml_tools %}{{ xml_tools }} go in <tool_call>.{% endif %}{# <think> #}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}",
}


class Family(NamedTuple):
    parser: str  # the name of its call format
    thought: str  # "Hm." as it opens a reply, or nothing if the model does not reason
    call: str  # of the weather
    result: str  # the prompt's text just before a call's result
    text: str = "TEXT"  # how the model writes an answer
    preamble: str = "TEXT"  # and a text before a call


def _deepseek(text):
    """Brackets stand for DeepSeek's tokens, which have full-width bars and low blocks."""
    return re.sub(r"\[(.*?)]", lambda m: f"<\uff5c{m[1]}\uff5c>".replace(" ", "\u2581"), text)


_GLM = "<arg_key>zip</arg_key>~<arg_value>75001</arg_value>~"
_GLM = f"<tool_call>weather~{_GLM}<arg_key>days</arg_key>~<arg_value>2</arg_value>~</tool_call>"
_XML = "<parameter=zip>\n75001\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
_XML = f"<tool_call>\n<function=weather>\n{_XML}</function>\n</tool_call>"
_HERMES = f"<tool_call>\n{_OBJECT}\n</tool_call>"
_PYTHON = '<function_calls>weather(zip="75001", days=2)</function_calls>'
_V3 = f"[tool call begin]function[tool sep]weather\n```json\n{_JSON}\n```[tool call end]"
_V31 = f"[tool call begin]weather[tool sep]{_JSON}[tool call end]"
_RESULTS = _deepseek("[tool outputs begin][tool output begin]")
_GEMMA = Family(
    "gemma4",
    "<|channel>thought\nHm.\n<channel|>",
    '<|tool_call>call:weather{days:2,zip:<|"|>75001<|"|>}<tool_call|>',
    '<tool_call|><|tool_response>response:weather{value:<|"|>',
)

FAMILIES = {
    "smollm2": Family("generic", "", _HERMES, "The tool returned: "),
    "phi4": Family("generic", "", _HERMES, "The tool returned: "),
    "qwen3_thinking_2507": Family("hermes", "Hm.\n</think>\n\n", _HERMES, "<tool_response>\n"),
    "qwen3_coder_next": Family("qwen3_coder", "", _XML, "<tool_response>\n"),
    "qwen3_5_think": Family("qwen3_coder", "Hm.\n</think>\n\n", _XML, "<tool_response>\n"),
    "mistral_medium_3_5": Family(
        "mistral", "[THINK]Hm.[/THINK]", f"[TOOL_CALLS]weather[ARGS]{_JSON}", "[TOOL_RESULTS]"
    ),
    "gemma4": _GEMMA,
    "gemma4_v5": _GEMMA,
    "gptoss": Family(
        "openai",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        '<|call|><|start|>functions.weather to=assistant<|channel|>commentary<|message|>"',
        "<|channel|>final<|message|>TEXT",
        "<|channel|>commentary<|message|>TEXT<|end|><|start|>assistant",
    ),
    "deepseekv3": Family(
        "deepseek_v3",
        "Hm.\n</think>\n\n",
        _deepseek(f"[tool calls begin]{_V3}[tool calls end]"),
        _RESULTS,
    ),
    "deepseekv3_v5": Family(
        "deepseek_v31",
        "",
        _deepseek(f"[tool calls begin]{_V31}[tool calls end]"),
        _deepseek("[end of sentence][tool output begin]"),
    ),
    "kimi": Family(
        "kimi_k2",
        "<think>Hm.</think>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
        "functions.weather:0 gave ",
    ),
    "glm4moe": Family(
        "glm45", "\n<think>Hm.</think>", _GLM.replace("~", "\n"), "<tool_response>\n", "\nTEXT"
    ),
    "glm4_7": Family("glm47", "Hm.</think>", _GLM.replace("~", ""), "<tool_response>"),
    "glm4": Family(
        "glm4", "", f"weather\n{_JSON}", "<|observation|>\n", "\nTEXT", "\nTEXT<|assistant|>"
    ),
    "granite": Family(
        "granite", "<think>Hm.</think>", f"<|tool_call|>[{_OBJECT}]", "tool_response<|end_of_role|>"
    ),
    "phi4_mini": Family(
        "phi4_mini_json", "", f"<|tool_call|>[{_OBJECT}]<|/tool_call|>", "<|tool_response|>"
    ),
    "smollm3": Family("hermes", "<think>\nHm.\n</think>\n", _HERMES, "<|im_start|>tool "),
    "olmo3_instruct": Family("olmo3", "", _PYTHON, "<|im_start|>environment\n"),
    "olmo3_think": Family("olmo3", "Hm.</think>", _PYTHON, "<|im_start|>environment\n"),
}


def template_of(name):
    return _STAND_INS.get(name) or (FOLDER / f"{name}.jinja").read_text()


def tokenizer_of(name, model):
    """The tiny model's tokenizer with the family's template, whose tags become special tokens."""
    backend = AutoTokenizer.from_pretrained(model, chat_template=template_of(name))
    tags = r"<[|\uff5c][^\s<>]+>|<\w+\|>|</?(?:think|tool_call|arg_\w+)>|\[/?[A-Z_]{4,}]"
    written = backend.chat_template + "".join(FAMILIES[name])
    backend.add_tokens(sorted(set(re.findall(tags, written))), special_tokens=True)
    return Tokenizer(backend, MARKERS)
