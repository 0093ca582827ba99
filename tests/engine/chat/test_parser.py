import json
import math
from itertools import pairwise
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sampling.grammar.test_grammar import compiled, texts
from tokenloom.engine.chat import formats
from tokenloom.engine.chat.formats import choose_format
from tokenloom.engine.chat.parser import ReplyFormat, ReplyParser
from tokenloom.engine.chat.tools import Tool, ToolUse

FORMATS = {type(each).__name__: each for each in formats.FORMATS}
HERMES, LLAMA = FORMATS["Hermes"], FORMATS["Llama3Json"]
MISTRAL, MISTRAL_BARE_NAMES = FORMATS["Mistral"], FORMATS["MistralBareNames"]
XML = FORMATS["Qwen3Coder"]
GEMMA, OLMO, GLM = FORMATS["Gemma4"], FORMATS["Olmo3"], FORMATS["Glm47"]
HARMONY, GLM4, KIMI = FORMATS["Harmony"], FORMATS["Glm4"], FORMATS["KimiK2"]
PHI, GRANITE = FORMATS["Phi4Mini"], FORMATS["Granite"]
JSON_FORMATS = {name: form for name, form in FORMATS.items() if form.arguments_style == "json"}
FOR_EACH_FORMAT = settings(max_examples=60)
NAMES = frozenset(["f", "g"])


def parse(chunks, form, thinking="no", max_held_chars=math.inf, cut_off=False, schema=None):
    """(reasoning, text, calls), with the calls that a stream took back left out."""
    expected = ReplyFormat(thinking, form, NAMES, schemas={"f": schema}, channels=form is HARMONY)
    parser = ReplyParser(expected, max_held_chars)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.finish(
        "", cut_off=cut_off
    )
    calls = []
    for kind, text in parts:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        elif kind == "retract":
            calls.pop()
    reasoning, text = ("".join(p.text for p in parts if p.kind == k) for k in ("reasoning", "text"))
    return reasoning, text, calls


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "f[ARGS]",
    "<tool",
    "\n",
    " ",
]
FRAGMENTS += [
    '{"name": "f", "arguments": ',
    '{"name":"g","parameters":',
    '{"a": "}\\""}',
    "{}",
    "hi",
    "<function=f>",
    "<parameter=a>",
    "</parameter>",
    "</function>",
]
FRAGMENTS += [
    *'{}[],;"\\',
    '{"name": "f", "arguments": {"a": 1}}',
    '{"name": "other", "arguments": {}}',
]
soups = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
values = st.recursive(
    st.integers(0, 9) | st.sampled_from(FRAGMENTS),
    lambda inner: st.dictionaries(st.sampled_from("ab"), inner),
)
calls = st.lists(
    st.tuples(
        st.sampled_from("fg"),
        st.dictionaries(st.sampled_from(["name", "a"]), values).map(json.dumps),
    ),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@FOR_EACH_FORMAT
@given(data=st.data())
def test_the_result_does_not_depend_on_the_chunks(form, data):
    written = form.write(data.draw(calls))
    spot = data.draw(st.integers(0, len(written)))
    text = data.draw(
        soups
        | st.builds((written[:spot] + "\0" + written[spot:]).replace, st.just("\0"), soups)
        | st.builds(written[:spot].__add__, soups)
    )
    text = data.draw(st.sampled_from(["", "<think>a</think>\n", form.opener])) + text
    cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(text))))), len(text)]
    options = {
        "thinking": data.draw(st.sampled_from(["no", "optional", "open"])),
        "cut_off": data.draw(st.booleans()),
    }
    whole = parse([text], form, **options)
    for chunks in text, [text[a:b] for a, b in pairwise(cuts)]:
        for max_held_chars in 0, 10, math.inf:
            assert parse(chunks, form, max_held_chars=max_held_chars, **options) == whole
    if not whole[2] and options["thinking"] == "no" and form is not HARMONY:
        assert whole[1] == text
    if not options["cut_off"]:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


@pytest.mark.parametrize("form", JSON_FORMATS.values(), ids=JSON_FORMATS)
@FOR_EACH_FORMAT
@given(made=calls)
def test_calls_that_are_written_are_read_back(form, made):
    assert parse(form.write(made), form, max_held_chars=0) == (
        "",
        "",
        [list(call) for call in made],
    )


