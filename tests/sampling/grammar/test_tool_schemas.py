"""The schemas of tool calls: best effort for tools that are not strict, and Qwen3-Coder's XML."""

import json
import random
import re

import pytest

pytest.importorskip("xgrammar")

from tests.sampling.grammar.walks import PIECES, accepts, compiled, texts
from tests.schemas import random_schema, validator
from tokenloom.sampling.constraints import GrammarError, ReplyStructure
from tokenloom.sampling.grammar.compiler import GrammarCompiler
from tokenloom.sampling.grammar.worker import Jobs


def element(schema, **options):
    return {"type": "json_schema", "json_schema": schema, **options}


def grammar_of(schema, **options):
    return compiled("structural_tag", {"format": element(schema, **options)})


def arguments(inner):
    properties = {"p": inner, "n": {"type": "integer"}}
    return {"type": "object", "properties": properties, "required": ["p", "n"]}


@pytest.mark.parametrize(
    ("inner", "dropped", "good", "bad"),
    [
        ({"items": {"type": "null"}, "uniqueItems": True}, [], [None], [None, None]),
        ({"type": "string", "pattern": r"(a)\1", "maxLength": 2}, [".pattern"], "b", "aaa"),
        ({"type": "string", "pattern": "("}, [".pattern"], "b", 1),
        ({"type": "integer", "not": {"const": 1}, "minimum": 0}, [".not"], 1, -1),
        ({"type": "array", "contains": {"const": 1}, "maxItems": 1}, [".contains"], [2], [1, 1]),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, [".oneOf"], 1, "a"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, [".minimum", ".maximum"], 5, "a"),
        (
            {"required": ["a"], "additionalProperties": False},
            [".additionalProperties"],
            {"a": 1},
            {},
        ),
        ({"type": "string", "enum": []}, [".enum"], "a", 1),
        ({"type": "text", "maxLength": 1}, [".type"], "a", "aa"),
        ({"type": "array", "items": "string"}, [".items"], [1], 1),
        ({"type": "null", "$ref": "#/$defs/gone"}, [".$ref"], None, 1),
        ({"type": "null", "$ref": "#/properties/p"}, [".$ref"], None, 1),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_best_effort_drops_and_names_only_what_cannot_be_enforced(inner, dropped, good, bad):
    grammar = grammar_of(arguments(inner), best_effort="f")
    assert grammar.source.unenforced == tuple(f"f.properties.p{end}" for end in dropped)
    assert accepts(grammar, json.dumps({"p": good, "n": 1}))
    assert not accepts(grammar, json.dumps({"p": bad, "n": 1}))
    assert not accepts(grammar, json.dumps({"p": good, "n": "1"}))
    if dropped:
        with pytest.raises(GrammarError, match="#/properties/p"):
            grammar_of(arguments(inner))


@pytest.mark.parametrize("schema", [[], None, False, "object"])
def test_best_effort_falls_back_to_any_object(schema):
    grammar = grammar_of(schema, best_effort="f")
    assert grammar.source.unenforced == ("f",)
    assert [accepts(grammar, text) for text in ('{"a": 1}', "1")] == [True, False]


@pytest.mark.parametrize("style", ["json", "qwen_xml", "gemma", "python"])
def test_best_effort_never_fails_and_is_silent_only_when_it_enforces_everything(style):
    silent = 0
    for seed in range(120):
        schema = arguments(random_schema(random.Random(seed)))
        grammar = grammar_of(schema, best_effort="f", style=style)
        if style == "json" and not grammar.source.unenforced:
            for text in texts(grammar, 2, seed):
                validator(schema).validate(json.loads(text))
        silent += not grammar.source.unenforced
    assert 50 < silent < 120


def test_calls_beside_a_constraint_are_best_effort_too_and_reasoning_has_its_own_tags():
    calls = json.dumps(element(arguments({"not": {"const": 1}}), best_effort="f"))
    structure = ReplyStructure("optional", calls, '{"p"', ("[THINK]", "[/THINK]"))
    jobs = Jobs(PIECES)
    source = jobs.translate("regex", "yes", structure)
    assert source.unenforced == ("f.properties.p.not",)
    assert accepts(compiled("structural_tag", source.text), "[THINK]so[/THINK]yes")
    jobs.validate("regex", "yes", structure, "[THINK]so[/THINK]yes")
    with pytest.raises(GrammarError):
        jobs.validate("regex", "yes", structure, "<think>so</think>yes")


@pytest.mark.slow
def test_best_effort_survives_a_schema_that_outlasts_the_compiler(monkeypatch):
    monkeypatch.setattr("tokenloom.sampling.grammar.compiler.COMPILE_SECONDS", 1.5)
    slow = [{"pattern": f"a.{{{20 + n}}}$", "minLength": 40} for n in range(100)]
    tags = json.dumps({"format": element(arguments({"prefixItems": slow}), best_effort="f")})
    compiler = GrammarCompiler(lambda: PIECES)
    try:
        grammar = compiler.compile({"structural_tag": tags}, ReplyStructure()).result(120)
    finally:
        compiler.close()
    assert grammar.source.unenforced == ("f",)


def xml(**values):
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())


