"""The `EngineClient` of engines that run in other processes."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ...engine.client import Sink, settle
from ...engine.errors import EngineStoppedError, EngineUnavailableError
from ...engine.ledger import Ledger
from ...engine.messages import (
    AbortRequests,
    Call,
    CompileGrammar,
    EngineInfo,
    EngineRequest,
    Operation,
    RequestId,
    ResetPrefixCache,
    Sleep,
    Stop,
    UpdateWeights,
)
from ...engine.stats import NO_REPLICA, EngineStats
from .journal import Entry, Key, entries_of, record
from .link import Abort, Submit
from .pool import Pool, Replica
from .router import Router

logger = logging.getLogger(__name__)

REQUESTS_PER_MESSAGE = 32  # pickling holds the interpreter, on both sides
# A list's next part waits this many times as long as the last took to send. A replica reads more
# slowly than that, and other requests would queue behind what it had not read.
PAUSE = 4


class ReplicaClient:
    """One thread sends everything, so that each replica gets requests and operations in order."""

    def __init__(self, pool: Pool, seed: int | None) -> None:
        self._pool, self._lock, self._ledger = pool, pool.lock, pool.ledger
        self._stamp, ready = Ledger(seed).stamp, pool.ready
        pages = ready.cached_pages * (pool.size > 1)
        self._router = Router[Replica](ready.page_size, pages, ready.info.max_num_seqs)
        self._known: set[Replica] = set()  # to the router
        self._updates, self._pending_updates = 0, set[int]()
        self._unanswered: set[Future[Any]] = set()
        self._outbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lists = deque[Sequence[EngineRequest]]()  # their rests, which later requests may pass
        pool.on_stop = self._stop
        threading.Thread(target=self._send_all, name="tokenloom-send", daemon=True).start()

    def submit(self, requests: Sequence[EngineRequest], sink: Sink) -> None:
        with self._lock:
            if self._pool.stop_reason is not None:
                raise EngineStoppedError(self._pool.stop_reason)
            if refusal := self._pool.refusal:
                raise EngineUnavailableError(refusal)
            requests = self._stamp(requests)
            for request in requests:
                self._ledger.open(request, sink)
            self._outbox.put(partial(self._route, requests))

    def abort(self, request_ids: Sequence[RequestId]) -> None:
        for replica, own in self._ledger.close(request_ids).items():
            if isinstance(replica, Replica):  # the others have not been sent
                self._outbox.put(partial(replica.process.send, Abort(own)))

    def call(self, message: Call) -> Future[Any]:
        answer = Future[Any]()
        with self._lock:
            if isinstance(message, Stop):
                self._stop(message.reason)
                answer.set_result(None)
            elif self._pool.stop_reason is not None:
                answer.set_exception(EngineStoppedError(self._pool.stop_reason))
            else:
                self._unanswered.add(answer)
                answer.add_done_callback(self._unanswered.discard)
                self._outbox.put(partial(self._send_call, message, answer))
        return answer

    def info(self) -> EngineInfo:
        return self._pool.info

    def stats(self) -> EngineStats:
        return self._pool.stats()

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._pool.stop_reason = self._pool.stop_reason or reason
            error = EngineStoppedError(self._pool.stop_reason)
            for owner in list(self._ledger.choices_of):
                self._ledger.fail(error, owner)
            for answer in list(self._unanswered):
                settle(answer, error)

    def _send_all(self) -> None:
        pause = 0.0
        try:
            while True:
                try:
                    send = self._outbox.get(timeout=pause if self._lists else None)
                except Empty:
                    send = partial(self._route, self._lists.popleft())
                started = time.thread_time()
                send()
                pause = PAUSE * (time.thread_time() - started)
        except Exception as error:
            logger.exception("A message could not be sent to the engine")
            self._pool.fail(f"a message could not be sent ({type(error).__name__})")

    def _route(self, requests: Sequence[EngineRequest]) -> None:
        pool, routed = self._pool, defaultdict[Replica, list[EngineRequest]](list)
        if rest := requests[REQUESTS_PER_MESSAGE:]:
            self._lists.append(rest)
        for request in requests[:REQUESTS_PER_MESSAGE]:
            hashes = self._router.page_hashes(request)
            with self._lock:
                loads = {each: self._ledger.choices_of[each] for each in pool.serving(request.lora)}
                if not loads:
                    refusal = pool.refusal or f"no replica has the adapter {request.lora!r} for now"
                    self._ledger.fail_these([request.id], EngineUnavailableError(refusal))
                elif self._ledger.move(request.id, chosen := self._router.choose(hashes, loads)):
                    routed[chosen].append(request)
                    pool.requests[chosen.index] += 1
        for replica, own in routed.items():
            replica.process.send(Submit(own))
        for replica in self._known - (live := set(pool.live)):
            self._router.forget(replica)
        self._known = live

    def _send_call(self, message: Call, answer: Future[Any]) -> None:
        while self._lists and not isinstance(message, CompileGrammar):
            self._route(self._lists.popleft())
        entries = entries_of(message) if isinstance(message, Operation) else {}
        with self._lock:
            replicas, conclude = self._pool.live, _first
            if not replicas or answer.done():
                settle(answer, EngineUnavailableError(NO_REPLICA))
                return
            if isinstance(message, CompileGrammar):  # any replica can build on its answer
                replicas = [min(replicas, key=self._ledger.choices_of.__getitem__)]
            elif isinstance(message, AbortRequests):
                conclude = _total
            elif isinstance(message, Operation):
                # One replica may have begun, so they must all go through with it.
                if self._pool.size > 1 and not answer.set_running_or_notify_cancel():
                    return
                message, conclude = self._begin(message, entries, replicas)
            asked = {replica: replica.process.ask(message) for replica in replicas}
        results: dict[Replica, Any] = {}

        def collect(replica: Replica, own: Future[Any]) -> None:
            with self._lock:
                results[replica] = own.result()
                if len(results) == len(asked):
                    settle(answer, conclude(results))

        for replica, (own, cancel) in asked.items():
            own.add_done_callback(partial(collect, replica))
            answer.add_done_callback(lambda _, cancel=cancel: answer.cancelled() and cancel())

    def _begin(
        self, operation: Operation, entries: dict[Key, Entry | None], replicas: list[Replica]
    ) -> tuple[Operation, Callable[[dict[Replica, Any]], Any]]:
        """Returns the operation to send, and a function of the results that gives its answer."""
        self._pool.pending_operations += 1
        number = 0
        if isinstance(operation, UpdateWeights):  # a restarted replica would count from 0
            number = 1 + max([self._updates, *self._pending_updates])
            self._pending_updates.add(number)
            if operation.version is None:
                operation = replace(operation, version=number)
            entries = {
                key: entry and replace(entry, operation=operation) for key, entry in entries.items()
            }
        for replica in replicas if isinstance(operation, _EMPTIES_THE_CACHE) else ():
            self._router.forget(replica)

        def conclude(results: dict[Replica, Any]) -> Any:
            result = self._conclude(entries, results)
            if number:
                self._pending_updates.remove(number)
                self._updates = max(self._updates, number * (not isinstance(result, Exception)))
            self._pool.pending_operations -= 1
            return result

        return operation, conclude

    def _conclude(self, entries: dict[Key, Entry | None], results: dict[Replica, Any]) -> Any:
        """The replicas that were up to date decide. One that fails where another does not is
        restarted, so that it catches up.
        """
        pool = self._pool
        alive = [each for each in results if not each.process.has_ended] or list(results)
        judges = [each for each in alive if all(pool.is_current(each, key) for key in entries)]
        succeeded = [each for each in results if not isinstance(results[each], Exception)]
        for replica in succeeded:
            record(replica.journal, entries)
        if not (agreeing := [each for each in judges or alive if each in succeeded]):
            return results[(judges or alive)[0]]
        record(pool.journal, entries)
        for replica in set(judges) - set(agreeing):
            replica.process.kill(f"it failed where the others did not: {results[replica]}")
        return results[agreeing[0]]


_EMPTIES_THE_CACHE = UpdateWeights | Sleep | ResetPrefixCache


def _first(results: dict[Replica, Any]) -> Any:
    return next(iter(results.values()))


def _total(results: dict[Replica, Any]) -> int:
    return sum(count for count in results.values() if isinstance(count, int))
