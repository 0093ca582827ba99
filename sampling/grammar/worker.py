"""The work whose cost a user's input decides. It runs in the sandbox, where it can be killed."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import xgrammar
from jsonschema.exceptions import best_match

from .ebnf import quoted
from .json_schema.converter import schema_to_ebnf
from .json_schema.document import pointer, validator_for
from .regex.converter import regex_to_ebnf
from .spec import THINK_END, THINK_START, GrammarError, ReplyStructure
from .structural_tags import rewrite_tags

MAX_COMPILED_BYTES = 128 * 2**20


class Source(NamedTuple):
    """A grammar as xgrammar takes it."""

    text: str
    is_tags: bool = False
    has_users_ebnf: bool = False


class Compiler:
    """An empty piece is never permitted. The stop token is one past the real ones."""

    def __init__(self, pieces: list[bytes]) -> None:
        info = xgrammar.TokenizerInfo([*pieces, b"stop"], stop_token_ids=[len(pieces)])
        options: dict[str, Any] = {"max_threads": 1, "cache_enabled": False}
        self._eager = xgrammar.GrammarCompiler(info, **options)
        self._lazy = xgrammar.GrammarCompiler(info, **options, enable_dynamic_compilation=True)

    def compile(self, source: Source) -> xgrammar.CompiledGrammar:
        """Our grammars build a state's mask at its first use, since a reply visits few of them.

        A user's builds all of them now, while that can still be cut off.
        """
        compiler = self._eager if source.has_users_ebnf else self._lazy
        if source.is_tags:
            return compiler.compile_structural_tag(source.text)
        return compiler.compile_grammar(source.text)


class Jobs:
    def __init__(self, pieces: list[bytes]) -> None:
        self._compiler = Compiler(pieces)
        self._words = len(pieces) // 32 + 1

    def translate(self, kind: str, constraint: Any, frame: ReplyStructure) -> Source:
        """The constraint's grammar, which has been seen to compile and to give a first mask."""
        try:
            source = _framed(to_source(kind, constraint), frame)
            compiled = self._compiler.compile(source)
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

    def validate(self, kind: str, constraint: Any, frame: ReplyStructure, text: str) -> None:
        """Judge finished text by libraries that share nothing with its grammar."""
        if frame.thinking == "open" or (
            frame.thinking == "optional" and text.startswith(THINK_START)
        ):
            text = re.sub(r"^\n{1,2}", "", text.partition(THINK_END)[2])
        if frame.calls and text.startswith(frame.calls_prefix):
            return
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


def _framed(source: Source, frame: ReplyStructure) -> Source:
    if frame == ReplyStructure():
        return source
    body = (
        json.loads(source.text)["format"]
        if source.is_tags
        else {"type": "grammar", "grammar": source.text}
    )
    if frame.calls:
        calls = rewrite_tags({"format": json.loads(frame.calls)})["format"]
        body = {"type": "or", "elements": [calls, body]}
    if frame.thinking != "no":
        begin = "" if frame.thinking == "open" else THINK_START
        thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": THINK_END}
        lead = {"type": "sequence", "elements": [thought, {"type": "regex", "pattern": "\\n{0,2}"}]}
        lead = {"type": "optional", "content": lead} if begin else lead
        body = {"type": "sequence", "elements": [lead, body]}
    tags = {"type": "structural_tag", "format": body}
    return source._replace(text=json.dumps(tags), is_tags=True)


def to_source(kind: str, constraint: Any) -> Source:
    match kind:
        case "json" | "json_object":
            return Source(schema_to_ebnf(_schema(kind, constraint)))
        case "regex":
            return Source(regex_to_ebnf(constraint))
        case "choice":
            return Source("root ::= " + " | ".join(map(quoted, constraint)))
        case "structural_tag":
            text = json.dumps(rewrite_tags(json.loads(constraint)))
            return Source(text, is_tags=True, has_users_ebnf='"type":"grammar"' in constraint)
        case _:
            return Source(constraint, has_users_ebnf=True)
