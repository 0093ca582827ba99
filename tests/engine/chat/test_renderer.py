"""Templates that refuse or drop turns, in the ways that Llama 3's and Mistral's do."""

import pytest

from tokenloom.engine.chat.conversation import Call, Conversation, Message
from tokenloom.engine.chat.renderer import Renderer
from tokenloom.engine.chat.tools import Tool, ToolUse
from tokenloom.engine.tokenizer.tokenizer import Tokenizer

TEMPLATE = (
    "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}{% for m in messages %}"
    "{% if CONDITION %}REACTION{% else %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}{% endif %}{% endfor %}"
    "{# <think> #}"
)
REFUSE = "{{ raise_exception('no') }}"
TOOLS = ToolUse((Tool("f", None, None, False), Tool("g", None, None, False)))
SYSTEM, USER = Message("system", "s"), Message("user", "u")
CALLS = Message("assistant", calls=(Call("1", "f", "{}"), Call("2", "g", "{}")))
RESULTS = [Message("tool", "a", call_id="1"), Message("tool", "b", call_id="2")]
LATER_SYSTEM = "m.role == 'system' and not loop.first"


@pytest.fixture
def render(piece_model):
    def run(conversation, condition="false", reaction=""):
        template = TEMPLATE.replace("CONDITION", condition).replace("REACTION", reaction)
        return Renderer(Tokenizer.load(piece_model, template), "hermes", "auto").render(
            conversation
        )

    return run


@pytest.mark.parametrize(
    ("condition", "reaction", "messages", "expected"),
    [
        (
            "false",
            "",
            [SYSTEM, SYSTEM, USER, SYSTEM, USER],
            "<system>s\n\ns<user>u<system>s<user>u",
        ),
        (LATER_SYSTEM, REFUSE, [SYSTEM, USER, SYSTEM, USER], "<system>s<user>u<user>s\n\nu"),
        (LATER_SYSTEM, "", [SYSTEM, USER, SYSTEM, USER], "<system>s<user>u<user>s\n\nu"),
        (
            "m.role == 'system' and messages[-1].role != 'user'",
            "",
            [SYSTEM, USER, CALLS, *RESULTS],
            "<user>s\n\nu<assistant>f()g()<tool>a<tool>b",
        ),
        (
            "m.tool_calls and m.tool_calls | length > 1",
            REFUSE,
            [USER, CALLS, *RESULTS],
            "<user>u<assistant>f()<tool>a<assistant>g()<tool>b",
        ),
        (
            "m.role == 'user' and not loop.first and loop.previtem.role in ['user', 'tool']",
            REFUSE,
            [USER, USER, CALLS, *RESULTS, USER],
            "<user>u\n\nu<assistant>f()g()<tool>a<tool>b\n\nu",
        ),
    ],
)
def test_nothing_is_lost_to_a_template_that_cannot_show_it(
    render, condition, reaction, messages, expected
):
    assert render(Conversation(messages, TOOLS), condition, reaction)[0] == "(f)(g)" + expected


@pytest.mark.parametrize(
    ("prefill", "thinking"), [("<think>So", "open"), ("<think>a</think>b", "no")]
)
def test_a_prefilled_turn_may_be_in_mid_thought(render, prefill, thinking):
    turns = [USER, Message("assistant", prefill)]
    conversation = Conversation(turns, open_new_turn=False, continue_last_turn=True)
    assert render(conversation)[1].thinking == thinking
