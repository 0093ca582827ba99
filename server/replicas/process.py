"""One life of a replica, as the front end holds it."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from ...engine.errors import EngineUnavailableError, StartupError
from ...engine.messages import Call, EngineOutput, to_output
from ...engine.stats import EngineStats
from ...engine.stream import is_backed_up
from .link import Ask, Failed, Link, Ready, Start
from .placement import Placement

COMMAND = [sys.executable, "-P", "-m", f"{__package__}.worker"]
POLL_SECONDS = 0.02
CLOSE_SECONDS = 10
DIED = "the replica that had this request died; try again"


class ReplicaProcess:
    """One thread creates it, and then calls `receive` and `relay`. On Linux the process dies with
    that thread. Any thread may call the rest.
    """

    def __init__(self, start: Start, placement: Placement) -> None:
        is_short = len(tempfile.gettempdir()) < 70  # a socket's path may have about 100 bytes
        self._folder = tempfile.mkdtemp(prefix="tokenloom-", dir=None if is_short else "/tmp")
        self._link = Link(self._folder, "front")
        self.send = self._link.send
        self._process = _spawn([*COMMAND, self._folder], placement)
        self.pid = self._process.pid
        self.send(start._replace(host_memory=placement.host_memory))
        self._patience = start.config.step_timeout / POLL_SECONDS
        self._asked: dict[int, Future[Any]] | None = {}  # `None` once it has ended
        self._next_ticket, self._lock = itertools.count().__next__, threading.Lock()
        self.stats = EngineStats()
        self._killed_for: str | None = None

    def receive(self) -> Any:
        """The next message of its start-up, or None if it has exited well."""
        while (message := self._link.receive(POLL_SECONDS)) is None:
            if self._process.poll() is not None:
                message = self._link.receive(POLL_SECONDS)
                break
        shutil.rmtree(self._folder, ignore_errors=True)
        if isinstance(message, Failed):
            raise StartupError(message.reason)
        if message is None and self._process.returncode:
            raise StartupError(self.cause_of_death)
        if isinstance(message, Ready):
            self.stats = message.stats
        return message

    def relay(self, deliver: Callable[[Iterable[EngineOutput]], None]) -> None:
        """Passes on what it sends, until it has exited. One that falls silent is killed."""
        latest = silent_polls = 0  # polls are counted, so a suspended server does not look stalled
        while (report := self._link.receive(POLL_SECONDS)) or self._process.poll() is None:
            if report is None:
                if (silent_polls := silent_polls + 1) > self._patience:
                    self.kill("the engine's process has not answered within --step-timeout")
                continue
            silent_polls = 0
            if report.stats and report.number > latest:
                self.stats, latest = report.stats, report.number
            deliver(map(to_output, report.outputs))
            while report.outputs and is_backed_up():  # the link then fills, and the engine waits
                time.sleep(0.001)
            if report.answer and self._asked:
                ticket, result = report.answer
                self._asked.pop(ticket).set_result(result)

    def ask(self, message: Call) -> tuple[Future[Any], Callable[[], None]]:
        """Returns a future of the call's result or error, and a function that cancels the call."""
        answer, ticket = Future[Any](), self._next_ticket()
        with self._lock:
            if self._asked is None:
                answer.set_result(EngineUnavailableError(DIED))
            else:
                self._asked[ticket] = answer
        self.send(Ask(ticket, message))
        return answer, lambda: self.send(Ask(ticket, None))

    @property
    def has_ended(self) -> bool:
        return self._asked is None

    @property
    def cause_of_death(self) -> str:
        code = self._process.returncode
        how = f"got {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return self.stats.failure or self._killed_for or f"the engine's process {how}"

    def kill(self, reason: str) -> None:
        self._killed_for = reason
        self._process.kill()

    def ask_to_exit(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> None:
        """Ends the process, if it still runs, and fails the calls that it has not answered."""
        self.ask_to_exit()
        try:
            self._process.wait(CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._link.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        with self._lock:
            asked, self._asked = self._asked or {}, None
        for answer in asked.values():
            answer.set_result(EngineUnavailableError(DIED))


def _spawn(command: list[str], placement: Placement) -> subprocess.Popen[bytes]:
    """It has a process group of its own, so that a terminal's Ctrl-C reaches only the front end."""
    own_cores = None
    if placement.cores and sys.platform == "linux":  # a process starts with its thread's cores
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, placement.cores)
    try:
        environment = os.environ | placement.variables
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0)
    finally:
        if own_cores and sys.platform == "linux":
            os.sched_setaffinity(0, own_cores)
