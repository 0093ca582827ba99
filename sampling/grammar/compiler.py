"""Compiles grammars and validates finished text, on threads of its own, with a bounded cache."""

import copy
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import bitmask
from ..constraints import GrammarError, GrammarSource, ReplyStructure
from .distinct.guard import TokenIndex
from .sandbox import Sandbox, Worker, WorkerDiedError
from .threads import DaemonThreadPool, then

if TYPE_CHECKING:
    import xgrammar

CACHED_GRAMMARS = 256
CACHED_BYTES = 256 * 2**20
QUICK_SECONDS = 1  # of CPU time, as are the next two
COMPILE_SECONDS = 10
VALIDATE_SECONDS = 2
CONCURRENT_QUICK_COMPILES = 32
CONCURRENT_SLOW_COMPILES = 2
CONCURRENT_VALIDATIONS = 4
_VALIDATED = ("json", "json_object", "regex")
# UTF-8 has no surrogates, but xgrammar lets their three bytes, ED A0 80 and on, through.
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf]")

# A grammar is cached by the one item of `structured_outputs`, and the reply's structure.
Key = tuple[str, Any, ReplyStructure]


@dataclass(frozen=True)
class GrammarVocabulary:
    """The vocabulary as grammars see it."""

    pieces: list[bytes]  # empty for a token that is never text
    text_mask: np.ndarray  # the tokens that are text
    text_mask_after_ed: np.ndarray  # less those that would make a surrogate after the byte ED

    @property
    def scale(self) -> float:
        """Work grows with the vocabulary, so time limits do too."""
        return max(1, len(self.pieces) / 64_000)

    @cached_property
    def index(self) -> TokenIndex:
        return TokenIndex(self.pieces)

    @classmethod
    def of(cls, pieces: list[bytes]) -> "GrammarVocabulary":
        sound = [b"" if _SURROGATE.search(piece) else piece for piece in pieces]
        text = [token for token, piece in enumerate(sound) if piece]
        after_ed = [token for token in text if not _SURROGATE.match(b"\xed" + sound[token])]
        return cls(sound, bitmask.pack(text, len(pieces)), bitmask.pack(after_ed, len(pieces)))


@dataclass(frozen=True)
class Grammar:
    source: GrammarSource
    compiled: "xgrammar.CompiledGrammar"
    vocabulary: GrammarVocabulary
    # Checks a finished reply. The future raises `GrammarError` if it breaks the constraint.
    validate: Callable[[str], Future[None]] | None


@dataclass(eq=False)
class _Entry:
    key: Key
    source: GrammarSource | None
    future: Future[Grammar] = field(default_factory=Future)
    waiters: int = 0

    def size(self) -> int:
        """The grammar's bytes now. They grow, since most masks are built at their first use."""
        return 0 if self.future.exception() else self.future.result().compiled.memory_size_bytes


