"""Schemas as libraries really write them, and what comes of the types behind them."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Network
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import Field

pytest.importorskip("xgrammar")

from tests.sampling.grammar.walks import accepts, compiled, texts
from tests.schemas import Colour
from tokenloom.sampling.constraints import GrammarError
from tokenloom.sampling.grammar.json_schema.document import Document

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
Size = enum.IntEnum("Size", ["SMALL", "LARGE"])
# Each type, with a value that a model must be able to write.
IN_PYDANTICS_SCHEMA = [
    (set[str], ["b", "a"]),
    (frozenset[Colour], ["green", "red"]),
    (set[tuple[int, bool]], [[1, True], [1, False]]),
    (dict[Colour, int], {"green": 1, "red": 2}),
    (dict[Literal["a", "b"], bool], {"b": True}),
    (dict[uuid.UUID, int], {"9c5b94b1-35ad-49bb-b118-8e8fc24abf80": 1}),
    (dict[datetime.date, int], {"2024-02-29": 1}),
    (dict[Annotated[str, Field(pattern="^a+$")], int], {"aa": 1}),
    (Annotated[float, Field(multiple_of=0.01)], -1234567.07),
    (Annotated[str, Field(pattern=r"^\p{Lu}\p{Ll}+$", max_length=50)], "Émile"),
    (Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], "4.5"),
    (Annotated[Decimal, Field(gt=0)] | None, "4.50"),
    (Annotated[str, Field(pattern="^$")], ""),
    (pydantic.IPvAnyAddress, "2001:db8::1"),
    (pydantic.IPvAnyInterface, "192.0.2.7/24"),
    (IPv4Network, "172.16.0.0/12"),
    (pydantic.Base64Bytes, "aGk="),
    (Fraction, "-1/3"),
    pytest.param(pydantic.IPvAnyNetwork, "fe80::/10", marks=pytest.mark.slow),
    pytest.param(ZoneInfo, "UTC", marks=pytest.mark.slow),
]
ONLY_IN_THE_CLASS = [
    (dict[int, str], {"-12": "a", "3": "b"}),
    (dict[pydantic.PositiveInt, str], {"7": "a"}),
    (dict[float, int], {"1.5": 1}),
    (dict[bool, int], {"true": 1}),
    (dict[Size, int], {"2": 1, "1": 1}),
    (dict[Decimal, int], {"0.5": 1}),
    (Decimal, "-12.50"),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2, ge=0)], "123.45"),
    (Annotated[Decimal, Field(max_digits=3)], 1.25),
    (pydantic.NaiveDatetime, "2024-02-29T12:00:00"),
]


def assert_round_trip(model, constraint, example):
    grammar = compiled("json", constraint)
    assert accepts(grammar, json.dumps({"x": example}, ensure_ascii=False))
    found = texts(grammar, 12)
    assert len(found) > 6
    for text in found:
        model.model_validate_json(text)


@pytest.mark.parametrize(("kind", "example"), IN_PYDANTICS_SCHEMA, ids=lambda v: ascii(v)[:40])
def test_every_text_for_pydantics_schema_parses_back(kind, example):
    model = pydantic.create_model("Model", x=kind)
    assert_round_trip(model, model.model_json_schema(), example)


@pytest.mark.parametrize(("kind", "example"), ONLY_IN_THE_CLASS, ids=lambda v: ascii(v)[:40])
def test_a_class_also_gives_the_limits_that_its_schema_lacks(kind, example):
    model = pydantic.create_model("Model", x=kind)
    assert_round_trip(model, model, example)


@pytest.mark.parametrize("limit", [1, 8, 9, 32, 33, 34, 200, 256, 1000])
@pytest.mark.parametrize("minimum", ["none", "one", "near"])
def test_an_escape_counts_as_one_character_at_every_bound(limit, minimum):
    low = {"none": 0, "one": 1, "near": max(limit - 40, 0)}[minimum]
    grammar = compiled("json", {"minLength": low, "maxLength": limit})
    for length in {max(low - 1, 0), low, limit, limit + 1}:
        text = ('a"\né\\😀\x01' * 200)[:length]
        assert accepts(grammar, json.dumps(text)) == (low <= length <= limit)


def test_a_string_beside_a_number_stays_free_unless_they_are_a_decimal():
    union = {"anyOf": [{"type": "number"}, {"type": "string"}]}
    limited = {"anyOf": [{"type": "number", "minimum": 0}, {"type": "string"}]}
    schemas = union, DRAFT_7 | limited, limited
    assert [accepts(compiled("json", each), '"$4"') for each in schemas] == [True, True, False]


def test_an_escape_is_not_taken_for_another_character_by_a_second_branch():
    grammar = compiled("json", {"anyOf": [{"maxLength": 40}, {"pattern": "^[^\n]*$"}]})
    assert accepts(grammar, json.dumps("\n" + "a" * 39))
    assert not accepts(grammar, json.dumps("\n" + "a" * 40))


INNER = {"$defs": {"n": {"type": "null"}}, "items": {"$ref": "#/$defs/n"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "nullable": True}, ["a", None], [1]),
        ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        ({"allOf": [{"type": "integer"}], "nullable": True}, [1, None], ["a"]),
        ({"type": "string", "nullable": False}, ["a"], [None]),
        ({"properties": {"nullable": {"const": None}}}, [{"nullable": None}], [{"nullable": 1}]),
        ({"type": "object", "properties": None, "required": None, "enum": None}, [{}], [1]),
        ({"properties": {"a": {"type": "null", "required": True}}}, [{"a": None}], [{}]),
        ({"required": ["a", "a"], "title": 5, "examples": "a"}, [{"a": 1}], [{}]),
        ({"properties": {"a": INNER}}, [{"a": [None]}], [{"a": [1]}]),
        ({"properties": {"a": INNER | {"$id": "a.json"}}}, [{"a": [None]}], [{"a": [1]}]),
        ({"$ref": "#n", "$defs": {"a": {"$anchor": "n", "type": "null"}}}, [None], [1]),
        ({"minimum": 0, "exclusiveMinimum": True, "exclusiveMaximum": False}, [0.5], [0]),
        (DRAFT_7 | {"minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
        ({"items": [{"const": 1}], "additionalItems": {"const": 2}}, [[1, 2]], [[1, 1]]),
        (DRAFT_7 | {"multipleOf": 0.01}, [0.07, 19.99, 5], [0.075]),
        ({"multipleOf": 100_000}, [0, 2_300_000], [50_000]),
        ({"multipleOf": 7.25}, [21.75, -14.5, 29], [21.5, 7]),
        ({"multipleOf": 1e-8, "type": "integer"}, [3], [0.5]),
        ({"multipleOf": 3.14159, "minimum": 0, "maximum": 100}, [6.28318], [6.28]),
        ({"multipleOf": 0.05, "minimum": 0}, [0.15, 1.1], [0.16, -0.05]),
        ({"pattern": "^[^<>]{1,100}$"}, ['a "b"\n'], ["<", "a" * 101]),
        ({"pattern": "^a.{0,400}b$"}, ['a"b'], ["a\nb", "a" * 402 + "b"]),
        ({"pattern": "^(.{1,200},?){1,2}$"}, ["a" * 250], ["a" * 403]),
        ({"pattern": r"^\p{Lu}\p{L}{1,99}$"}, ["A" * 100], ["A", "A" * 101]),
        ({"dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        (
            {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
            [{"a": 1}],
            [{"a": 1, "b": 1}],
        ),
        (
            {"type": "array", "unevaluatedItems": {"const": 1}}
            | {"dependentSchemas": {"a": {"items": {"const": 2}}}},
            [[1]],
            [[2]],
        ),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_the_grammar_and_the_last_check_read_a_loose_spelling_alike(schema, good, bad):
    grammar, document = compiled("json", schema), Document(schema)
    assert [value for value in good + bad if accepts(grammar, json.dumps(value))] == good
    assert [value for value in good + bad if document.failed_keyword(value) is None] == good


def test_times_under_draft_7_are_those_that_zod_3_parses():
    moments = compiled("json", DRAFT_7 | {"format": "date-time"})
    assert all(text.endswith('Z"') for text in texts(moments))
    assert accepts(compiled("json", DRAFT_7 | {"format": "time"}), '"12:30:00"')


@pytest.mark.parametrize("draft", [{}, DRAFT_7])
def test_every_malformed_keyword_is_served_or_refused_by_its_path(draft):
    keywords = """type enum const allOf anyOf oneOf not if items prefixItems additionalItems
        properties patternProperties additionalProperties propertyNames required dependencies
        dependentRequired dependentSchemas unevaluatedItems minLength maxItems minProperties minimum
        exclusiveMaximum multipleOf uniqueItems nullable pattern format $ref $id $anchor $defs
        $schema contentSchema"""
    values = [None, True, -1, 1.5, "(", [], [[]], ["a"], [None], {}, {"a": []}, {"a": [1]}]
    refused = 0
    for inner in [{keyword: value} for keyword in keywords.split() for value in values]:
        try:
            Document(draft | {"properties": {"p": inner}}).failed_keyword({"p": {"a": ["b"]}})
        except GrammarError as error:
            assert "#/properties/p" in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("schema", ["[]", "[{}]", "1", "null", '"string"'])
def test_what_is_not_a_schema_at_all_is_refused_in_plain_words(schema):
    with pytest.raises(GrammarError, match=r"at #: it must be a schema \(an object or a boolean\)"):
        compiled("json", schema)
