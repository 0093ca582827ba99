"""Sets and dicts: nothing repeats, and a model that tries to repeat never meets a dead end."""

import json
import random

import jsonschema
import pytest

pytest.importorskip("xgrammar")

from tests.sampling.grammar.walks import END, PARAMS, PIECES, accepts, compiled, permitted, texts
from tokenloom.sampling import InvalidRequestError
from tokenloom.sampling.grammar.distinct import CAPTURE
from tokenloom.sampling.grammar.matcher import GrammarMatcher

COLOURS = {"enum": ["red", "re", "green", 'a"', "語", "誤"]}
PAIR = {"properties": {"a": {"type": "boolean"}, "b": {"enum": [1, None]}}, "required": ["a"]}
ITEMS = [
    COLOURS,
    PAIR,
    {},
    {"type": "string"},
    {"type": "integer"},
    {"type": "number"},
    {"type": ["boolean", "null"]},
    {"type": "integer", "minimum": -1, "maximum": 11},
    {"multipleOf": 0.25, "minimum": 0, "maximum": 1.5},
    {"pattern": "^[ab]{0,2}$"},
    {"format": "date"},
    {"maxLength": 40},
    {"enum": ["a", 1, [1], {"a": 1}, True]},
    {"items": {"type": "boolean"}, "uniqueItems": True},
]


def no_repeated_keys(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def stubborn(grammar, seed):
    """Writes as a small model does: it has fixed tastes, and would go on for ever with one item."""
    rng = random.Random(seed)
    order = rng.sample(range(END), END)
    order.sort(key=lambda t: (b'"' not in PIECES[t] and b"," not in PIECES[t], b"]" in PIECES[t]))
    order.sort(key=lambda t: PIECES[t].isspace() or PIECES[t] in (b"]", b'"]', b"0]"))
    matcher, text = GrammarMatcher(grammar, PARAMS), b""
    for step in range(600):
        allowed = set(permitted(matcher).tolist())
        closing = [*b']}"'] if step > 80 else []
        if (token := next(t for t in [END, *closing, *order] if t in allowed)) == END:
            return text.decode()
        matcher.advance(token)
        text += PIECES[token]
    return None


@pytest.mark.parametrize("items", ITEMS, ids=str)
def test_a_set_never_repeats_an_item(items):
    schema = {"type": "array", "items": items, "uniqueItems": True, "minItems": 2}
    grammar = compiled("json", schema)
    found = texts(grammar, 6) + [text for seed in range(3) if (text := stubborn(grammar, seed))]
    assert len(found) > 3
    for text in found:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("keys", [COLOURS, {"pattern": "^[12]$"}, {"format": "date"}, {}], ids=str)
@pytest.mark.parametrize("values", [{"type": "string"}, {"type": "integer"}], ids=str)
def test_a_dict_never_repeats_a_key(keys, values):
    schema = {"propertyNames": keys, "additionalProperties": values, "minProperties": 2}
    schema["minProperties"] -= "pattern" in keys  # keys of a pattern are not counted in advance
    grammar = compiled("json", schema)
    found = texts(grammar, 6) + [text for seed in range(3) if (text := stubborn(grammar, seed))]
    assert len(found) > 3
    for text in found:
        jsonschema.validate(json.loads(text, object_pairs_hook=no_repeated_keys), schema)


@pytest.mark.parametrize(
    "text",
    [
        *('["a", "ab", "", "b"]', '["a","a"]', '["a", "b",\n "a"]', r'["a", "\u0061"]'),
        *("[1, 10, 1.5, true]", "[1, 1.0]", "[0, -0]", "[0.5, 0.50]", "[1 , 1 ]", "[0, false]"),
        *("[[1, 1], [1]]", "[[1], [ 1 ]]", '["[1", "[1,"]', "[null, null]", "[{}, [], {}]"),
        *('[{"a": 1, "b": 2}, {"b": 2, "a": 1}]', '[{"a": 1}, {"a": 2}]'),
    ],
)
def test_a_set_permits_exactly_what_is_valid(text):
    schema = {"type": "array", "uniqueItems": True}
    expected = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    assert accepts(compiled("json", schema), text) == expected


def test_a_set_that_runs_out_of_values_before_its_minimum_fails_with_the_cause():
    schema = {"items": {"pattern": "^[ab]$"}, "uniqueItems": True, "minItems": 3}
    with pytest.raises(InvalidRequestError, match="no distinct item"):
        texts(compiled("json", schema))


def test_any_order_is_permitted_and_only_the_set_is_guarded_even_inside_tags():
    lists = {"set": {"items": COLOURS, "uniqueItems": True}, "list": {"items": COLOURS}}
    content = {"type": "json_schema", "json_schema": {"properties": lists}}
    tags = {"type": "triggered_tags", "triggers": ["<f"]}
    tags["tags"] = [{"begin": "<f>", "content": content, "end": "</f>"}]
    grammar = compiled("structural_tag", {"format": tags})
    call = '<f>{"set": ["誤", "green", "red", "re", "語"], "list": ["re", "re"]}</f>'
    assert accepts(grammar, f'["a", "a"] {call} and {call}')
    assert not accepts(grammar, call + call.replace("green", "red"))


def test_a_grammar_that_forces_text_for_ever_still_gets_its_masks():
    rules = [r'root ::= open "\"a\",\"" more', 'more ::= "a" more']
    rules.append(f'open[capture="{CAPTURE}"] ::= "["')
    matcher = GrammarMatcher(compiled("grammar", "\n".join(rules)), PARAMS)
    for byte in b'["a","aa':
        assert byte in permitted(matcher)
        matcher.advance(byte)