@pytest.mark.parametrize(
    ("form", "text", "rest"),
    [
        (
            HERMES,
            'Sure.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
            "Sure.",
        ),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> Done.', "Done."),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', ""),
        (HERMES, '<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>', ""),
        (
            XML,
            "So:\n<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
            "So:",
        ),
        (XML, "<function=f><parameter=a>1</parameter></function></tool_call>", ""),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>", ""),
        (LLAMA, ' {"type": "function", "name": "f", "parameters": {"a": 1}}', ""),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]', ""),
        (MISTRAL, '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}] [1] see', "[1] see"),
        (MISTRAL_BARE_NAMES, '[TOOL_CALLS]f[CALL_ID]abc123xyz[ARGS]{"a": 1}', ""),
        (MISTRAL_BARE_NAMES, 'Sure.[TOOL_CALLS]f[ARGS]{"a": 1}', "Sure."),
        (GEMMA, "So:<|tool_call>call:f{a: 1}<tool_call|>", "So:"),
        (GEMMA, '<|tool_call>:f(<|"|>a<|"|>=1)', ""),
        (OLMO, "<function_calls>\nf(a = 1,)\n</function_calls>", ""),
        (GLM, "<tool_call>f <arg_key>a</arg_key> <arg_value>1</arg_value> </tool_call>", ""),
        (GLM4, 'So.<|assistant|>f \n{"a": 1}', "So."),
        (
            KIMI,
            "<|tool_calls_section_begin|>\n<|tool_call_begin|> f:12 <|tool_call_argument_begin|> "
            '{"a": 1} <|tool_call_end|>\n<|tool_calls_section_end|>',
            "",
        ),
        (FORMATS["DeepSeekV31"], FORMATS["DeepSeekV3"].write([("f", '{"a": 1}')]), ""),
        (GRANITE, '<tool_call> [{"name": "f", "arguments": {"a": 1}}]', ""),
        (PHI, '[{"name": "f", "arguments": {"a": 1}}]', ""),
        (PHI, 'functools[{"name": "f", "arguments": {"a": 1}}]', ""),
        (PHI, '<|tool_call|>{"name": "f", "arguments": {"a": 1}}<|/tool_call|>', ""),
    ],
)
def test_calls_as_models_write_them(form, text, rest):
    assert parse(text, form) == ("", rest, [["f", '{"a": 1}']])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "<tool_call>not json</tool_call>"),
        (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1'),
        (LLAMA, '{"name": "Paris", "population": 2}'),
        (LLAMA, 'Call it as {"name": "f", "parameters": {}}'),
        (MISTRAL, "[TOOL_CALLS][]"),
        (XML, "<tool_call><function=other></function></tool_call>"),
        (XML, "<tool_call><function=f><parameter=a>1</parameter>"),
        (XML, "<tool_call><function=f>so</function></tool_call>"),
        (LLAMA, '{"parameters": {"a": 1e999}, "name": "f"}'),
        (GEMMA, '<|tool_call>call:f{a:<|"|>b}<tool_call|>'),
        (GEMMA, "<|tool_call>call:f{a:" + "[" * 150 + "]" * 150 + "}<tool_call|>"),
        (OLMO, "<function_calls>f(1)</function_calls>"),
        (OLMO, '<function_calls>f(a="\\ud83d, alone")</function_calls>'),
        (GLM, "<tool_call>fg</tool_call>"),
        (GLM4, "f\nis a letter"),
        (PHI, "import functools"),
    ],
)
def test_a_malformed_call_is_text(form, text):
    assert parse(text, form) == ("", text, [])


@given(
    st.dictionaries(
        st.just("a"),
        st.sampled_from([None, True, False]) | st.text(max_size=4) | st.floats(-1e300, 1e300),
    )
)
def test_arguments_stream_whole_wherever_they_are_cut(value):
    text = HERMES.write([("f", arguments := json.dumps(value))])
    assert parse(text, HERMES, max_held_chars=0)[2] == [["f", arguments]]
    head = text.index(arguments, len(HERMES.prefix))
    for end in range(1, len(arguments)):
        assert parse([text[: head + end]], HERMES, cut_off=True)[2] == [["f", arguments[:end]]]


def test_a_cut_escape_outside_a_string_is_no_start_of_arguments():
    text = '<tool_call>{"name": "f", "arguments": {"a": "b"\\u00'
    assert parse([text], HERMES, cut_off=True) == ("", text, [])


class Place(pydantic.BaseModel):
    city: str


class Typed(pydantic.BaseModel):
    text: str
    maybe: str | None
    count: int
    price: float
    flag: bool
    either: int | str
    code: Literal["1", "2"]
    place: Place | None
    tags: list[str]


