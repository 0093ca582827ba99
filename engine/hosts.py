"""Several hosts as one engine: the leader schedules, and the followers replay its commands.

Commands go over a TCP link to each follower, not through the devices. So an idle slice waits in no
collective, and a dead host shows at once as a closed link.
"""

import hashlib
import logging
import os
import re
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from .device import find_devices, has_tpu, keep_libtpu_offline
from .errors import StartupError, first_line

logger = logging.getLogger(__name__)

JOIN_SECONDS = 300
SILENCE_SECONDS = 20  # after which a machine that answers no packet counts as dead
_STOP = -1
_INVITATION = struct.Struct("!?32sH61s")  # leads, secret, port, address


@dataclass(frozen=True, kw_only=True)
class SliceConfig:
    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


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
        return min(map(int.from_bytes, _from_all_hosts(value.to_bytes(8))))

    def check_alike(self, what: str, description: str) -> None:
        if len(set(_from_all_hosts(hashlib.sha256(description.encode()).digest()))) > 1:
            raise StartupError(f"the hosts differ in {what}; run the same command on each")


class _Leader(_Slice):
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


class _Follower(_Slice):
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


def join(config: SliceConfig) -> Hosts:
    """With no flags, a TPU VM finds its slice by itself, and any other machine is alone."""
    given = [value is not None for value in vars(config).values()]
    if not any(given) and not has_tpu():
        return Hosts()
    if any(given):
        _check(config, all(given))
        if not has_tpu():
            keep_libtpu_offline()
            # A host that finds a program in its cache would never do its share of the tuning.
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}"
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    logger.info("Waiting for the other hosts")
    try:
        jax.distributed.initialize(
            config.coordinator_address,
            config.num_processes,
            config.process_id,
            cluster_detection_method="deactivate" if any(given) else None,
            coordinator_bind_address=_bind_address(config.coordinator_address),
            initialization_timeout=JOIN_SECONDS,
        )
    except (OSError, RuntimeError, ValueError) as error:
        if any(given):
            raise StartupError(f"cannot join the other hosts: {first_line(error)}") from None
        logger.warning("Found no slice, so this host runs alone: %s", first_line(error))
        return Hosts()
    find_devices()
    if jax.process_count() == 1:
        return Hosts()
    try:
        return _connect(config)
    except OSError as error:
        raise StartupError(f"cannot link the hosts: {error}") from None


def _check(config: SliceConfig, complete: bool) -> None:
    if not complete:
        raise StartupError("give all of --coordinator-address, --num-processes and --process-id")
    if not re.fullmatch(r".+:\d{1,5}", config.coordinator_address or ""):
        raise StartupError("--coordinator-address must be HOST:PORT, on the host with process id 0")
    if config.process_id not in range(config.num_processes or 0):
        raise StartupError("--process-id must be from 0 to one less than --num-processes")


def _bind_address(coordinator: str | None) -> str | None:
    """JAX would listen on every interface, even for a slice on loopback."""
    return coordinator if re.match(r"127\.|localhost:|\[::1]", coordinator or "") else None


def _worker_number() -> int:
    """On a TPU VM. JAX's own process index follows the chips' wiring, which users do not see."""
    named = re.search(r"-w-(\d+)$", socket.gethostname())
    return int(os.environ.get("TPU_WORKER_ID") or (named[1] if named else jax.process_index()))


def _connect(config: SliceConfig) -> Hosts:
    """The leader's address, and a secret that admits a follower, travel through the devices."""
    # The name by which followers reached the coordinator may mean nothing on the leader itself.
    named = (config.coordinator_address or "").rpartition(":")[0].strip("[]")
    if (_worker_number() if config.process_id is None else config.process_id) != 0:
        _, secret, port, address = _exchange_invitations(False, b"", 0, b"")
        host = named or address.rstrip(b"\0").decode()
        link = socket.create_connection((host, port), JOIN_SECONDS)
        link.sendall(secret)
        return _Follower(_kept_alive(link))

    secret, links = secrets.token_bytes(32), []
    own_address = "" if named else socket.gethostbyname(socket.gethostname())
    with _listen(named if _bind_address(config.coordinator_address) else "") as listener:
        _exchange_invitations(True, secret, listener.getsockname()[1], own_address.encode())
        listener.settimeout(JOIN_SECONDS)
        while len(links) < jax.process_count() - 1:
            link = listener.accept()[0]
            link.settimeout(SILENCE_SECONDS)
            with suppress(OSError), link.makefile("rb") as stream:
                if secrets.compare_digest(stream.read(len(secret)), secret):
                    links.append(_kept_alive(link))
                    continue
            link.close()
    return _Leader(links)


def _listen(host: str) -> socket.socket:
    """On a free port; of every interface, if `host` is empty."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, dualstack_ipv6=both)


def _exchange_invitations(*own: Any) -> tuple[Any, ...]:
    everyone = map(_INVITATION.unpack, _from_all_hosts(_INVITATION.pack(*own)))
    if len(leaders := [invitation for invitation in everyone if invitation[0]]) != 1:
        raise StartupError(f"{len(leaders)} hosts count as worker 0; set --process-id on each")
    return leaders[0]


def _from_all_hosts(data: bytes) -> list[bytes]:
    return [row.tobytes() for row in multihost_utils.process_allgather(np.frombuffer(data, "<u4"))]


def _kept_alive(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 5, "USER_TIMEOUT": 1000 * SILENCE_SECONDS}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):  # only Linux has them all
            link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
