"""The work whose cost a user's input decides. It runs in the sandbox, where it can be killed."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import xgrammar
from jsonschema.exceptions import best_match

from .document import pointer, validator_for
from .rules import quoted
from .schema import schema_to_ebnf
from .spec import GrammarError
from .speller import regex_to_ebnf
from .tags import rewrite_tags

MAX_COMPILED_BYTES = 128 * 2**20


class Source(NamedTuple):
    """A grammar as xgrammar takes it."""

    text: str
    is_tags: bool = False

    def compile(self, compiler: xgrammar.GrammarCompiler) -> xgrammar.CompiledGrammar:
        if self.is_tags:
            return compiler.compile_structural_tag(self.text)
        return compiler.compile_grammar(self.text)


def create_compiler(pieces: list[bytes]) -> xgrammar.GrammarCompiler:
    """An empty piece is never permitted. The stop token is one past the real ones: see `Guide`."""
    info = xgrammar.TokenizerInfo([*pieces, b"stop"], stop_token_ids=[len(pieces)])
    return xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)


class Jobs:
    def __init__(self, pieces: list[bytes]) -> None:
        self._compiler = create_compiler(pieces)
        self._words = len(pieces) // 32 + 1

    def translate(self, kind: str, constraint: Any) -> Source:
        """The constraint's grammar, which has been seen to compile and to give a first mask."""
        try:
            source = to_source(kind, constraint)
            compiled = source.compile(self._compiler)
        except RecursionError:  # which is a RuntimeError too
            raise
        except RuntimeError as error:  # xgrammar's, which start with a time and its own source line
            raise GrammarError(
                re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error)).strip()[:300]
            ) from None
        if compiled.memory_size_bytes > MAX_COMPILED_BYTES:
            raise GrammarError(f"it compiles to more than {MAX_COMPILED_BYTES >> 20} MiB")
        mask = np.zeros((1, self._words), np.int32)
        xgrammar.GrammarMatcher(compiled).fill_next_token_bitmask(mask)
        if not mask.any():
            raise GrammarError("no text that this model can write satisfies it")
        return source

    def validate(self, kind: str, constraint: Any, text: str) -> None:
        """Judge finished text by libraries that share nothing with its grammar."""
        if kind == "regex":
            if not re.fullmatch(constraint, text):
                raise GrammarError("it does not match the regex")
            return
        try:
            value = json.loads(text)
        except ValueError as error:
            raise GrammarError(f"it is not JSON: {error}") from None
        if error := best_match(validator_for(_schema(kind, constraint)).iter_errors(value)):
            raise GrammarError(f"it fails #{pointer(error.absolute_schema_path)}")


def _schema(kind: str, constraint: Any) -> Any:
    return {"type": "object"} if kind == "json_object" else json.loads(constraint)


def to_source(kind: str, constraint: Any) -> Source:
    match kind:
        case "json" | "json_object":
            return Source(schema_to_ebnf(_schema(kind, constraint)))
        case "regex":
            return Source(regex_to_ebnf(constraint))
        case "choice":
            return Source("root ::= " + " | ".join(map(quoted, constraint)))
        case "structural_tag":
            return Source(json.dumps(rewrite_tags(json.loads(constraint))), is_tags=True)
        case _:
            return Source(constraint)