words = st.lists(
    st.sampled_from([*'1\n "\\é', "true", "{}", "</parameter>x", "</arg_value>x", "</function>"])
).map("".join)


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - JSON_FORMATS.keys()))
@FOR_EACH_FORMAT
@given(
    value=st.builds(
        Typed,
        text=words,
        maybe=st.none() | words,
        price=st.floats(-9, 9),
        either=st.integers() | st.just("a"),
        tags=st.lists(words),
    )
)
def test_values_get_the_types_of_the_schema(name, value):
    form, schema = FORMATS[name], Typed.model_json_schema()
    text = form.write([("f", value.model_dump_json()), ("g", "{}")])
    (_, arguments), second = parse([text], form, schema=schema)[2]
    assert (Typed.model_validate_json(arguments, strict=True), second) == (value, ["g", "{}"])


python_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@given(python_values, st.sampled_from([repr, ascii, json.dumps]))
def test_olmo_may_write_a_value_as_python_or_as_json(value, spell):
    ((_, arguments),) = parse(f"<function_calls>f(a={spell(value)})", OLMO, max_held_chars=0)[2]
    assert json.loads(arguments) == json.loads(json.dumps({"a": value}))


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{city:"Paris, FR",n:2}', {"city": "Paris, FR", "n": 2}),
        ("""{"city":'Paris','n':["a\\n\\""]}""", {"city": "Paris", "n": ['a\n"']}),
        ("""{city:<|"|>"it's"\\n<|"|>}""", {"city": '"it\'s"\\n'}),
    ],
)
def test_gemma_may_write_plain_quotes_and_only_those_have_escapes(written, arguments):
    text = f"<|tool_call>call:f{written}<tool_call|>"
    for chunks in text, [text]:
        assert parse(chunks, GEMMA, max_held_chars=0) == ("", "", [["f", json.dumps(arguments)]])


def test_the_schema_corrects_a_quoted_number_or_a_bare_string():
    text = '<|tool_call>call:f{count:<|"|>2<|"|>,text:12,either:<|"|>3<|"|>,maybe:None}'
    ((_, arguments),) = parse(text, GEMMA, schema=Typed.model_json_schema())[2]
    assert json.loads(arguments) == {"count": 2, "text": "12", "either": "3", "maybe": None}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("<parameter=tags>\n['x']\n</parameter>", {"tags": ["x"]}),
        ("<parameter=place>\n{'city': None}\n</parameter>", {"place": {"city": None}}),
        ('<parameter=place>\n{"city": "a\nb"}\n</parameter>', {"place": {"city": "a\nb"}}),
        ("<parameter=flag>\nTRUE\n</parameter>", {"flag": True}),
        ("<parameter=maybe>\nNone\n</parameter>", {"maybe": None}),
        ("<parameter=count>\nmany\n</parameter>", {"count": "many"}),
        ("<parameter=text>\na\n<parameter=count>\n1\n</parameter>", {"text": "a", "count": 1}),
        ("<parameter=text>\na\n<parameter=k>\n</parameter>", {"text": "a\n<parameter=k>"}),
    ],
)
def test_xml_values_as_models_write_them(written, arguments):
    text = f"<tool_call>\n<function=f>\n{written}\n</function>\n</tool_call>"
    ((_, found),) = parse(text, XML, schema=Typed.model_json_schema())[2]
    assert json.loads(found) == arguments


DIGITS = {"type": "string", "pattern": "^[0-9]{1,3}$"}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"x": {"$defs": {"d": DIGITS}, "$ref": "#/properties/x/$defs/d"}}},
        {"properties": {"y": {"anyOf": [DIGITS]}, "x": {"$ref": "#/properties/y/anyOf/0"}}},
        {"patternProperties": {"^x$": DIGITS}},
        {"properties": {"x": {"enum": ["", None, "1"]}}},
    ],
)
def test_a_forced_xml_call_parses_to_arguments_that_satisfy_the_schema(schema):
    schema = schema | {"required": ["x"]}
    use = ToolUse((Tool("f", None, schema, True),), "required", parallel=False)
    for text in texts(compiled("structural_tag", {"format": XML.reply_grammar(use)}), closing=300):
        ((_, arguments),) = parse([text], XML, schema=schema)[2]
        jsonschema.validate(json.loads(arguments), schema)


