"""A replica's process. It runs one engine for the front end that started it, and ends with that."""

import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from ...engine.client import EngineClient
from ...engine.distributed.devices import set_gpu_share
from ...engine.distributed.multihost import exit_now
from ...engine.distributed.rendezvous import join
from ...engine.engine import follow, start_engine
from ...engine.errors import GenerationError, StartupError
from ...engine.messages import Ending, EngineOutput, EngineRequest
from ...engine.stats import EngineStats
from ..logs import log_to_stderr
from .link import Abort, Ask, Failed, Joined, Link, Ready, Report, Start, Submit

REPORT_SECONDS = 0.1
CLOSE_SECONDS = 3
NICENESS = 10
_PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, link: Link, engine: EngineClient) -> None:
        self._link, self._engine = link, engine
        self._asked: dict[int, Future[Any]] = {}
        self._next_number = itertools.count(1).__next__

    def serve(self, until: threading.Event) -> None:
        next_report = 0.0
        while not until.is_set():
            match self._link.receive(REPORT_SECONDS):
                case Submit(requests):
                    self._submit(requests)
                case Abort(request_ids):
                    self._engine.abort(request_ids)
                case Ask(ticket, None):
                    self._asked.get(ticket, Future()).cancel()
                case Ask(ticket, message) if message:
                    self._asked[ticket] = answer = self._engine.call(message)
                    answer.add_done_callback(partial(self._answer, ticket))
            if (now := time.monotonic()) >= next_report:
                next_report = now + REPORT_SECONDS
                if self._report().failure:
                    return

    def _submit(self, requests: Sequence[EngineRequest]) -> None:
        try:
            self._engine.submit(requests, self._send_outputs)
        except GenerationError as error:
            ending = Ending("error", error=error.with_traceback(None))
            choices = [(each.id, choice) for each in requests for choice in range(each.params.n)]
            self._send_outputs([EngineOutput(*choice, ending=ending) for choice in choices])

    def _send_outputs(self, outputs: list[EngineOutput]) -> None:
        """Endings bring the stats along, so a client that has its reply finds it counted."""
        plain = list(map(tuple, outputs))
        if any(output.ending for output in outputs):
            self._report(outputs=plain)
        else:
            self._link.send(Report(plain))

    def _answer(self, ticket: int, answer: Future[Any]) -> None:
        del self._asked[ticket]
        cancelled = GenerationError("the call was cancelled") if answer.cancelled() else None
        self._report(answer=(ticket, cancelled or answer.exception() or answer.result()))

    def _report(self, **fields: Any) -> EngineStats:
        """Several threads report, so each report is numbered before its stats are read."""
        number, stats = self._next_number(), self._engine.stats()
        self._link.send(Report(stats=stats, number=number, **fields))
        return stats


def _follow_the_parent(serving: threading.Event, orphaned: threading.Event) -> None:
    """The parent holds the other end of stdin, so that ends when the parent closes it or dies."""
    while os.read(0, 1):
        pass
    orphaned.set()
    time.sleep(CLOSE_SECONDS * serving.is_set())
    os._exit(1)


def _run(link: Link, start: Start, serving: threading.Event, orphaned: threading.Event) -> None:
    config = start.config
    set_gpu_share(config)  # joining opens the devices
    hosts = join(start.slice_config)
    hosts.host_memory = start.host_memory
    link.send(Joined(hosts.is_leader))
    if not hosts.is_leader:
        follow(config, hosts, expects_updates=start.expects_updates)
        return
    engine = start_engine(config, hosts, expects_updates=start.expects_updates)
    engine.start_grammar_compiler()
    gc.collect()
    gc.freeze()
    serving.set()
    size, client = engine.layout.limits.page_size, engine.client
    pages = max(engine.layout.cache_tokens, client.info().max_model_len) // size
    pages *= config.enable_prefix_caching
    link.send(Ready(client.info(), engine.tokenizer_folder, size, pages, client.stats()))
    Worker(link, client).serve(until=orphaned)
    if failure := client.stats().failure:
        link.close(flush=True)
        exit_now(failure)
    engine.close()
    hosts.close()


def main() -> None:
    if sys.platform == "linux":  # it works even if a native call never gives the interpreter back
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for each in signal.SIGINT, signal.SIGTERM:  # the front end needs this process while it drains
        signal.signal(each, lambda *_: None)
    events = threading.Event(), threading.Event()
    threading.Thread(target=_follow_the_parent, args=events, daemon=True).start()
    link = Link(sys.argv[1], "engine")
    while (start := link.receive(1)) is None:
        pass
    log_to_stderr(start.name)
    if start.host_memory:  # replicas on a CPU fill every core, and the front end feeds them all
        os.nice(NICENESS)
    try:
        _run(link, start, *events)
    except StartupError as error:
        link.send(Failed(str(error)))
        link.close(flush=True)
        os._exit(1)  # a normal exit would wait for the other hosts of a slice
    link.close()


if __name__ == "__main__":
    main()
