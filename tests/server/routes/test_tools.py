"""Tool calls and reasoning on every chat protocol, from a model that recites what we choose."""

import json

import anthropic
import jsonschema
import openai
import pytest

from tests import tiny
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.server.protocols import PROTOCOLS, user

# In the manner of Qwen3's. The last message's text is the model's cue.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.parameters.required }}\n"
    "{% endfor %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}assistant: "
    "{% if enable_thinking is false %}(no thinking){% endif %}{{ messages[-1].content }}"
)
LONG = "x" * 250
SCRIPTS = {
    "[two]": [
        *(
            "<think>",
            "\nTwo cities.",
            "\n</think>\n\nLet me",
            " look.\n<tool_",
            'call>\n{"name": "weat',
        ),
        *('her", "arguments": {"city"', ': "Paris"}}\n</tool_call>', "\n<tool_call>\n"),
        '{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>',
    ],
    "[sunny]": ["It is ", "sunny."],
    "[long]": [
        "<tool_call>",
        '\n{"name": "weather", "arguments": {"city": "' + LONG,
        "yy",
        'z"}}\n</tool_call>',
    ],
    "[broken]": [
        '<tool_call>\n{"name": "weather", "arguments": {"city": Paris',
        "}}\n</tool_call> oh",
    ],
    "[late]": [
        '<tool_call>{"name": "weather", "arguments": {"city": "' + LONG,
        '" oops}}</tool_call>',
    ],
    "[wrong]": ['So: <tool_call>\n{"name": "weather", "arguments": {', '"town": 1}}\n</tool_call>'],
    "[json]": ["<think>\nHm.", "</think>\n\n", "prose"],
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
UNENFORCEABLE = {"type": "object", "properties": {"a": {"$ref": "other.json"}}, "required": ["a"]}
REFUSED = openai.BadRequestError, anthropic.BadRequestError

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tiny.reciter(
        tmp_path_factory.mktemp("reciter"), SCRIPTS, TEMPLATE, ["<think>", "<tool_call>"]
    )
    with hosting(folder, folder, *SMALL_FLAGS) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@streamed_or_not
def test_a_round_trip_with_reasoning_and_parallel_calls(reciter, protocol, stream):
    first = protocol.ask(reciter, user("[two]"), tools=[WEATHER, CLOCK], stream=stream)
    assert (first.reasoning, first.text, first.ending) == ("Two cities.", "Let me look.", "tools")
    assert first.parsed_calls == [("weather", {"city": "Paris"}), ("weather", {"city": "Rome"})]
    assert len(set(first.call_ids)) == 2

    history = user("[two]") + first.history + protocol.results(first, "[sunny]")
    second = protocol.ask(reciter, history, tools=[WEATHER, CLOCK], stream=stream)
    assert (second.text, second.calls, second.ending) == ("It is sunny.", [], "stop")
    calls = [json.dumps({"name": name, "arguments": value}) for name, value in first.parsed_calls]
    assert reciter.http.post("/detokenize", json={"tokens": second.prompt_ids}).json()[
        "prompt"
    ] == (
        "weather: ['city']\nclock: \nuser: [two]<|end|>"
        "assistant: <think>Two cities.</think>Let me look."
        f"<tool_call>{calls[0]}</tool_call><tool_call>{calls[1]}</tool_call><|end|>"
        "tool: [sunny]<|end|>tool: [sunny]<|end|>assistant: [sunny]"
    )


@streamed_or_not
def test_a_call_cut_off_by_the_token_limit_reports_length(reciter, protocol, stream):
    whole = protocol.ask(reciter, user("[long]"), tools=[WEATHER], stream=stream)
    assert whole.parsed_calls == [("weather", {"city": LONG + "yyz"})]
    cut = protocol.ask(reciter, user("[long]"), tools=[WEATHER], stream=stream, limit=3)
    assert (cut.ending, cut.text, [name for name, _ in cut.calls]) == ("length", "", ["weather"])
    cut = protocol.ask(
        reciter, user("[long]"), tools=[WEATHER], choice="required", stream=stream, limit=1
    )
    assert (cut.ending, cut.text, cut.calls) == ("length", "", [])


@streamed_or_not
@pytest.mark.parametrize("cue", ["[broken]", "[late]"])
def test_a_malformed_call_comes_back_as_text(reciter, protocol, stream, cue):
    if (protocol, stream, cue) == (PROTOCOLS["messages"], True, "[late]"):
        with pytest.raises(anthropic.APIError, match="malformed"):
            protocol.ask(reciter, user(cue), tools=[WEATHER], stream=stream)
        return
    answer = protocol.ask(reciter, user(cue), tools=[WEATHER], stream=stream)
    assert (answer.text, answer.ending) == ("".join(SCRIPTS[cue]), "stop")
    assert not answer.calls or (stream and cue == "[late]")  # a stream cannot take it back


def test_no_call_is_read_or_shown_under_tool_choice_none(reciter, protocol):
    answer = protocol.ask(reciter, user("[wrong]"), tools=[WEATHER], choice="none")
    assert (answer.text, answer.calls) == ("".join(SCRIPTS["[wrong]"]), [])
    assert answer.prompt_ids == protocol.ask(reciter, user("[wrong]")).prompt_ids


def test_strict_tools_hold_under_auto_and_leave_text_free(reciter, protocol):
    assert protocol.ask(reciter, user("[wrong]"), tools=[WEATHER]).parsed_calls == [
        ("weather", {"town": 1})
    ]
    strict = [WEATHER | {"strict": True}]
    answer = protocol.ask(reciter, user("[wrong]"), tools=strict)
    assert (answer.text, answer.parsed_calls) == ("So:", [("weather", {"city": "Paris"})])
    assert protocol.ask(reciter, user("[sunny]"), tools=strict).text == "It is sunny."


def test_parallel_calls_can_be_turned_off(reciter, protocol):
    answer = protocol.ask(reciter, user("[two]"), tools=[WEATHER], parallel=False)
    assert (answer.reasoning, answer.parsed_calls) == (
        "Two cities.",
        [("weather", {"city": "Paris"})],
    )


@streamed_or_not
def test_a_grammar_starts_after_the_reasoning(reciter, protocol, stream):
    answer = protocol.ask(reciter, user("[json]"), schema=CITY, stream=stream)
    assert (answer.reasoning, json.loads(answer.text)) == ("Hm.", {"city": "Paris"})
    answer = protocol.ask(
        reciter, user("[json]"), tools=[WEATHER, CLOCK], choice="clock", stream=stream
    )
    assert (answer.reasoning, answer.parsed_calls) == ("Hm.", [("clock", {})])


def test_a_reply_under_a_schema_may_still_call_tools(reciter, protocol):
    answer = protocol.ask(reciter, user("[long]"), tools=[WEATHER], schema=CITY)
    assert answer.parsed_calls == [("weather", {"city": LONG + "yyz"})]


@streamed_or_not
@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_forced_call_works_on_a_model_that_knows_no_tools(server, protocol, stream, choice):
    options = {"tools": [CLOCK, WEATHER], "stream": stream, "temperature": 2, "seed": 1}
    first = protocol.ask(server, user("hello"), choice=choice, **options)
    ((name, arguments),) = first.parsed_calls
    assert (first.ending, first.text) == ("tools", "")
    assert choice in ("required", name)
    jsonschema.validate(arguments, {"weather": CITY, "clock": {"const": {}}}[name])

    history = user("hello") + first.history + protocol.results(first, "ten")
    second = protocol.ask(server, history, choice="none", limit=3, **options)
    shown = [
        server.http.post("/detokenize", json={"tokens": a.prompt_ids}).json()["prompt"]
        for a in (first, second)
    ]
    assert "Looks it up." in shown[0]
    assert f'"{name}", "arguments": {json.dumps(arguments)}' in shown[1]
    assert "The tool returned: ten" in shown[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [WEATHER], "choice": "clock"}, "tool_choice"),
        ({"tools": [WEATHER, WEATHER], "choice": "required"}, "distinct"),
        (
            {
                "tools": [WEATHER | {"parameters": UNENFORCEABLE, "strict": True}],
                "choice": "required",
            },
            "tools.*weather.*ref.* at #/properties/a",
        ),
    ],
)
def test_tools_that_cannot_work_are_a_400_that_says_why(server, protocol, options, words):
    with pytest.raises(REFUSED, match=words):
        protocol.ask(server, user("hello"), stream=True, **options)


@pytest.mark.parametrize("at_fault", ["tools", "schema"])
def test_a_schema_beside_tools_is_blamed_only_for_its_own_fault(reciter, protocol, at_fault):
    bad = UNENFORCEABLE
    tool = WEATHER | {"strict": True, "parameters": bad if at_fault == "tools" else CITY}
    with pytest.raises(REFUSED, match="ref") as refusal:
        protocol.ask(reciter, user("a"), tools=[tool], schema=CITY if at_fault == "tools" else bad)
    assert ("tools: " in str(refusal.value)) == (at_fault == "tools")
