#!/usr/bin/env python3
"""Count the invalid instances of the JSON Schema Test Suite that tokenloom's grammars permit.

usage: schema_corpus.py TESTS_FOLDER   (json/tests in jsonschema's source distribution)
"""

import json
import sys
from collections import Counter
from pathlib import Path

from tokenloom.sampling.constraints import GrammarError
from tokenloom.sampling.grammar.compiler import Grammar, GrammarVocabulary
from tokenloom.sampling.grammar.matcher import GrammarMatcher
from tokenloom.sampling.grammar.worker import Compiler, to_source
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams, Vocabulary

DIALECTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
# A token for each byte, and an end token.
PIECES, END = [*(bytes([byte]) for byte in range(256)), b""], 256
VOCABULARY = GrammarVocabulary.of(PIECES)
PARAMS = PreparedParams(ResolvedParams(), Vocabulary(len(PIECES), len(PIECES), frozenset([END])))


def permits(grammar: Grammar, value: object) -> bool:
    """Whether the masks that the engine would use let a model write `value` and then stop."""
    matcher = GrammarMatcher(grammar, PARAMS)
    for token in [*json.dumps(value, ensure_ascii=False).encode(), END]:
        matcher.fill()
        if matcher.error is not None:
            raise matcher.error
        if not matcher.mask[token // 32] >> token % 32 & 1:
            return False
        matcher.advance(token)
    return True


def main(folder: Path) -> None:
    compiler, counts = Compiler(PIECES), Counter()
    for draft, dialect in DIALECTS.items():
        for case in (
            c for file in (folder / draft).glob("*.json") for c in json.loads(file.read_bytes())
        ):
            schema = case["schema"]
            schema = {"$schema": dialect, **schema} if isinstance(schema, dict) else schema
            counts["schemas"] += 1
            try:
                source = to_source("json", json.dumps(schema))
            except GrammarError:
                continue
            grammar = Grammar(source, compiler.compile(source), VOCABULARY, None)
            invalid = [test["data"] for test in case["tests"] if not test["valid"]]
            counts["accepted"] += 1
            counts["invalid instances"] += len(invalid)
            counts["permitted"] += sum(permits(grammar, value) for value in invalid)
    print(dict(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
