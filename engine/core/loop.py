"""The engine's one thread, and the `EngineClient` that reaches it within this process."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple

from ...sampling.constraints import GrammarError, GrammarSource
from ...sampling.grammar.compiler import Grammar, GrammarCompiler
from ...sampling.grammar.threads import then
from ..client import Sink, settle
from ..distributed.compilations import compilation_count
from ..errors import EngineStoppedError, EngineUnavailableError, GenerationError
from ..ledger import Ledger
from ..messages import (
    AbortRequests,
    Call,
    CompileGrammar,
    EngineInfo,
    EngineRequest,
    LoadLora,
    Operation,
    RequestId,
    Stop,
    UpdateWeights,
)
from ..runner.weight_updates import WeightUpdater
from ..stats import EngineStats
from .control import Controller, PendingOperation
from .step import EngineCore

logger = logging.getLogger(__name__)


class _Inbound(NamedTuple):
    added: Sequence[EngineRequest] = ()
    aborted: Sequence[RequestId] = ()
    ended: tuple[AbortRequests, Future[int]] | None = None
    operation: PendingOperation | None = None


class EngineLoop:
    """Implements `EngineClient`."""

    def __init__(
        self,
        core: EngineCore,
        updater: WeightUpdater,
        grammars: GrammarCompiler,
        info: EngineInfo,
        step_timeout: int,
        seed: int | None = None,
    ) -> None:
        self.core: EngineCore | None = core  # dropped on stopping, with the device's memory
        self._grammars, self._info, self._stats = grammars, info, core.stats
        self._inbox: SimpleQueue[_Inbound] = SimpleQueue()
        self._ledger = Ledger(seed)
        self._lock, self._deliver = self._ledger.lock, self._ledger.deliver
        self._unanswered: set[Future[Any]] = set()
        # Files are opened and checked on these threads, so that steps go on meanwhile.
        self._updater, self._opener = updater, ThreadPoolExecutor(16, "tokenloom-open")
        self._seconds_in_step: int | None = None
        self.must_wait: Callable[[], bool] = lambda: False  # a server may hold back its next step
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()
        self._watchdog = threading.Thread(target=self._watch, args=[step_timeout], daemon=True)
        self._watchdog.start()

    def submit(self, requests: Sequence[EngineRequest], sink: Sink) -> None:
        with self._lock:
            if self._stats.stop_reason is not None:
                raise EngineStoppedError(self._stats.stop_reason)
            if refusal := self._stats.refusal:
                raise EngineUnavailableError(refusal)
            for request in (added := self._ledger.stamp(requests)):
                self._ledger.open(request, sink)
            self._inbox.put(_Inbound(added=added))

    def abort(self, request_ids: Sequence[RequestId]) -> None:
        with self._lock:
            self._ledger.close(request_ids)
            self._inbox.put(_Inbound(aborted=tuple(request_ids)))

    def call(self, message: Call) -> Future[Any]:
        match message:
            case CompileGrammar(constraint, structure):
                compiling = self._grammars.compile(constraint, structure)
                answer = then(compiling, _source_of)
                answer.add_done_callback(lambda _: compiling.cancel())
            case Stop(reason):
                self._stop(reason)
                (answer := Future[Any]()).set_result(None)
            case _:
                answer = Future[Any]()
                with self._lock:
                    if self._stats.stop_reason is not None:
                        answer.set_exception(EngineStoppedError(self._stats.stop_reason))
                        return answer
                    self._unanswered.add(answer)
                    answer.add_done_callback(self._unanswered.discard)
                    if isinstance(message, AbortRequests):
                        self._inbox.put(_Inbound(ended=(message, answer)))
                    else:
                        self._start(PendingOperation(message, answer))
        return answer

    def _start(self, operation: PendingOperation) -> None:
        """It takes its place in the order now, unless later requests would wait for a download."""
        joins_later = _may_download(operation.message)
        if not joins_later:
            self._inbox.put(_Inbound(operation=operation))
        if operation.is_opening:
            self._opener.submit(self._open, operation, joins_later)

    def _open(self, operation: PendingOperation, joins_now: bool) -> None:
        message = operation.message
        try:
            if isinstance(message, UpdateWeights):
                operation.opened = self._updater.open(message.source)
            elif isinstance(message, LoadLora):
                operation.opened = self._updater.open_adapter(message.path)
        except Exception as error:
            settle(operation.answer, error)
            joins_now = False
        self._inbox.put(_Inbound(operation=operation if joins_now else None))  # it wakes the loop

    def info(self) -> EngineInfo:
        return self._info

    def stats(self) -> EngineStats:
        return self._stats.snapshot(compilations=compilation_count(), **self._ledger.unfinished)

    def close(self) -> None:
        self._stop("the engine is closed")
        if threading.current_thread() not in (self._thread, self._watchdog):
            self._watchdog.join()  # it ends with the engine's thread, or on a failure
            if not self._stats.failure:  # a stalled thread may never end
                self._thread.join()
        self._opener.shutdown(wait=False, cancel_futures=True)
        self._grammars.close()

    def fail(self, reason: str) -> None:
        logger.error("The engine has stopped: %s", reason)
        self._stats.failure = self._stats.failure or reason
        self._stop(reason)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stats.stop_reason = self._stats.stop_reason or reason
            error = EngineStoppedError(self._stats.stop_reason)
            self._ledger.fail(error)
            for answer in list(self._unanswered):
                settle(answer, error)
            self._inbox.put(_Inbound())  # wakes an idle loop

    def _run(self) -> None:
        core = self.core
        assert core is not None
        control = Controller(core, self._deliver)
        try:
            while self._stats.stop_reason is None:
                self._seconds_in_step = None  # an update may take longer than any step
                if control.has_due_operation:
                    control.run_due_operation()
                    continue
                if not control.can_step:
                    core.flush(self._deliver)
                    self._take_message(control)
                self._seconds_in_step = 0
                for _ in range(self._inbox.qsize()):
                    self._take_message(control)
                if control.can_step and not control.has_due_operation:
                    core.step(self._deliver)
                    while self.must_wait():
                        time.sleep(0.001)
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            logger.exception("The engine's step failed")
            self.fail(f"the engine's step failed ({type(error).__name__})")
        finally:
            core.close()
            self.core = None
            self._ended.set()

    def _take_message(self, control: Controller) -> None:
        added, aborted, ended, operation = self._inbox.get()
        for request in added:
            control.add(request)
        for request_id in aborted:
            control.abort(request_id)
        if ended:
            message, answer = ended
            settle(answer, control.end(message))
        if operation:
            control.enqueue(operation)

    def _watch(self, timeout: int) -> None:
        # Ticks are counted, not read off a clock, so a suspended process does not look stalled.
        while not self._ended.wait(1) and not self._stats.failure:
            if (seconds := self._seconds_in_step) is not None:
                self._seconds_in_step = seconds + 1
                if seconds >= timeout:
                    self.fail(f"a step has taken over {timeout} s (--step-timeout)")


def _may_download(message: Operation) -> bool:
    if isinstance(message, UpdateWeights):
        return isinstance(message.source, str) and not os.path.isdir(message.source)
    return isinstance(message, LoadLora) and not os.path.isdir(message.path)


def _source_of(compiled: Future[Grammar]) -> GrammarSource:
    """Raises only errors that a client may see."""
    if (error := compiled.exception()) is None:
        return compiled.result().source
    if isinstance(error, GrammarError):
        raise error.for_request()
    logger.error("The grammar compiler failed", exc_info=error)  # its text may hold a path
    raise GenerationError(f"the grammar compiler failed ({type(error).__name__})")
