"""The messages between the front end and a replica's process, and the sockets that carry them."""

import pickle
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import zmq

from ...engine.config import EngineConfig, SliceConfig
from ...engine.messages import Call, EngineInfo, EngineRequest, RequestId
from ...engine.stats import EngineStats

LINGER_MS = 1000  # a last message gets this long to leave
QUEUED_REPORTS, QUEUED_BYTES = 2, 2**15  # a new request's tokens wait behind these


class Start(NamedTuple):
    config: EngineConfig
    slice_config: SliceConfig
    expects_updates: bool
    name: str = ""  # for its lines in the log
    host_memory: int | None = None  # its share of the bytes, if it runs on a CPU


class Submit(NamedTuple):
    requests: Sequence[EngineRequest]


class Abort(NamedTuple):
    request_ids: Sequence[RequestId]


class Ask(NamedTuple):
    ticket: int
    message: Call | None  # `None` cancels the ticket's call


class Joined(NamedTuple):
    """The first message back."""

    is_leader: bool


class Ready(NamedTuple):
    info: EngineInfo
    tokenizer_folder: Path
    page_size: int
    cached_pages: int  # about the most that its prefix cache holds
    stats: EngineStats


class Failed(NamedTuple):
    """It did not start."""

    reason: str


class Report(NamedTuple):
    """Every message after `Ready`. One with only `stats` also shows that the process is alive."""

    outputs: Sequence[tuple[Any, ...]] = ()  # `EngineOutput`s, which pickle faster as plain tuples
    stats: EngineStats | None = None
    number: int = 0  # stats with a lower one are older
    answer: tuple[int, Any] | None = None  # a ticket, and its result or error


class Link:
    """Any thread may send, and only one may receive. Only an engine ever waits to send.

    Messages are pickled, so `folder` must be closed to other users. It can go once each side has
    heard from the other.
    """

    def __init__(self, folder: str, side: Literal["front", "engine"]) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0 if side == "front" else QUEUED_REPORTS)
        self._context.setsockopt(zmq.RCVHWM, QUEUED_REPORTS if side == "front" else 0)
        if side == "engine":
            self._context.setsockopt(zmq.SNDBUF, QUEUED_BYTES)
        self._in, self._out = self._context.socket(zmq.PULL), self._context.socket(zmq.PUSH)
        self._in.bind(f"ipc://{folder}/{side}")
        self._out.connect(f"ipc://{folder}/{'engine' if side == 'front' else 'front'}")
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            if not self._out.closed:
                self._out.send(data)

    def receive(self, seconds: float) -> Any:
        """Returns None if nothing comes in time."""
        return pickle.loads(self._in.recv()) if self._in.poll(int(1000 * seconds)) else None

    def close(self, *, flush: bool = False) -> None:
        with self._sending:
            self._context.destroy(linger=LINGER_MS * flush)