class GrammarCompiler:
    """It imports xgrammar and starts the sandbox only when the first grammar is compiled.

    A grammar first gets a short time limit, in a large thread pool. One that needs longer starts
    again in a small pool, so slow grammars queue only behind each other.
    """

    def __init__(self, read_pieces: Callable[[], list[bytes]]) -> None:
        self._read_pieces = read_pieces
        self._quick = DaemonThreadPool(CONCURRENT_QUICK_COMPILES, "tokenloom-compile")
        self._slow = DaemonThreadPool(CONCURRENT_SLOW_COMPILES, "tokenloom-compile")
        self._validating = DaemonThreadPool(CONCURRENT_VALIDATIONS, "tokenloom-validate")
        self._cache: OrderedDict[Key, _Entry] = OrderedDict()  # least recently used first
        self._cache_lock, self._start_lock = threading.Lock(), threading.Lock()
        self._tools: tuple[GrammarVocabulary, Sandbox, Any] | None = None
        self._closed = False
        self._per_thread = threading.local()

    def compile(
        self,
        constraint: Mapping[str, Any],
        structure: ReplyStructure,
        source: GrammarSource | None = None,
    ) -> Future[Grammar]:
        """The future may raise `GrammarError`. The work stops once all its callers have cancelled.

        `source` comes from an earlier compile of this grammar. If that has left the cache since,
        it saves a second run in the sandbox.
        """
        (item,) = constraint.items()
        key = (*item, structure)
        with self._cache_lock:
            if (entry := self._cache.get(key)) is None:
                entry = self._cache[key] = _Entry(key, source)
                self._quick.submit(partial(self._attempt, entry, quick=True))
            self._cache.move_to_end(key)
            entry.waiters += 1
        own = then(entry.future, _result_of)
        own.add_done_callback(lambda _: self._leave(entry))
        return own

    def close(self) -> None:
        with self._start_lock:
            self._closed = True
            if self._tools is not None:
                self._tools[1].close()
        for pool in self._quick, self._slow, self._validating:
            pool.close()

    def _started(self) -> tuple[GrammarVocabulary, Sandbox, Any]:
        with self._start_lock:
            if self._closed:
                raise EOFError("the compiler is closed")
            if self._tools is None:
                from .worker import Compiler

                vocabulary = GrammarVocabulary.of(self._read_pieces())
                self._tools = vocabulary, Sandbox(vocabulary.pieces), Compiler(vocabulary.pieces)
            return self._tools

    def _attempt(self, entry: _Entry, *, quick: bool) -> None:
        try:
            entry.future.set_result(
                self._compile(entry, QUICK_SECONDS if quick else COMPILE_SECONDS)
            )
        except Exception as error:
            if quick and isinstance(error, WorkerDiedError) and entry.waiters:
                self._slow.submit(partial(self._attempt, entry, quick=False))
                return
            # Only a fault of the grammar itself is cached.
            if isinstance(error, WorkerDiedError) or not isinstance(error, GrammarError):
                with self._cache_lock:
                    self._forget(entry)
            entry.future.set_exception(error)
        self._evict()

    def _compile(self, entry: _Entry, seconds: float) -> Grammar:
        vocabulary, sandbox, compiler = self._started()
        key, source = entry.key, entry.source

        def run(job: str) -> GrammarSource:
            with closing(sandbox.fork()) as worker:
                limit = seconds * vocabulary.scale
                return worker.run(limit, job, *key, wanted=lambda: entry.waiters > 0)

        try:
            source = source or run("translate")
        except GrammarError as error:
            gets_longer = isinstance(error, WorkerDiedError) and seconds < COMPILE_SECONDS
            if gets_longer or not (entry.waiters and _has_best_effort(key)):
                raise
            source = run("translate_coarsely")  # the schemas may be too costly all together

        def validate(text: str) -> Future[None]:
            return self._validating.submit(partial(self._validate, sandbox, key, text))

        # The source is known to be safe, and compiling it again is quicker than sending the result.
        return Grammar(
            source, compiler.compile(source), vocabulary, validate if key[0] in _VALIDATED else None
        )

    def _validate(self, sandbox: Sandbox, key: Key, text: str) -> None:
        worker: Worker | None = getattr(self._per_thread, "worker", None)
        if worker is None or not worker.alive:
            try:
                worker = self._per_thread.worker = sandbox.fork()
            except (OSError, EOFError) as error:  # clients must not see a path in its text
                raise GrammarError(f"no checker could start ({type(error).__name__})") from error
        worker.run(VALIDATE_SECONDS, "validate", *key, text)

    def _leave(self, entry: _Entry) -> None:
        with self._cache_lock:
            entry.waiters -= 1
            if not (entry.waiters or entry.future.done()):
                self._forget(entry)

    def _forget(self, entry: _Entry) -> None:
        if self._cache.get(entry.key) is entry:
            del self._cache[entry.key]

    def _evict(self) -> None:
        """Requests keep the grammars they use, so eviction cannot disturb them."""
        with self._cache_lock:
            finished = [entry for entry in reversed(self._cache.values()) if entry.future.done()]
        sizes = accumulate(entry.size() for entry in finished)
        for count, (entry, total) in enumerate(zip(finished, sizes, strict=True), 1):
            if count > CACHED_GRAMMARS or total > CACHED_BYTES:
                with self._cache_lock:
                    self._forget(entry)


def _has_best_effort(key: Key) -> bool:
    kind, constraint, structure = key
    return '"best_effort"' in structure.calls + (constraint if kind == "structural_tag" else "")


def _result_of(shared: Future[Grammar]) -> Grammar:
    if isinstance(error := shared.exception(), GrammarError):
        raise copy.copy(error)  # raising the cached error itself would lengthen its traceback
    return shared.result()
