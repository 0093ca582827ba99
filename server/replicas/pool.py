"""Starts the replicas, restarts those that die, and adds up their stats."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field, replace

from ...engine.errors import EngineUnavailableError, StartupError
from ...engine.ledger import Ledger
from ...engine.messages import EngineInfo, UnloadLora, UpdateWeights
from ...engine.stats import NO_REPLICA, EngineStats, ReplicaStats
from .journal import (
    WEIGHTS,
    Entry,
    Journal,
    Key,
    adapter_key,
    at_start,
    differences,
    files_in,
    record,
)
from .link import Ready, Start
from .placement import Placement
from .process import DIED, POLL_SECONDS, ReplicaProcess

logger = logging.getLogger(__name__)

LONGEST_WAIT = 60  # seconds before a restart; the wait doubles with each short life


@dataclass(eq=False)
class Replica:
    index: int
    process: ReplicaProcess
    journal: Journal = field(default_factory=dict)  # what this process has been through


class Pool:
    """Each replica has a thread. A lone one is not restarted: its failure is the server's."""

    def __init__(self, start: Start, placements: list[Placement]) -> None:
        self.size, self.ledger = len(placements), Ledger()
        self.lock = self.ledger.lock
        self.live: list[Replica] = []  # these get every operation; the list is replaced, not edited
        self._model_files = files_in(start.config.model)
        self._at_start = at_start(start.config.lora_modules or {})
        self.journal: Journal = dict(self._at_start)
        self.pending_operations = 0
        self.requests, self._restarts = [0] * self.size, [0] * self.size
        self.stop_reason: str | None = None
        self.on_stop: Callable[[str], None] = lambda _: None
        self._failure: str | None = None
        self._retired = EngineStats()  # the counters of replicas that have died
        self._state = EngineStats()  # the latest of a replica that could serve
        self._processes: dict[int, ReplicaProcess] = {}
        self._closing, self._joined = threading.Event(), Future[bool]()
        self._started = [Future[Ready | None]() for _ in placements]
        self._threads = [
            threading.Thread(target=self._supervise, args=[index, start, own], daemon=True)
            for index, own in enumerate(placements)
        ]
        for thread in self._threads:
            thread.start()

    def is_leader(self) -> bool:
        """Waits until this host has joined its slice. Raises `StartupError`."""
        return self._joined.result()

    def wait_until_started(self) -> None:
        """On a follower, it returns when the leader has stopped. Raises `StartupError`."""
        if ready := [own for each in as_completed(self._started) if (own := each.result())]:
            self.ready = min(ready, key=lambda each: each.info.max_model_len)
            slots = sum(each.info.max_num_seqs for each in ready)
            self.info: EngineInfo = replace(self.ready.info, max_num_seqs=slots)

    def is_current(self, replica: Replica, key: Key) -> bool:
        return replica.journal.get(key) is self.journal.get(key)

    def serving(self, adapter: str | None = None) -> list[Replica]:
        keys = [WEIGHTS] if adapter is None else [WEIGHTS, adapter_key(adapter)]
        return [
            replica
            for replica in self.live
            if not (replica.process.stats.refusal or replica.process.stats.failure)
            and all(self.is_current(replica, key) for key in keys)
        ]

    @property
    def refusal(self) -> str | None:
        """Why no replica takes requests for now."""
        reasons = (replica.process.stats.refusal for replica in self.live)
        return None if self.serving() else next(filter(None, reasons), NO_REPLICA)

    def stats(self) -> EngineStats:
        with self.lock:
            current = [replica for replica in self.live if self.is_current(replica, WEIGHTS)]
            # The state, such as the adapters' names, is that of the replica with the best one.
            best = min(self.serving() or current, key=self._lag, default=None)
            self._state = best.process.stats if best else self._state
            total = self._state.snapshot() if best else self._state.without_counts()
            for replica in self.live:
                if replica is not best:
                    total.add(replica.process.stats)
            total.add(self._retired)
            total.cache_usage /= len(self.live) or 1
            total.replicas = tuple(
                ReplicaStats(any(each.index == index for each in current), *counts)
                for index, counts in enumerate(zip(self.requests, self._restarts, strict=True))
            )
            unfinished = self.ledger.unfinished
        return replace(total, stop_reason=self.stop_reason, failure=self._failure, **unfinished)

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self.stop_reason = self.stop_reason or reason
        self.on_stop(reason)

    def close(self) -> None:
        with self.lock:
            self._closing.set()
            self.on_stop("the engine is closed")
            for process in self._processes.values():
                process.ask_to_exit()
        for thread in self._threads:
            thread.join()

    def _lag(self, replica: Replica) -> int:
        return len(differences(replica.journal, self.journal))

    def _supervise(self, index: int, start: Start, placement: Placement) -> None:
        if self.size > 1:
            config = replace(start.config, profile_dir=None) if index else start.config
            start = start._replace(config=config, name=f"replica {index}")
        started, wait = self._started[index], 0.0
        while not self._closing.wait(wait):
            born = time.monotonic()
            try:
                cause = self._live_once(index, start, placement)
            except Exception as error:
                cause = str(error)
                if not started.done():
                    with self.lock:
                        for each in started, self._joined:
                            if not each.done():
                                each.set_exception(error)
                    return
            if cause is None or self._closing.is_set():
                return
            if self.size == 1:
                self.fail(cause)
                return
            is_short = time.monotonic() - born < LONGEST_WAIT
            wait = min(2 * wait or 0.5, LONGEST_WAIT) if is_short else 0
            logger.error("Replica %d has died, and restarts in %g s: %s", index, wait, cause)

    def _live_once(self, index: int, start: Start, placement: Placement) -> str | None:
        """Returns why the process ended, or None if it was a follower's and ended well."""
        started, journal = self._started[index], dict(self._at_start)
        if started.done() and journal:  # a restart loads its adapters as it catches up
            config, journal = replace(start.config, lora_modules=None, enable_lora=True), {}
            start = start._replace(config=config)
        replica = Replica(index, process := ReplicaProcess(start, placement), journal)
        try:
            with self.lock:
                self._processes[index] = process
                if self._closing.is_set():
                    return None
            is_leader = process.receive().is_leader
            with self.lock:
                if not self._joined.done():
                    self._joined.set_result(is_leader)
            if (ready := process.receive()) is None:
                started.set_result(None)
                return None
            if not started.done():
                self._go_live(replica)
                started.set_result(ready)
            elif ready.info.max_model_len < self.info.max_model_len:
                raise StartupError("its cache is now too small for the server's context")
            else:
                if files_in(model := start.config.model) != self._model_files or (
                    _commit_of(ready) != _commit_of(self.ready)
                ):
                    journal[WEIGHTS] = Entry(UpdateWeights(model))
                threading.Thread(target=self._catch_up, args=[replica], daemon=True).start()
            process.relay(self.ledger.deliver)
            if self.size == 1 and not self._closing.is_set():
                self.fail(process.cause_of_death)
            return process.cause_of_death
        finally:
            process.close()
            self._retire(replica)

    def _go_live(self, replica: Replica) -> None:
        with self.lock:
            if not replica.process.has_ended:
                self.live = [*self.live, replica]
                logger.info(
                    "Replica %d is ready, as process %d", replica.index, replica.process.pid
                )

    def _retire(self, replica: Replica) -> None:
        with self.lock:
            if replica in self.live:
                self.stats()  # it notes the state, in case this is the last replica
                self.live = [each for each in self.live if each is not replica]
                last = replica.process.stats
                self._retired.add(replace(last, running=0, waiting=0, cache_usage=0))
            self._restarts[replica.index] += 1
            self._retired.finished["error"] += self.ledger.fail(
                EngineUnavailableError(DIED), replica
            )
            del self.ledger.choices_of[replica]

    def _catch_up(self, replica: Replica) -> None:
        """Replays the journal, until a moment at which no operation is under way.

        What cannot be replayed keeps it from the requests that need that, until it is set again.
        """
        tried: set[tuple[Key, Entry | None]] = set()
        while not replica.process.has_ended:
            with self.lock:
                keys = differences(replica.journal, self.journal)
                due = [each for key in keys if (each := (key, self.journal.get(key))) not in tried]
                if not (due or self.pending_operations):
                    self._go_live(replica)
                    return
            for key, entry in due:
                tried.add((key, entry))
                if fault := _replay(replica.process, key, entry):
                    what = "the weights" if key == WEIGHTS else repr(key[1])
                    logger.error(
                        "Replica %d lacks %s until the next load: %s", replica.index, what, fault
                    )
                else:
                    record(replica.journal, {key: entry})
            time.sleep(POLL_SECONDS)


def _commit_of(ready: Ready) -> str | None:
    """That of a model from the hub."""
    folder = ready.tokenizer_folder
    return folder.name if folder.parent.name == "snapshots" else None


def _replay(process: ReplicaProcess, key: Key, entry: Entry | None) -> str | None:
    """Returns why it could not, if so."""
    result = None
    if entry is None and key == WEIGHTS:
        return "the model's files have changed since the server started"
    if entry is None or entry.can_be_replayed:
        result = process.ask(entry.operation if entry else UnloadLora(key[1]))[0].result()
    if isinstance(result, Exception):
        return str(result)
    return None if entry is None or entry.can_be_replayed else "the files have changed"
