"""Grammar work whose cost depends on a user's input. It runs in the sandbox, which can kill it."""

import json
import re
from typing import Any

import numpy as np
import xgrammar

from ..bitmask import matcher_word_count
from ..constraints import GrammarError, GrammarSource, ReplyStructure, ToolGrammarError
from .ebnf import quoted
from .json_schema.document import Document
from .json_schema.effort import schema_to_ebnf
from .regex.converter import regex_to_ebnf
from .regex.dialect import compile_regex
from .structural_tags import rewrite_tags, without_best_effort_schemas

MAX_COMPILED_BYTES = 128 * 2**20
_LARK_RULE = re.compile(r"(?m)^[ \t]*([?!]?[\w.]+[ \t]*:|%\w+)")
_EBNF_RULE = re.compile(r"(?m)^[ \t]*[\w.-]+(\[.*\])?\s*::=")
_AFTER_THOUGHT = {"type": "regex", "pattern": "\\n{0,2}"}


class Compiler:
    """An empty piece is never permitted. The stop token is one past the real ones."""

    def __init__(self, pieces: list[bytes]) -> None:
        info = xgrammar.TokenizerInfo([*pieces, b"stop"], stop_token_ids=[len(pieces)])
        options: dict[str, Any] = {"max_threads": 1, "cache_enabled": False}
        self._eager = xgrammar.GrammarCompiler(info, **options)
        self._lazy = xgrammar.GrammarCompiler(info, **options, enable_dynamic_compilation=True)

    def compile(self, source: GrammarSource) -> xgrammar.CompiledGrammar:
        """Generated grammars build each state's mask at first use, since a reply visits few states.

        A user's own EBNF builds every mask now, while the sandbox can still time it out.
        """
        compiler = self._eager if source.has_users_ebnf else self._lazy
        if source.is_tags:
            return compiler.compile_structural_tag(source.text)
        return compiler.compile_grammar(source.text)


class Jobs:
    def __init__(self, pieces: list[bytes]) -> None:
        self._compiler = Compiler(pieces)
        self._words = matcher_word_count(len(pieces))

    def translate(self, kind: str, constraint: Any, structure: ReplyStructure) -> GrammarSource:
        """Converts a constraint to a grammar, and checks that it compiles and permits a token."""
        try:
            source = _with_structure(to_source(kind, constraint), structure)
            compiled = self._compiler.compile(source)
        except RecursionError:  # it is a RuntimeError, but must reach the sandbox's handler
            raise
        except RuntimeError as error:  # xgrammar's errors start with a time and a source line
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

    def translate_coarsely(
        self, kind: str, constraint: Any, structure: ReplyStructure
    ) -> GrammarSource:
        """Like `translate`, but each best-effort schema permits any object."""
        if kind == "structural_tag":
            constraint = without_best_effort_schemas(constraint)
        calls = structure.calls and without_best_effort_schemas(structure.calls)
        return self.translate(kind, constraint, structure._replace(calls=calls))

    def validate(self, kind: str, constraint: Any, structure: ReplyStructure, text: str) -> None:
        """Checks a finished reply with `re` or jsonschema, and not with its grammar."""
        think_start, think_end = structure.think_tags
        if structure.thinking == "open" or (
            structure.thinking == "optional" and text.startswith(think_start)
        ):
            thought, _, text = text.partition(think_end)
            if any(head in thought for head in structure.call_heads):
                return
            text = re.sub(r"^\n{1,2}", "", text)
        if structure.calls and text.startswith(structure.calls_prefix):
            return
        text = text.removeprefix(next(filter(text.startswith, structure.text_headers), ""))
        if kind == "regex":
            if not compile_regex(constraint).fullmatch(text):
                raise GrammarError("it does not match the regex")
            return
        try:
            value = json.loads(text)
        except ValueError as error:
            raise GrammarError(f"it is not JSON: {error}") from None
        if keyword := Document(_schema(kind, constraint)).failed_keyword(value):
            raise GrammarError(f"it fails {keyword}")


def _schema(kind: str, constraint: Any) -> Any:
    return {"type": "object"} if kind == "json_object" else json.loads(constraint)


def _with_structure(source: GrammarSource, structure: ReplyStructure) -> GrammarSource:
    if structure.thinking == "no" and not (structure.calls or structure.text_headers):
        return source
    body = (
        json.loads(source.text)["format"]
        if source.is_tags
        else {"type": "grammar", "grammar": source.text}
    )
    if structure.text_headers:
        headers = [{"type": "const_string", "value": each} for each in structure.text_headers]
        body = {"type": "sequence", "elements": [{"type": "or", "elements": headers}, body]}
    calls = None
    if structure.calls:
        try:
            rewritten, unenforced = rewrite_tags({"format": json.loads(structure.calls)})
        except GrammarError as error:
            raise ToolGrammarError(str(error)) from None
        calls = rewritten["format"]
        body = {"type": "or", "elements": [calls, body]}
        source = source._replace(unenforced=source.unenforced + unenforced)
    if structure.thinking != "no" and structure.call_heads:
        body = _after_thought_that_calls_may_end(body, calls or _calls_in(body), structure)
    elif structure.thinking != "no":
        begin, end = structure.think_tags
        begin = "" if structure.thinking == "open" else begin
        thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": end}
        lead = {"type": "sequence", "elements": [thought, _AFTER_THOUGHT]}
        lead = {"type": "optional", "content": lead} if begin else lead
        body = {"type": "sequence", "elements": [lead, body]}
    tags = {"type": "structural_tag", "format": body}
    return source._replace(text=json.dumps(tags), is_tags=True)


def _calls_in(body: dict[str, Any]) -> dict[str, Any]:
    last = body["elements"][-1]
    return last["content"] if last["type"] == "optional" else body


def _after_thought_that_calls_may_end(
    body: dict[str, Any], calls: dict[str, Any], structure: ReplyStructure
) -> dict[str, Any]:
    """The thought cannot hold a call's head, so once that is written only `calls` can go on."""
    begin, end = ({"type": "const_string", "value": tag} for tag in structure.think_tags)
    thought = {"type": "any_text", "excludes": [end["value"], *structure.call_heads]}
    closed = {"type": "sequence", "elements": [end, _AFTER_THOUGHT, body]}
    rest = [thought, {"type": "or", "elements": [closed, calls]}]
    if structure.thinking == "open":
        return {"type": "sequence", "elements": rest}
    return {"type": "or", "elements": [{"type": "sequence", "elements": [begin, *rest]}, body]}


def to_source(kind: str, constraint: Any) -> GrammarSource:
    match kind:
        case "json" | "json_object":
            return GrammarSource(schema_to_ebnf(_schema(kind, constraint)))
        case "regex":
            return GrammarSource(regex_to_ebnf(constraint))
        case "choice":
            return GrammarSource("root ::= " + " | ".join(map(quoted, constraint)))
        case "structural_tag":
            tags, unenforced = rewrite_tags(json.loads(constraint))
            has_users_ebnf = '"type":"grammar"' in constraint
            return GrammarSource(json.dumps(tags), True, has_users_ebnf, unenforced)
        case _:
            if _LARK_RULE.search(constraint) and not _EBNF_RULE.search(constraint):
                example = 'root ::= "yes" | "no"'
                raise GrammarError(f"Lark is not read; write the grammar in EBNF, as {example}")
            return GrammarSource(constraint, has_users_ebnf=True)
