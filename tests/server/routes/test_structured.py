import json
import re

import openai
import pytest

MESSAGES = [{"role": "user", "content": "one two"}]
SCHEMA = {"properties": {"a": {"const": 1}}, "required": ["a"]}
OBJECT, CODE, GRAMMAR = r'\{\s*"a": ?1\s*\}', r"[A-C]{2}\d", "root ::= [A-C] [A-C] [0-9]"
TAG = {
    "type": "tag",
    "begin": "<f>",
    "content": {"type": "json_schema", "json_schema": SCHEMA},
    "end": "</f>",
}
OLDER_TAGS = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<"]}
SPELLINGS = [
    (
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        OBJECT,
    ),
    ({"response_format": {"type": "json_object"}, "logit_bias": {"130": 99, "128": 99}}, r"\{\}"),
    ({"response_format": {"type": "regex_schema", "regex_schema": CODE}}, CODE),
    ({"response_format": {"type": "structural_tag", "format": TAG}}, f"<f>{OBJECT}</f>"),
    (
        {
            "response_format": {"type": "structural_tag", **OLDER_TAGS},
            "logit_bias": {"65": 99},
            "stop": "</f>",
            "include_stop_str_in_output": True,
        },
        f"<f>{OBJECT}</f>",
    ),
    ({"response_format": {"type": "text"}, "guided_choice": ["yes"]}, "yes"),
    ({"structured_outputs": {"json": SCHEMA, "regex": None}}, OBJECT),
    ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, OBJECT),
    ({"structured_outputs": {"json_object": True}, "logit_bias": {"130": 99, "128": 99}}, r"\{\}"),
    ({"structured_outputs": {"regex": CODE}}, CODE),
    ({"structured_outputs": {"choice": ["語😀", 'a"\n']}}, '語😀|a"\n'),
    ({"structured_outputs": {"grammar": GRAMMAR}}, CODE),
    ({"structured_outputs": {"structural_tag": json.dumps({"format": TAG})}}, f"<f>{OBJECT}</f>"),
    ({"guided_json": SCHEMA}, OBJECT),
    ({"guided_regex": CODE}, CODE),
    ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ({"guided_grammar": GRAMMAR}, CODE),
]


@pytest.mark.parametrize(("fields", "expected"), SPELLINGS, ids=lambda value: ascii(value)[:50])
def test_every_spelling_holds_on_both_routes_streamed_or_not(server, fields, expected):
    arguments = {"model": "m", "max_tokens": 100, "seed": 0, "extra_body": fields}
    chunks = [
        c.choices[0]
        for c in server.client.chat.completions.create(messages=MESSAGES, stream=True, **arguments)
    ]
    whole = server.client.completions.create(prompt="a", n=2, **arguments).choices
    for text in "".join(chunk.delta.content for chunk in chunks), whole[0].text, whole[1].text:
        assert re.fullmatch(expected, text)
    assert {choice.finish_reason for choice in [chunks[-1], *whole]} == {"stop"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_json": {"items": {"contains": {}}}}, "contains at #/items"),
        ({"guided_json": "[]"}, "must be a schema"),
        ({"guided_grammar": 'start: "yes" | "no"'}, "Lark is not read"),
        ({"guided_json": {"properties": {"a": "string"}}}, "#/properties/a"),
        ({"guided_regex": "("}, "not valid"),
        ({"guided_choice": []}, "no choices"),
        ({"guided_grammar": "nonsense"}, "EBNF"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot both"),
        ({"structured_outputs": {"schema": {}}}, "one of the keys"),
        ({"response_format": {"type": "xml"}}, "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "required"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "under schema"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "does not go with"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": []}}}},
            "enum",
        ),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_constraint_that_cannot_hold_is_a_400_under_its_own_name(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        server.client.chat.completions.create(
            model="m", messages=MESSAGES, stream=True, extra_body=fields
        )
    assert refusal.value.param.startswith(next(iter(fields)))