@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        ({"type": "string"}, ["", 'a "b"\n\\ <c>\n', "12"], ["a</parameter>b"]),
        ({"enum": ['a"', 1]}, ['a"', "1"], [r'"a\""', "2"]),
        ({"minLength": 2, "maxLength": 3}, ["a\n", "語語語"], ["a", "abcd", "abc\n"]),
        ({"maxLength": 50}, ["a" * 50, "a\n" * 25], ["a" * 51, "a" * 50 + "\n"]),
        ({"pattern": r"^\d+$"}, ["12"], ["12\n", '"12"']),
        ({"type": ["string", "integer"], "minimum": 3}, ["a", "3", "2 a", "null"], ["2", " 2"]),
        ({"type": "string", "nullable": True}, ["a", "null"], ["</parameter>"]),
        ({"type": "boolean"}, ["true"], ["True"]),
        ({"items": {"type": "string"}, "uniqueItems": True}, ['["a", "b"]'], ['["a", "a"]', "a"]),
        ({"items": {"type": "string"}}, ['["<a>"]'], ['["</parameter>"]']),
        ({}, ["a", '{"a": 1}', "[1"], ["</parameter>"]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_xml_values_are_raw_strings_or_json(inner, good, bad):
    grammar = grammar_of(arguments(inner), style="qwen_xml")
    assert [text for text in good + bad if accepts(grammar, xml(p=text, n=1))] == good


def test_gemma_values_have_sorted_bare_keys_and_raw_strings():
    grammar = grammar_of(arguments({"items": {"maxLength": 6}}), style="gemma")
    good = ['{n:1,p:[<|"|>a"\\\n<|"|>,<|"|><|"|>]}', "{n:1,p:[]}"]
    bad = ["{p:[],n:1}", '{"n":1,"p":[]}', '{n:1,p:["a"]}', '{n:1,p:[<|"|>a<|"|><|"|>]}']
    assert [text for text in good + bad if accepts(grammar, text)] == good
    with pytest.raises(GrammarError, match="uniqueItems"):
        grammar_of(arguments({"uniqueItems": True}), style="gemma")


def test_xml_members_follow_the_schema_through_references():
    parts = [{"$ref": "#/$defs/a"}, {"properties": {"z": {"type": "null"}}}]
    schema = {"allOf": parts, "$defs": {"a": arguments({"maxLength": 40})}}
    grammar = grammar_of(schema, style="qwen_xml")
    assert accepts(grammar, xml(p="a", n=1, z="null"))
    assert not any(accepts(grammar, text) for text in ("", xml(n=1), xml(n=1, p="a")))
    for text in texts(grammar, closing=1e-3):
        found = dict(re.findall(r"(?s)<parameter=(\w)>\n(.*?)\n</parameter>\n", text))
        assert xml(**found) == text
        validator(schema).validate({k: v if k == "p" else json.loads(v) for k, v in found.items()})
    anything = grammar_of({"type": "object"}, style="qwen_xml")
    assert accepts(anything, "")
    assert accepts(anything, xml(a="b", c="[1]"))
