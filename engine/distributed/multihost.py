"""Runs several hosts as one engine: the leader schedules, and the followers replay its commands.

Commands travel over a TCP connection to each follower, not through the devices. An idle slice
therefore never blocks in a collective, and a dead host shows at once as a closed connection.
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


def exit_now(reason: str) -> NoReturn:
    """Exit without clean-up, which would wait for the lost host or for a stuck device."""
    logger.error("Exiting: %s", reason)
    os._exit(1)


class Hosts:
    """The hosts that run one engine, like a process group.

    This base class is a single host, whose collectives are trivial. `Leader` and `Follower` are the
    members of a multi-host slice, and all of them must call each collective in the same order.
    """

    is_leader = True
    host_memory: int | None = None  # the engine's bytes, where replicas share a CPU's memory

    def __init__(self, devices: Sequence[Any] = ()) -> None:
        """Without `devices`, the engine may use all of this host's."""
        self.on_host_lost: Callable[[str], Any] = exit_now
        self._devices = list(devices)

    def devices(self) -> list[Any]:
        return self._devices or find_devices()

    def all_reduce_min(self, value: int) -> int:
        """The smallest `value` that any host passed. It must not be negative."""
        return value

    def barrier(self) -> None:
        """Wait until every host has got this far."""
        self.all_reduce_min(0)

    def check_same_on_all_hosts(self, what: str, description: str) -> None:
        """Raise a `StartupError` that names `what`, unless all hosts pass one `description`."""

    def broadcast_command(self, command: int, arrays: Sequence[np.ndarray]) -> None:
        """On the leader, send an executor command and its int32 arguments to every follower."""

    def receive_commands(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        """On a follower, yield the leader's commands until the leader closes."""
        yield from ()

    def close(self) -> None:
        pass


class _MultiHost(Hosts):
    def devices(self) -> list[Any]:
        return jax.devices()

    def all_reduce_min(self, value: int) -> int:
        return min(map(int.from_bytes, all_gather_bytes(value.to_bytes(8))))

    def check_same_on_all_hosts(self, what: str, description: str) -> None:
        if len(set(all_gather_bytes(hashlib.sha256(description.encode()).digest()))) > 1:
            raise StartupError(f"the hosts differ in {what}; run the same command on each")


class Leader(_MultiHost):
    def __init__(self, links: dict[str, socket.socket]) -> None:
        """`links` has a connection to each follower, under the name that messages give it."""
        super().__init__()
        self._links, self._closing = list(links.values()), False
        for name, link in links.items():
            threading.Thread(target=self._watch, args=[name, link], daemon=True).start()

    def broadcast_command(self, command: int, arrays: Sequence[np.ndarray]) -> None:
        # A frame is all int32: command, array count, then each array's rank, shape and data.
        words = [np.array([command, len(arrays)], np.int32)]
        for array in arrays:
            words += [np.array([array.ndim, *array.shape], np.int32), array]
        frame = b"".join(part.tobytes() for part in words)
        for link in self._links:
            link.sendall(frame)

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self.broadcast_command(_STOP, [])

    def _watch(self, name: str, link: socket.socket) -> None:
        with suppress(OSError):
            link.recv(1)  # a follower sends nothing, so this returns only when it is gone
        if not self._closing:
            self.on_host_lost(f"{name} of the slice was lost")


class Follower(_MultiHost):
    is_leader = False

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._inbox: SimpleQueue[tuple[int, list[np.ndarray]]] = SimpleQueue()
        # A separate thread reads, to notice a dead leader even while a collective blocks this one.
        threading.Thread(target=self._read, args=[link.makefile("rb")], daemon=True).start()
        self._link = link

    def receive_commands(self) -> Iterator[tuple[int, list[np.ndarray]]]:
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
            self.on_host_lost("the leader was lost")


def all_gather_bytes(data: bytes) -> list[bytes]:
    """Every host's `data`, sent through the devices. All have one length, a multiple of 4."""
    return [row.tobytes() for row in multihost_utils.process_allgather(np.frombuffer(data, "<u4"))]
