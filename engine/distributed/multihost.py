"""Several hosts as one engine: the leader schedules, and the followers replay its commands.

Commands go over a TCP link to each follower, not through the devices. So an idle slice waits in no
collective, and a dead host shows at once as a closed link.
"""

import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..errors import StartupError
from .devices import find_devices

logger = logging.getLogger(__name__)

_STOP = -1


def die(reason: str) -> NoReturn:
    """Exit without clean-up, which would wait for the lost host or for a stuck device."""
    logger.error("Exiting: %s", reason)
    os._exit(1)


class Hosts:
    """One host, alone. Start-up asks it the questions that a slice must answer together."""

    leads = True

    def __init__(self) -> None:
        self.on_loss: Callable[[str], Any] = die

    def devices(self) -> list[Any]:
        return find_devices()

    def least(self, value: int) -> int:
        return value

    def check_alike(self, what: str, description: str) -> None:
        pass

    def announce(self, command: int, arrays: Sequence[np.ndarray]) -> None:
        pass

    def commands(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        yield from ()

    def close(self) -> None:
        pass


class _Slice(Hosts):
    def devices(self) -> list[Any]:
        return jax.devices()

    def least(self, value: int) -> int:
        return min(map(int.from_bytes, from_all_hosts(value.to_bytes(8))))

    def check_alike(self, what: str, description: str) -> None:
        if len(set(from_all_hosts(hashlib.sha256(description.encode()).digest()))) > 1:
            raise StartupError(f"the hosts differ in {what}; run the same command on each")


class Leader(_Slice):
    def __init__(self, links: list[socket.socket]) -> None:
        super().__init__()
        self._links, self._closing = links, False
        for link in links:
            threading.Thread(target=self._watch, args=[link], daemon=True).start()

    def announce(self, command: int, arrays: Sequence[np.ndarray]) -> None:
        words = [np.array([command, len(arrays)], np.int32)]
        for array in arrays:
            words += [np.array([array.ndim, *array.shape], np.int32), array]
        frame = b"".join(part.tobytes() for part in words)
        for link in self._links:
            link.sendall(frame)

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self.announce(_STOP, [])

    def _watch(self, link: socket.socket) -> None:
        with suppress(OSError):
            link.recv(1)  # a follower sends nothing, so this returns only when it is gone
        if not self._closing:
            self.on_loss("a host of the slice was lost")


class Follower(_Slice):
    leads = False

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._inbox: SimpleQueue[tuple[int, list[np.ndarray]]] = SimpleQueue()
        # A thread of its own reads, so the leader's end is seen even from inside a collective.
        threading.Thread(target=self._read, args=[link.makefile("rb")], daemon=True).start()
        self._link = link

    def commands(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        while (message := self._inbox.get())[0] != _STOP:
            yield message

    def _read(self, stream: BinaryIO) -> None:
        def words(*shape: int) -> np.ndarray:
            return np.frombuffer(stream.read(4 * int(np.prod(shape))), np.int32).reshape(shape)

        command = None
        try:
            while command != _STOP:
                command, count = words(2).tolist()
                self._inbox.put((command, [words(*words(words(1)[0])) for _ in range(count)]))
        except (OSError, ValueError):
            self.on_loss("the leader was lost")


def from_all_hosts(data: bytes) -> list[bytes]:
    return [row.tobytes() for row in multihost_utils.process_allgather(np.frombuffer(data, "<u4"))]
