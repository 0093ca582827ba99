"""Templates that refuse or drop turns, in the ways that Llama 3's and Mistral's do."""

import re

import pytest

from tokenloom.engine.chat.conversation import Call, Conversation, Message
from tokenloom.engine.chat.renderer import Renderer
from tokenloom.engine.chat.tools import Tool, ToolUse
from tokenloom.engine.tokenizer.tokenizer import Tokenizer
from tokenloom.sampling import InvalidRequestError

TEMPLATE = (
    "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}{% for m in messages %}"
    "{% if CONDITION %}REACTION{% else %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments or '' }})"
    "{% endfor %}{% endif %}{% endfor %}"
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
            "m.tool_calls and m.tool_calls | length > 1",
            REFUSE,
            [USER, CALLS, *reversed(RESULTS)],
            "<user>u<assistant>g()<tool>b<assistant>f()<tool>a",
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


GREETING, ANSWER = Message("assistant", "hi"), Message("assistant", "x")
SAME_ROLE = "not loop.first and loop.previtem.role == m.role"
LAST_SYSTEM = "(messages | selectattr('role', 'eq', 'system') | list)[-1]"


@pytest.mark.parametrize(
    ("condition", "reaction", "messages", "expected"),
    [
        (
            f"m.role == 'system' and m != {LAST_SYSTEM}",
            "",
            [SYSTEM, Message("system", "t"), USER],
            "<system>s\n\nt<user>u",
        ),
        (
            "loop.first and m.role == 'assistant'",
            REFUSE,
            [GREETING, USER],
            "<user><assistant>hi<user>u",
        ),
        (SAME_ROLE, REFUSE, [USER, GREETING, ANSWER, USER], "<user>u<assistant>hi\n\nx<user>u"),
        ("not m.content", REFUSE, [USER, Message("assistant"), USER], "<user>u<user>u"),
        # A text that the template's own words contain, and one that is dropped for what it says.
        ("m.role == 'system'", "", [Message("system", "user"), USER], "<user>user\n\nu"),
        ("m.content.startswith('#')", "", [Message("user", "# a")], "<user># a"),
        ("true", "{{ m.content.split('|')[-1] }}", [Message("user", "a|b")], "a|b"),
        # A fault that shows only in a longer conversation than a probe would try.
        (
            "loop.revindex > 4",
            "",
            [USER, ANSWER] * 2 + [USER],
            "<user>" + "user: u\n\nassistant: x\n\n" * 2 + "user: u",
        ),
        (
            "m.tool_calls and m.tool_calls[0].function.arguments is not mapping",
            REFUSE,
            [USER, Message("assistant", calls=(Call("1", "f", '{"a'),)), RESULTS[0]],
            "<user>u<assistant>f()<tool>a",
        ),
    ],
)
def test_each_request_gets_the_least_repair_that_it_needs(
    render, condition, reaction, messages, expected
):
    prompt = render(Conversation(messages), condition, reaction)[0]
    assert re.sub(r"\(.*\)", "()", prompt) == expected


@pytest.mark.parametrize(("reaction", "words"), [("", "would lose"), (REFUSE, "template: no")])
def test_a_template_that_shows_nothing_is_an_error_and_not_a_wrong_prompt(render, reaction, words):
    with pytest.raises(InvalidRequestError, match=words):
        render(Conversation([USER]), "true", reaction)


def test_a_template_may_refuse_a_text_for_what_it_says(render):
    with pytest.raises(InvalidRequestError, match="template: no"):
        render(Conversation([USER, ANSWER, Message("user", "a b")]), "' b' in m.content", REFUSE)


def test_a_prefill_keeps_the_reasoning_that_a_template_would_cut(render):
    turns = [USER, Message("assistant", "<think>a</think>b")]
    conversation = Conversation(turns, open_new_turn=False, continue_last_turn=True)
    prompt, _ = render(conversation, "true", "{{ m.content.split('</think>')[-1] }}")
    assert prompt == "u<think>a</think>b"


def test_a_named_template_without_tools_keeps_earlier_calls(piece_model):
    tokenizer = Tokenizer.load(piece_model, None)
    plain = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    tokenizer.backend.chat_template = {
        "default": plain,
        "tool_use": TEMPLATE.replace("CONDITION", "0"),
    }
    prompt, _ = Renderer(tokenizer, "hermes", "auto").render(Conversation([USER, CALLS, *RESULTS]))
    assert re.search('"f".*"g".*returned: a.*returned: b', prompt, re.DOTALL)


def test_an_effort_that_the_template_refuses_is_left_out_and_named(piece_model):
    check = "{% if reasoning_effort | default('high') != 'high' %}" + REFUSE + "{% endif %}"
    tokenizer = Tokenizer.load(
        piece_model, check + "{{ messages[0].content }}{{ reasoning_effort }}"
    )
    renderer = Renderer(tokenizer, "auto", "auto")
    for effort, prompt, ignored in ("high", "uhigh", []), ("low", "u", ["effort"]):
        assert renderer.render(Conversation([USER], effort=effort))[0] == prompt
        assert renderer.ignored_effort_field("effort", effort) == ignored


def test_only_system_and_assistant_text_can_hold_a_control_token(piece_model):
    template = "{{ tools | tojson }}{{ messages | tojson }}"
    tokenizer, turn = Tokenizer.load(piece_model, template), 3
    renderer = Renderer(tokenizer, "hermes", "auto")
    call = Call("<turn>", "f", '{"\\u003cturn>": ["<turn>", "\\ud83d"]}')
    messages = [
        Message("system", "<turn>"),
        Message("user", "<turn>\ud83d", name="<turn>"),
        Message("assistant", "<turn>", calls=(call,)),
        Message("tool", "<turn>", call_id="<turn>"),
    ]
    use = ToolUse((Tool("f", "<turn>", {"title": "<turn>"}, False),))
    for allow, tokens in (None, 2), (True, 11):
        prompt, _ = renderer.render(Conversation(messages, use, allow_special_tokens=allow))
        ids = tokenizer.encode(prompt)
        text = tokenizer.decode(ids)
        assert (ids.count(turn), text.count("<turn>"), text.count("\ufffd")) == (tokens, 11, 2)
    with pytest.raises(InvalidRequestError, match="over 250,000 control tokens"):
        renderer.render(Conversation([Message("user", "<s>" * 125_001)] * 2))
