"""Compiles grammars and validates finished text, on threads of its own, with a bounded cache."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import bitmask
from .sandbox import Sandbox, Worker
from .spec import GrammarError

if TYPE_CHECKING:
    import xgrammar

CACHED_GRAMMARS = 256
CACHED_BYTES = 256 * 2**20
COMPILE_SECONDS = 10  # of CPU time
VALIDATE_SECONDS = 2
CONCURRENT_COMPILES = 16
CONCURRENT_VALIDATIONS = 4
_VALIDATED = ("json", "json_object", "regex")
# UTF-8 has no surrogates, but xgrammar lets their three bytes, ED A0 80 and on, through.
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf]")

Key = tuple[str, Any]  # the one item of `structured_outputs`


@dataclass(frozen=True)
class Lexicon:
    """The vocabulary as grammars see it."""

    pieces: list[bytes]  # empty for a token that is never text
    text_mask: np.ndarray  # the others
    text_mask_after_ed: np.ndarray

    @property
    def scale(self) -> float:
        """Work grows with the vocabulary, so time limits do too."""
        return max(1, len(self.pieces) / 64_000)

    @classmethod
    def of(cls, pieces: list[bytes]) -> "Lexicon":
        sound = [b"" if _SURROGATE.search(piece) else piece for piece in pieces]
        text = [token for token, piece in enumerate(sound) if piece]
        after_ed = [token for token in text if not _SURROGATE.match(b"\xed" + sound[token])]
        return cls(sound, bitmask.pack(text, len(pieces)), bitmask.pack(after_ed, len(pieces)))


@dataclass(frozen=True)
class Grammar:
    compiled: "xgrammar.CompiledGrammar"
    lexicon: Lexicon
    # Its future raises `GrammarError` if the text breaks the constraint.
    validate: Callable[[str], Future[None]] | None


class GrammarCompiler:
    """Nothing is imported or started until it is first used."""

    def __init__(self, read_pieces: Callable[[], list[bytes]]) -> None:
        self._read_pieces = read_pieces
        self._compiling = ThreadPoolExecutor(CONCURRENT_COMPILES, "tokenloom-compile")
        self._validating = ThreadPoolExecutor(CONCURRENT_VALIDATIONS, "tokenloom-validate")
        self._cache: OrderedDict[Key, Future[Grammar]] = OrderedDict()  # least recently used first
        self._sizes: dict[Key, int] = {}  # of the finished entries, refusals included
        self._cache_lock, self._start_lock = threading.Lock(), threading.Lock()
        self._tools: tuple[Lexicon, Sandbox, Any] | None = None
        self._closed = False
        self._per_thread = threading.local()

    def warm_up(self) -> Future[Grammar]:
        return self.compile({"json_object": True})

    def compile(self, constraint: Mapping[str, Any]) -> Future[Grammar]:
        """The future is shared, so it must not be cancelled. It may raise `GrammarError`."""
        (key,) = constraint.items()
        with self._cache_lock:
            if key not in self._cache:
                self._cache[key] = self._compiling.submit(self._compile_and_count, key)
            self._cache.move_to_end(key)
            return self._cache[key]

    def close(self) -> None:
        with self._start_lock:
            self._closed = True
            if self._tools is not None:
                self._tools[1].close()
        for pool in self._compiling, self._validating:
            pool.shutdown(wait=False)

    def _started(self) -> tuple[Lexicon, Sandbox, Any]:
        with self._start_lock:
            if self._closed:
                raise EOFError("the compiler is closed")
            if self._tools is None:
                from .jobs import create_compiler

                lexicon = Lexicon.of(self._read_pieces())
                self._tools = lexicon, Sandbox(lexicon.pieces), create_compiler(lexicon.pieces)
            return self._tools

    def _compile_and_count(self, key: Key) -> Grammar:
        try:
            grammar = self._compile(key)
        except GrammarError:
            self._count(key, 0)
            raise
        except Exception:  # no fault of the grammar's, so the next request tries again
            with self._cache_lock:
                del self._cache[key]
            raise
        self._count(key, grammar.compiled.memory_size_bytes)
        return grammar

    def _compile(self, key: Key) -> Grammar:
        lexicon, sandbox, compiler = self._started()
        seconds = COMPILE_SECONDS * lexicon.scale
        worker = sandbox.fork()
        try:
            source = worker.run(seconds, "translate", *key)
        finally:
            worker.close()

        def validate(text: str) -> Future[None]:
            return self._validating.submit(self._validate, sandbox, key, text)

        # Now known to be safe, it is compiled again here: that is quicker than sending it over.
        return Grammar(
            source.compile(compiler), lexicon, validate if key[0] in _VALIDATED else None
        )

    def _validate(self, sandbox: Sandbox, key: Key, text: str) -> None:
        worker: Worker | None = getattr(self._per_thread, "worker", None)
        if worker is None or not worker.alive:
            worker = self._per_thread.worker = sandbox.fork()
        worker.run(VALIDATE_SECONDS, "validate", *key, text)

    def _count(self, key: Key, size: int) -> None:
        """Requests keep the grammars they use, so eviction cannot disturb them."""
        with self._cache_lock:
            self._sizes[key] = size
            for oldest in [each for each in self._cache if each in self._sizes]:
                if (
                    len(self._sizes) <= CACHED_GRAMMARS
                    and sum(self._sizes.values()) <= CACHED_BYTES
                ):
                    break
                del self._cache[oldest], self._sizes[oldest]
