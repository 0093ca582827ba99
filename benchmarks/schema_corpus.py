#!/usr/bin/env python3
"""Count the invalid instances of the JSON Schema Test Suite that tokenloom's grammars permit.

usage: schema_corpus.py TESTS_FOLDER   (json/tests in jsonschema's source distribution)
"""

import json
import sys
from collections import Counter
from pathlib import Path

import xgrammar

from tokenloom.sampling.constraints import GrammarError
from tokenloom.sampling.grammar.worker import Compiler, to_source

DIALECTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


def permits(grammar: xgrammar.CompiledGrammar, value: object) -> bool:
    matcher = xgrammar.GrammarMatcher(grammar)
    return matcher.accept_string(json.dumps(value, ensure_ascii=False)) and matcher.is_completed()


def main(folder: Path) -> None:
    compiler, counts = Compiler([bytes([byte]) for byte in range(256)]), Counter()
    for draft, dialect in DIALECTS.items():
        for case in (
            c for file in (folder / draft).glob("*.json") for c in json.loads(file.read_bytes())
        ):
            schema = case["schema"]
            schema = {"$schema": dialect, **schema} if isinstance(schema, dict) else schema
            counts["schemas"] += 1
            try:
                grammar = compiler.compile(to_source("json", json.dumps(schema)))
            except GrammarError:
                continue
            invalid = [test["data"] for test in case["tests"] if not test["valid"]]
            counts["accepted"] += 1
            counts["invalid instances"] += len(invalid)
            counts["permitted"] += sum(permits(grammar, value) for value in invalid)
    print(dict(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
