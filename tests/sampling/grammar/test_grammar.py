"""The grammars that we write, walked at random through xgrammar and judged by other libraries."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("xgrammar")

import jsonschema
from openai import pydantic_function_tool

from tests.sampling.grammar.walks import accepts, compiled, texts
from tests.schemas import Formats, Kitchen, Tree, random_schema, validator
from tokenloom.sampling import InvalidRequestError, SamplingParams
from tokenloom.sampling.constraints import GrammarError


def test_every_text_of_a_random_schemas_grammar_validates():
    accepted = finished = 0
    for seed in range(240):
        schema = random_schema(random.Random(seed))
        try:
            grammar = compiled("json", schema)
        except GrammarError:
            continue
        accepted += 1
        for text in texts(grammar, 8, seed):
            validator(schema).validate(json.loads(text))
            finished += 1
    assert accepted > 120
    assert finished > 7 * accepted


@pytest.mark.parametrize("model", [Kitchen, Formats, Tree])
@pytest.mark.parametrize("strict", [False, True])
def test_every_text_for_a_pydantic_model_parses(model, strict):
    schema = pydantic_function_tool(model)["function"]["parameters"] if strict else model
    found = texts(compiled("json", schema), 40)
    assert len(found) > 20
    for text in found:
        model.model_validate_json(text)


@pytest.mark.parametrize("indent", [None, 2])
def test_what_pydantic_writes_is_permitted(indent):
    tree = {"label": "root", "children": [{"label": "語 😀"}]}
    kitchen = Kitchen(
        **{"pet": {"kind": "dog", "weight": 0.25}, "tree": tree, "counts": {"red": 12}},
        **{"pair": (-3, True), "code": "AB-12345", "even": 1000, "anything": {"a": ['"\n', 1e-7]}},
        other="extra",
    )
    formats = Formats(
        **{"url": "https://example.com:8080/a/b?c=%20#d", "day": "2024-02-29", "span": 90},
        **{"moment": "2026-12-31T23:59:59.5+01:00", "time": "00:00:00Z", "price": "-12.50"},
        **dict.fromkeys(["key", "key4"], "9c5b94b1-35ad-49bb-b118-8e8fc24abf80"),
        **{"v4": "192.0.2.255", "v6": "2001:db8::1"},
    )
    for value in kitchen, formats:
        assert accepts(compiled("json", type(value)), value.model_dump_json(indent=indent))


amounts = st.integers(-2000, 2000) | st.integers(-20_000, 20_000).map(lambda n: n / 1000)


@given(
    st.sampled_from(["integer", "number"]),
    st.dictionaries(
        st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        amounts,
        max_size=2,
    ),
    st.sampled_from([{}, {}, {"multipleOf": 3}, {"multipleOf": 0.25}, {"multipleOf": 0.03}]),
    st.lists(amounts, max_size=10),
)
def test_numbers_are_permitted_exactly_when_they_are_valid(kind, bounds, step, probes):
    schema = {"type": kind, **bounds, **step}
    try:
        grammar = compiled("json", schema)
    except GrammarError:
        grammar = compiled("choice", ["nothing"])
    for value in [0, *probes, *(b + d for b in bounds.values() for d in (-1, -0.001, 0, 0.001, 1))]:
        text = f"{value:.3f}".rstrip("0").rstrip(".").replace("-0", "-0" if value <= -5e-4 else "0")
        assert accepts(grammar, text) == validator(schema).is_valid(json.loads(text))


atoms = st.sampled_from(["a", "b", ".", "[^a]", r"\d", r"\W", "[a-c1]", "(?i:B)", "", "é"])
regexes = st.recursive(
    atoms,
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["*", "+?", "?", "{2}", "{1,3}"]))
    ),
    max_leaves=6,
)
anchored_regexes = st.builds(
    "{}{}{}{}{}".format,
    st.sampled_from(["", "^", "(^|a)"])
    | regexes.map("(?={})".format)
    | regexes.map("^(?!{}$)".format),
    regexes,
    st.sampled_from(["", "", r"\b", r"(\b|1)", r"(?!a\b)"]),
    regexes,
    st.sampled_from(["", "$", "($|b)", r"\b"]),
)


@given(anchored_regexes, st.lists(st.text("abB1 ", max_size=4), min_size=20, max_size=20))
def test_a_regex_permits_exactly_what_python_matches(regex, probes):
    try:
        grammar = compiled("regex", regex)
    except GrammarError:
        grammar = compiled("choice", ["nothing"])
    else:
        assert all(re.fullmatch(regex, text) for text in texts(grammar, 3, closing=300))
    for probe in probes:
        assert accepts(grammar, probe) == bool(re.fullmatch(regex, probe))


@pytest.mark.parametrize("regex", [r"(a|b)*a(a|b){12}", r".{20,300}", r"(\d{1,3}-){90}x", r"\S+"])
def test_a_regex_too_large_for_an_automaton_still_holds(regex):
    found = texts(compiled("regex", regex))
    assert found
    assert all(re.fullmatch(regex, text) for text in found)


@pytest.mark.parametrize(
    "schema",
    [
        {"maxLength": 12},
        {"maxLength": 260},
        {"minLength": 2, "maxLength": 260},
        {"pattern": "^[ab]+(,[ab]{3})*$", "maxLength": 40},
        {"pattern": "^a+b+$", "minLength": 5, "maxLength": 300},
        {"format": "uri", "maxLength": 60},
        {"format": "email", "maxLength": 40},
        {"anyOf": [{"pattern": "^[ab]*$", "maxLength": 90}, {"pattern": "^.*$", "maxLength": 40}]},
    ],
    ids=str,
)
def test_a_string_that_never_wants_to_end_keeps_to_its_length(schema):
    found = texts(compiled("json", {"items": schema, "minItems": 2, "maxItems": 2}), closing=1e-6)
    assert len(found) == 20
    for text in found:
        jsonschema.validate(json.loads(text), {"items": schema})


@pytest.mark.parametrize(
    ("schema", "permitted", "not_permitted"),
    [
        ({"minimum": 3}, ["3", "4.5"], ["2", '"a"']),
        ({"required": ["a"]}, ['{"a": [1]}', '{"a":1,"b":2}'], ["{}", '{"b": 1}']),
        ({"maxLength": 300}, [r'"a\n\"b\""'], ['"a\tb"']),
        ({"pattern": "^ab"}, ['"ab"', '"abc d"'], ['"cab"']),
        ({"pattern": r"\S"}, ['"a b "'], ['" "']),
        ({"minLength": 10}, [r'"\"quoted\"\nand more"'], ['"too short"']),
        ({"multipleOf": 2.5}, ["-2.5", "5", "17.5"], ["3.5", "2"]),
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ['"12:30"'], ['"12"']),
        ({"format": "uri"}, ['"https://3M.com?q=1"', '"http://www.163.com#a"'], ['"http://a.1"']),
        ({"type": "object", "properties": {}}, ['{"a": 1}'], ["1"]),
        ({"pattern": "a", "minLength": 3}, ['"bab"'], ['"a"', '"bbb"']),
        ({"allOf": [{"type": "integer"}, {"minimum": 3}]}, ["3"], ["2", "3.5"]),
        ({"enum": [1, "a", 2**70], "not": {"type": "string"}}, ["1", str(2**70)], ['"a"']),
        ({"multipleOf": 0.1, "minimum": 0, "maximum": 1}, ["0.2", "0.3", "1"], ["0.25"]),
        ({"type": "string"}, [r'"\u00e9\ud83d\ude00\/"'], [r'"\ud83d"']),
        (
            {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a": 1}', '{"b": 1}'],
            ["{}", '{"a": 1, "b": 1}'],
        ),
        (
            {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}},
            ['{"a": null, "ab": 1}'],
            ['{"a": 1}', r'{"\u0061": 1}'],
        ),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}]},
            ["[1]"],
            ["[2]"],
        ),
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                "minimum": 1,
                "exclusiveMinimum": True,
            },
            ["1.5"],
            ["1"],
        ),
    ],
    ids=str,
)
def test_keywords_that_xgrammar_alone_passes_over_hold(schema, permitted, not_permitted):
    grammar = compiled("json", schema)
    assert [text for text in permitted + not_permitted if accepts(grammar, text)] == permitted


@pytest.mark.parametrize(
    ("inner", "named"),
    [
        ({"uniqueItems": True, "items": {"enum": [1, 2]}, "minItems": 3}, "uniqueItems"),
        ({"contains": {"const": 1}}, "contains"),
        ({"not": {"type": "null"}}, "not"),
        ({"if": {"type": "null"}, "then": False}, "if"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"multipleOf": 0.123456789}, "multipleOf"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"pattern": "("}, "pattern"),
        ({"enum": []}, "enum"),
        ({"minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "urn:example:schema"}, "$ref"),
        ({"$defs": {"unused": {"$ref": "other.json#/a"}}}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "#/properties/p"}, "$ref"),
        ({"type": "text"}, "type"),
        ("string", "not valid"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_by_keyword_and_path(inner, named):
    with pytest.raises(GrammarError) as refusal:
        compiled("json", {"properties": {"p": inner}, "required": ["p"]})
    assert named in str(refusal.value)
    assert "#/properties/p" in str(refusal.value)


@pytest.mark.parametrize("schema", [{"pattern": "("}, {"patternProperties": {"(": {}}}], ids=str)
def test_a_pattern_that_cannot_be_parsed_is_refused_with_the_dialects_named(schema):
    with pytest.raises(GrammarError, match="JavaScript's or Python's dialect: missing"):
        compiled("json", schema)


def test_schemas_and_regexes_inside_structural_tags_hold():
    content = {"type": "json_schema", "json_schema": {"required": ["a"], "maxProperties": 1}}
    tag = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
    elements = [tag, {"type": "regex", "pattern": r"\W\d"}]
    for text in texts(
        compiled("structural_tag", {"format": {"type": "sequence", "elements": elements}})
    ):
        assert list(json.loads(re.fullmatch(r"(?s)<f>(.*)</f>\W\d", text)[1])) == ["a"]
    older = {
        "structures": [{"begin": "<f>", "schema": {"minimum": 3}, "end": "</f>"}],
        "triggers": ["<f"],
    }
    grammar = compiled("structural_tag", older)
    assert [accepts(grammar, f"so <f>{number}</f>.") for number in (2, 3)] == [False, True]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": nested(70)},
        {"json": "[" * 100_000},
        {"json": {"description": "a" * 300_000}},
        {"json": "{"},
        {"json": {"const": float("nan")}},
        {"json": '{"const": "\\ud83d"}'},
        {"regex": "a" * 8001},
        {"grammar": "a" * 300_000},
        {"choice": []},
        {"regex": False},
        {"grammar": 'root ::= "a"\0 "b"'},
        {"choice": "abc"},
        {"regex": "a", "choice": ["a"]},
        {"regex": "a", "whitespace_pattern": " "},
    ],
    ids=lambda constraint: str(constraint)[:30],
)
def test_a_malformed_or_oversized_constraint_is_refused_without_compiling(constraint):
    with pytest.raises(InvalidRequestError, match="structured_outputs"):
        SamplingParams(structured_outputs=constraint)