def test_an_xml_value_finds_its_type_in_its_propertys_own_definitions():
    schema = {"properties": {"x": {"$defs": {"d": DIGITS}, "$ref": "#/$defs/d"}}}
    assert parse(XML.write([("f", '{"x": "1"}')]), XML, schema=schema)[2] == [["f", '{"x": "1"}']]


def test_a_forced_call_that_is_cut_in_its_opener_leaves_no_text():
    for forced, parts in (True, []), (False, [("text", "<tool_")]):
        parser = ReplyParser(ReplyFormat("no", HERMES, NAMES, enforced=True, forced=forced))
        assert parser.finish("<tool_", cut_off=True) == parts


def test_an_xml_call_streams_and_may_be_cut_anywhere():
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "boolean"}}}
    text = XML.write([("f", '{"a": "one\\ntwo", "b": "True"}')])
    whole = '{"a": "one\\ntwo", "b": true}'
    assert parse(text, XML, max_held_chars=0, schema=schema) == ("", "", [["f", whole]])
    for end in range(text.index("f>") + 2, text.index("</tool_call>")):
        _, rest, ((_, arguments),) = parse([text[:end]], XML, cut_off=True, schema=schema)
        assert not rest
        assert whole.startswith(arguments)
    parser = ReplyParser(ReplyFormat("no", XML, NAMES, schemas={"f": schema}), 0)
    assert parser.feed(text[: text.index("wo")])[-1] == ("arguments", whole[: whole.index("wo")])


def test_long_arguments_are_sent_before_the_call_ends():
    parser = ReplyParser(ReplyFormat("no", HERMES, NAMES), max_held_chars=10)
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a": "') == []
    assert [part.kind for part in parser.feed("long enough")] == ["call", "arguments", "arguments"]
    assert parser.feed("more") == [("arguments", "more")]


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("optional", "<think>\na b\n</think>\n\n c", ("a b", " c")),
        ("optional", " c <think>a</think>", ("", " c <think>a</think>")),
        ("open", "a</think>c</think>", ("a", "c</think>")),
        ("open", "a </thi", ("a </thi", "")),
        ("no", "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_reasoning(thinking, text, expected):
    assert parse(text, None, thinking)[:2] == expected


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_every_text_of_a_formats_grammar_parses_as_valid_calls(form):
    tools = tuple(Tool(name, None, {"required": [name], "maxProperties": 1}, True) for name in "fg")
    for mode in "required", "auto":
        grammar = compiled("structural_tag", {"format": form.reply_grammar(ToolUse(tools, mode))})
        for text in texts(grammar, 8, closing=300):
            _, rest, found = parse([text], form)
            assert mode == "auto" or (found and not rest)
            assert all(list(json.loads(arguments)) == [name] for name, arguments in found)


TEMPLATES = [
    ("within <tool_call></tool_call> tags", HERMES),
    ('Respond in the format {"name": function name, "parameters": dictionary', LLAMA),
    ("[TOOL_CALLS] [", MISTRAL),
    ("[TOOL_CALLS]{{ name }}[ARGS]", MISTRAL_BARE_NAMES),
    ("<tool_call><function=f><parameter=", XML),
    ("<tool_call>f<arg_key>k</arg_key>\n<arg_value>", FORMATS["Glm45"]),
    ("<tool_call>f<arg_key>k</arg_key><arg_value>", GLM),
    ("<|assistant|>{{ metadata }}<|observation|>", GLM4),
    ("<|tool_call>call:", GEMMA),
    ("<|start|>assistant<|channel|>final<|message|>", HARMONY),
    ("<\uff5ctool\u2581calls\u2581begin\uff5c>", FORMATS["DeepSeekV31"]),
    ("<\uff5ctool\u2581calls\u2581begin\uff5c>```json", FORMATS["DeepSeekV3"]),
    ("<|tool_calls_section_begin|>", KIMI),
    ("<|start_of_role|> <|tool_call|>", GRANITE),
    ("<|tool|>{{ tools }}<|/tool|>", PHI),
    ("<|assistant|> functools[", FORMATS["Phi4MiniFunctools"]),
    ("<functions> <function_calls>", OLMO),
    ("<|im_start|>", None),
]


def test_every_format_has_a_template_that_selects_it():
    assert {expected for _, expected in TEMPLATES} - {None} == set(FORMATS.values())


@pytest.mark.parametrize(("template", "expected"), TEMPLATES)
def test_the_format_comes_from_the_template_unless_it_is_named(template, expected):
    assert choose_format("auto", template) is expected
    assert choose_format("hermes", template) is HERMES
    assert expected is None or choose_format(expected.name, "").name == expected.name
