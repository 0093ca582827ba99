"""Allowed, custom, hosted and changing tools, on chat and Messages."""

import json
from functools import partial

import pytest

from tests.server import scripted

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
NO_ARGUMENTS = {"type": "object", "properties": {}}
FUNCTIONS = [{"type": "function", "function": {"name": name}} for name in ("clock", "weather")]
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits a file."}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CLOCK = {"name": "clock", "input_schema": NO_ARGUMENTS}


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def grammar_of(request):
    return repr((request.params.structured_outputs, request.structure))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(wire, mode):
    request = wire.request(CHAT, tools=FUNCTIONS, tool_choice=allowing(mode, FUNCTIONS[1]))
    assert "weather" in grammar_of(request)
    assert "clock" not in grammar_of(request)
    assert request.prompt == wire.request(CHAT, tools=FUNCTIONS, tool_choice=mode).prompt


@pytest.mark.parametrize(
    "choice",
    [
        allowing("auto", {"type": "function", "function": {"name": "other"}}),
        allowing("required"),
        allowing("sometimes", FUNCTIONS[0]),
        allowing("auto", {"type": "function"}),
        {"type": "allowed_tools"},
        {"type": "web_search"},
        {},
    ],
    ids=str,
)
def test_a_choice_that_cannot_be_met_is_refused(wire, choice):
    assert wire.refusal(CHAT, tools=FUNCTIONS, tool_choice=choice).startswith("tool_choice")


@pytest.mark.parametrize(
    ("loose", "exact"), [("any", "required"), ({"type": "function", "name": "clock"}, FUNCTIONS[0])]
)
def test_loosely_typed_tools_and_choices(wire, loose, exact):
    untyped = [{"function": tool["function"] | {"parameters": None}} for tool in FUNCTIONS]
    expected = grammar_of(wire.request(CHAT, tools=FUNCTIONS, tool_choice=exact))
    assert grammar_of(wire.request(CHAT, tools=untyped, tool_choice=loose)) == expected


@pytest.mark.parametrize("tools", [None, []])
@pytest.mark.parametrize(("route", "auto"), [(CHAT, "auto"), (MESSAGES, {"type": "auto"})])
def test_null_or_empty_tools_are_no_tools(wire, route, auto, tools):
    assert wire.prompt(route, tools=tools, tool_choice=auto) == wire.prompt(route)


def test_a_custom_tool_makes_a_round_trip(wire):
    given = '*** "a"\n+ é 😀'
    call = json.dumps({"name": "patch", "arguments": {"input": given}})
    arguments = {"model": "m", "tools": [PATCH], "tool_choice": PATCH}
    wire.engine.script(f"<tool_call>{call}</tool_call>")
    (choice,) = wire.site.client.chat.completions.create(messages=HELLO, **arguments).choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, made.custom.name, made.custom.input) == (
        "tool_calls",
        "patch",
        given,
    )
    chunks = wire.site.lenient.chat.completions.create(messages=HELLO, stream=True, **arguments)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (deltas[0].type, deltas[0].custom["name"]) == ("custom", "patch")
    assert "".join(delta.custom["input"] for delta in deltas) == given

    result = {"role": "tool", "tool_call_id": made.id, "content": "Done"}
    prompt = wire.prompt(
        CHAT, messages=[*HELLO, choice.message.model_dump(), result], tools=[PATCH]
    )
    shown = prompt.partition("<tool_call>")[2].partition("</tool_call>")[0]
    assert json.loads(shown) == json.loads(call)


def test_a_custom_tools_regex_is_enforced_and_its_lark_grammar_is_named(wire):
    def tools(syntax):
        form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": "xyzzy"}}
        return [{"type": "custom", "custom": {"name": "patch", "format": form}}]

    assert wire.ignored(CHAT, tools=tools("regex")) == set()
    assert "xyzzy" in grammar_of(wire.engine.submitted[0])
    assert wire.ignored(CHAT, tools=tools("lark")) == {"tools.custom.format"}
    assert "xyzzy" in wire.engine.prompts[0]


@pytest.mark.parametrize(
    ("route", "own"),
    [
        (CHAT, FUNCTIONS[0]),
        ("/tokenize", FUNCTIONS[0]),
        (MESSAGES, CLOCK),
        (f"{MESSAGES}/count_tokens", CLOCK),
    ],
)
def test_a_hosted_tool_is_passed_over_and_named(wire, route, own):
    assert "tools.web_search_20250305" in wire.ignored(route, tools=[SEARCH, own])
    if route in (CHAT, MESSAGES):
        assert wire.prompt(route, tools=[SEARCH, own]) == wire.prompt(route, tools=[own])


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "web_search"}])
def test_a_hosted_tool_cannot_be_forced(wire, choice):
    assert "Anthropic's own tools" in wire.refusal(MESSAGES, tools=[SEARCH], tool_choice=choice)


@pytest.mark.parametrize(
    ("route", "tool", "choice"), [(CHAT, FUNCTIONS[0], "any"), (MESSAGES, CLOCK, {"type": "any"})]
)
def test_what_the_engine_cannot_enforce_is_named(wire, monkeypatch, route, tool, choice):
    compiled = partial(scripted.GrammarSource, unenforced=("tools.clock.not",))
    monkeypatch.setattr(scripted, "GrammarSource", compiled)
    assert wire.ignored(route, tools=[tool], tool_choice=choice) == {"tools.clock.not"}


def test_a_turn_may_add_a_tool_or_withdraw_one(wire):
    def prompt(*changes, tools):
        blocks = [{"type": kind, "tool": tool} for kind, tool in changes]
        history = [*HELLO, {"role": "system", "content": blocks}]
        return wire.prompt(MESSAGES, messages=history, tools=tools)

    named = {"type": "tool_reference", "name": "clock"}
    defined = "tool_addition", {"type": "tool_definition", "definition": CLOCK}
    with_clock = wire.prompt(MESSAGES, tools=[CLOCK])
    assert prompt(defined, tools=[]) == with_clock
    on_chat = [{"role": "system", "content": [{"type": "tool_addition", "tool": named}]}]
    assert "tool_addition" in wire.refusal(CHAT, messages=on_chat)
    assert prompt(("tool_removal", named), tools=[CLOCK]) == wire.prompt(MESSAGES)
    assert prompt(("tool_removal", named), ("tool_addition", named), tools=[CLOCK]) == with_clock


def test_a_request_as_claude_code_sends_it(wire):
    tool = CLOCK | {"defer_loading": True, "input_examples": [{"zone": "Asia/Tokyo"}]}
    fields = {
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
        "max_tokens": 64_000,
    }
    ignored = wire.ignored(f"{MESSAGES}?beta=true", messages=HELLO, tools=[tool], **fields)
    assert ignored == {"context_management", "thinking.display", "tools.defer_loading"}
    assert "Asia/Tokyo" in wire.engine.prompts[0]
