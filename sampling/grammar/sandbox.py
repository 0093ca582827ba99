"""Runs `Jobs` in child processes, since a thread inside xgrammar or `re` cannot be stopped.

One parent process imports xgrammar and reads the vocabulary, which takes seconds, and then forks a
worker whenever it is handed a socket. A worker that exceeds its time or memory dies, and costs only
its own job.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..constraints import GrammarError

WORKER_BYTES = 2 * 2**30
RECURSION_LIMIT = 5000
NICENESS = 5  # behind the engine's threads, but never starved by them


class WorkerDiedError(GrammarError):
    pass


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pid = connection.recv()  # awaited here, so a failure to start is not blamed on a job

    def run(
        self, seconds: float, job: str, *arguments: Any, wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        """Call a method of `Jobs`, with that much CPU time. Raises `GrammarError`."""
        try:
            self._connection.send((seconds, job, arguments))
            while not self._connection.poll(0.05):
                if not wanted():
                    os.kill(self._pid, signal.SIGKILL)
                    raise EOFError
            result = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerDiedError(
                f"it takes more than {seconds:.0f} seconds or {WORKER_BYTES >> 30} GiB"
            ) from None
        if isinstance(result, GrammarError):
            raise result
        return result

    @property
    def alive(self) -> bool:
        """An idle worker sends nothing, so a readable connection means that it has died."""
        return not (self._connection.closed or self._connection.poll())

    def close(self) -> None:
        self._connection.close()


class Sandbox:
    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._lock = threading.Lock()
        self._parent: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._closed = False

    def fork(self) -> Worker:
        """Waits for the parent to start, or to start again if it has died."""
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if self._closed:
                raise EOFError("the sandbox is closed")
            if self._parent is None or self._control is None or self._parent.poll() is not None:
                self._parent, self._control = self._start()
            socket.send_fds(self._control, [b"f"], [theirs.fileno()])
            ours.setblocking(True)
            connection = Connection(ours.detach())
        return Worker(connection)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._parent is not None and self._control is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._parent.pid, signal.SIGKILL)
                self._parent.wait()
                self._control.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        # Libraries start no threads, which would not survive a fork. Its own session keeps a
        # terminal's Ctrl-C away; it ends when its socket closes.
        environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        with theirs:
            parent = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as s; s.serve_forks()"],
                stdin=theirs.fileno(),
                env=os.environ | environment,
                start_new_session=True,
            )
        with Connection(os.dup(ours.fileno())) as connection:
            connection.send(self._pieces)
        return parent, ours


def serve_forks() -> None:
    """The main function of the parent process."""
    with contextlib.suppress(EOFError, OSError), Connection(os.dup(0)) as connection:
        pieces, control = connection.recv(), socket.socket(fileno=0)
        from .worker import Jobs

        jobs = Jobs(pieces)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the workers
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    connection.close()
                    control.close()
                    _work(jobs, Connection(descriptors[0]))
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    os.killpg(os.getpid(), signal.SIGKILL)  # it leads its own group, so the workers die too


def _work(jobs: Any, connection: Connection) -> None:
    import resource

    os.nice(NICENESS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # xgrammar's warnings quote users' text
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):  # only Linux has both the figure and the limit
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + WORKER_BYTES, mapped + WORKER_BYTES))
    sys.setrecursionlimit(RECURSION_LIMIT)
    sys.set_int_max_str_digits(0)
    connection.send(os.getpid())
    while True:
        seconds, job, arguments = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF's default action kills the worker
        try:
            result = getattr(jobs, job)(*arguments)
        except GrammarError as error:
            result = error
        except RecursionError:
            result = GrammarError("it is nested too deeply")
        except Exception as error:
            result = GrammarError(f"it could not be processed ({type(error).__name__})")
        connection.send(result)
