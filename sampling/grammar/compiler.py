"""Compiles grammars and validates finished text, on threads of its own, with a bounded cache."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import bitmask
from .sandbox import Sandbox, Worker, WorkerDiedError
from .spec import GrammarError, ReplyStructure
from .threads import DaemonThreadPool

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

Key = tuple[str, Any, ReplyStructure]  # the one item of `structured_outputs`, and its frame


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


@dataclass(eq=False)
class _Entry:
    key: Key
    future: Future[Grammar] = field(default_factory=Future)
    waiters: int = 0

    def size(self) -> int:
        """It grows, since most masks are built at their first use."""
        return 0 if self.future.exception() else self.future.result().compiled.memory_size_bytes


class GrammarCompiler:
    """Nothing is imported or started until it is first used.

    A grammar is first tried briefly, beside many others. One that needs longer starts again in a
    narrow lane, so slow grammars queue only behind each other.
    """

    def __init__(self, read_pieces: Callable[[], list[bytes]]) -> None:
        self._read_pieces = read_pieces
        self._quick = DaemonThreadPool(CONCURRENT_QUICK_COMPILES, "tokenloom-compile")
        self._slow = DaemonThreadPool(CONCURRENT_SLOW_COMPILES, "tokenloom-compile")
        self._validating = DaemonThreadPool(CONCURRENT_VALIDATIONS, "tokenloom-validate")
        self._cache: OrderedDict[Key, _Entry] = OrderedDict()  # least recently used first
        self._cache_lock, self._start_lock = threading.Lock(), threading.Lock()
        self._tools: tuple[Lexicon, Sandbox, Any] | None = None
        self._closed = False
        self._per_thread = threading.local()

    def warm_up(self) -> None:
        with self.compiling({"json_object": True}, ReplyStructure()) as future:
            future.result()

    @contextmanager
    def compiling(
        self, constraint: Mapping[str, Any], frame: ReplyStructure
    ) -> Iterator[Future[Grammar]]:
        """The future may raise `GrammarError`. It is shared, so it must not be cancelled.

        The work stops once everyone who waits for it has left the block.
        """
        (item,) = constraint.items()
        key = (*item, frame)
        with self._cache_lock:
            if (entry := self._cache.get(key)) is None:
                entry = self._cache[key] = _Entry(key)
                self._quick.submit(partial(self._attempt, entry, quick=True))
            self._cache.move_to_end(key)
            entry.waiters += 1
        try:
            yield entry.future
        finally:
            with self._cache_lock:
                entry.waiters -= 1
                if not (entry.waiters or entry.future.done()):
                    self._forget(entry)

    def close(self) -> None:
        with self._start_lock:
            self._closed = True
            if self._tools is not None:
                self._tools[1].close()
        for pool in self._quick, self._slow, self._validating:
            pool.close()

    def _started(self) -> tuple[Lexicon, Sandbox, Any]:
        with self._start_lock:
            if self._closed:
                raise EOFError("the compiler is closed")
            if self._tools is None:
                from .worker import Compiler

                lexicon = Lexicon.of(self._read_pieces())
                self._tools = lexicon, Sandbox(lexicon.pieces), Compiler(lexicon.pieces)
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
            if type(error) is not GrammarError:  # it may not be the grammar's fault
                with self._cache_lock:
                    self._forget(entry)
            entry.future.set_exception(error)
        self._evict()

    def _compile(self, entry: _Entry, seconds: float) -> Grammar:
        lexicon, sandbox, compiler = self._started()
        worker, key = sandbox.fork(), entry.key
        try:
            source = worker.run(
                seconds * lexicon.scale, "translate", *key, wanted=lambda: entry.waiters > 0
            )
        finally:
            worker.close()

        def validate(text: str) -> Future[None]:
            return self._validating.submit(partial(self._validate, sandbox, key, text))

        # Now known to be safe, it is compiled again here: that is quicker than sending it over.
        return Grammar(
            compiler.compile(source), lexicon, validate if key[0] in _VALIDATED else None
        )

    def _validate(self, sandbox: Sandbox, key: Key, text: str) -> None:
        worker: Worker | None = getattr(self._per_thread, "worker", None)
        if worker is None or not worker.alive:
            try:
                worker = self._per_thread.worker = sandbox.fork()
            except (OSError, EOFError) as error:  # its text may hold a path, and clients see ours
                raise GrammarError(f"no checker could start ({type(error).__name__})") from error
        worker.run(VALIDATE_SECONDS, "validate", *key, text)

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
