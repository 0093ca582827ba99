"""JavaScript's regexes, and the Python spellings that go on working beside them."""

import json
import re
import shutil
import subprocess

import pytest

pytest.importorskip("xgrammar")

from tests.sampling.grammar.walks import accepts, compiled, texts
from tokenloom.sampling.grammar.json_schema.document import Document

# Each pattern, with texts that it matches and texts that it does not.
JAVASCRIPT = [
    (r"^[\p{L}\p{N} _-]+$", ["Zoë 語_٣-"], ["a!", "😀"]),
    (r"^\p{Lu}\P{L}$", ["É1"], ["é1", "Éa"]),
    (r"^[^\p{Script=Greek}\d]$", ["a"], ["λ", "1"]),
    (r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$", ["👍🏽"], ["a"]),
    (r"^(?<$year>\d{4})-(?<m>\d\d)$", ["2024-01"], ["2024-01\n", "٢٠٢٤-01"]),
    (r"^\u{1F600}[\u{61}-\u{63}]\ud83d\ude01$", ["😀b😁"], ["😀d😁"]),
    (r"^a[^]b[c-d]$", ["a\nbc"], ["abc"]),
    (r"^[\w\W]{2}$", ["é\n"], ["é"]),
    (r"^\cJ[\cI]$", ["\n\t"], ["cJ\t"]),
    (r"^a.$", ["aé", 'a"'], ["a\r", "a\u2028"]),
    (r"^\w\s\S$", ["a\xa0é"], ["é a", "a\x1ca", "a \ufeff"]),
    (r"\bcat\B", ["a cats", "cat_"], ["scats", "cat", "cat s"]),
    (r"$\b", [" a"], ["", "a "]),
    (r"^[$.(?<]\$$", ["$$", "<$"], ["a$"]),
]
WITHOUT_THE_U_FLAG = [(r"^[\w-.]+\_$", ["a-._"], ["a,_"]), (r"^a[]|b", ["b"], ["a"])]
PYTHON = [
    (r"\A(?P<n>a{,2})\Z", ["", "aa"], ["aaa"]),
    (r"(?i)^ab$", ["aB"], ["ac"]),
    (r"(?s)^a.$", ["a\n"], ["a"]),
    (r"^(?s:.).$", ["\na"], ["a\n"]),
    (r"^[^]]+[]a][^][]$", ["x]x"], ["]ax", "xa["]),
    ("(?x) ^ a # a [comment\n \\d $", ["a1"], ["a 1"]),
    (r"^\N{DIGIT ONE}\U0001F600(?#[)$", ["1😀"], ["1"]),
]


@pytest.mark.parametrize(("pattern", "good", "bad"), JAVASCRIPT + WITHOUT_THE_U_FLAG + PYTHON)
def test_the_grammar_and_the_last_check_read_a_pattern_alike(pattern, good, bad):
    schema = {"type": "string", "pattern": pattern}
    grammar, document = compiled("json", schema), Document(schema)
    assert [t for t in good + bad if accepts(grammar, json.dumps(t, ensure_ascii=False))] == good
    assert [t for t in good + bad if document.failed_keyword(t) is None] == good


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_node_agrees_with_the_examples_and_with_random_texts():
    cases = []
    for flags, table in ("u", JAVASCRIPT), ("", WITHOUT_THE_U_FLAG):
        for pattern, good, bad in table:
            found = map(json.loads, texts(compiled("json", {"pattern": pattern}), 10))
            cases += [[pattern, flags, text, text not in bad] for text in [*good, *bad, *found]]
    script = """const cases = JSON.parse(require("fs").readFileSync(0));
        console.log(JSON.stringify(cases.filter(([p, f, t, ok]) => RegExp(p, f).test(t) != ok)))"""
    wrong = subprocess.check_output(["node", "-e", script], input=json.dumps(cases).encode())
    assert json.loads(wrong) == []


def test_the_regex_constraint_takes_the_spellings_and_keeps_pythons_meanings():
    grammar = compiled("regex", r"(?<a>\p{Lu})\u{e9}.")
    assert re.fullmatch(".", "\r")
    assert [accepts(grammar, text) for text in ("Éé\r", "éé.", "Éé\n")] == [True, False, False]


def test_the_keys_of_pattern_properties_are_javascripts_too():
    schema = {"patternProperties": {r"^\p{Lu}$": {"type": "null"}}, "additionalProperties": False}
    for text, valid in ('{"É": null}', True), ('{"É": 1}', False), ('{"é": null}', False):
        assert accepts(compiled("json", schema), text) == valid
        assert (Document(schema).failed_keyword(json.loads(text)) is None) == valid
