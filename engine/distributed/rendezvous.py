"""Finds the other hosts of a slice, and connects each follower to the leader over TCP."""

import logging
import os
import re
import secrets
import socket
import struct
from contextlib import suppress
from typing import Any

import jax

from ..config import SliceConfig
from ..errors import StartupError, first_line
from .devices import find_devices, has_tpu, keep_libtpu_offline
from .multihost import Follower, Hosts, Leader, all_gather_bytes

logger = logging.getLogger(__name__)

JOIN_SECONDS = 300
SILENCE_SECONDS = 20  # a host that acknowledges no packet for this long counts as dead
_HANDSHAKE = struct.Struct("!?32sH61s")  # is_leader, secret, port, address


def join(config: SliceConfig) -> Hosts:
    """Join the other hosts. With no flags, a TPU VM finds its slice; other machines run alone."""
    given = [value is not None for value in vars(config).values()]
    if not any(given) and not has_tpu():
        return Hosts()
    if any(given):
        _check_flags(config, all(given))
        if not has_tpu():
            keep_libtpu_offline()
            # A host that finds a program in its cache would skip its share of sharded autotuning.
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
    # Collectives are matched by their program's fingerprint, which covers the Python traceback that
    # traced it. The leader's traceback differs from a follower's, so programs must carry none. The
    # second option keeps the compilation cache from returning a program that has one.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    try:
        return _connect(config)
    except OSError as error:
        raise StartupError(f"cannot link the hosts: {error}") from None


def _check_flags(config: SliceConfig, complete: bool) -> None:
    if not complete:
        raise StartupError("give all of --coordinator-address, --num-processes and --process-id")
    if not re.fullmatch(r".+:\d{1,5}", config.coordinator_address or ""):
        raise StartupError("--coordinator-address must be HOST:PORT, on the host with process id 0")
    if config.process_id not in range(config.num_processes or 0):
        raise StartupError("--process-id must be from 0 to one less than --num-processes")


def _bind_address(coordinator: str | None) -> str | None:
    """The address to bind if it is a loopback one. By default JAX listens on every interface."""
    return coordinator if re.match(r"127\.|localhost:|\[::1]", coordinator or "") else None


def _worker_number() -> int:
    """This TPU VM's worker number. JAX's process index follows wiring that users cannot see."""
    named = re.search(r"-w-(\d+)$", socket.gethostname())
    return int(os.environ.get("TPU_WORKER_ID") or (named[1] if named else jax.process_index()))


def _connect(config: SliceConfig) -> Hosts:
    """Open the TCP links. The leader's address and an access secret travel through the devices."""
    # The name by which followers reached the coordinator may mean nothing on the leader itself.
    named = (config.coordinator_address or "").rpartition(":")[0].strip("[]")
    if (_worker_number() if config.process_id is None else config.process_id) != 0:
        _, secret, port, address = _exchange_handshakes(False, b"", 0, b"")
        host = named or address.rstrip(b"\0").decode()
        link = socket.create_connection((host, port), JOIN_SECONDS)
        link.sendall(secret)
        return Follower(_with_keepalive(link))

    secret, links = secrets.token_bytes(32), []
    own_address = "" if named else socket.gethostbyname(socket.gethostname())
    with _listen(named if _bind_address(config.coordinator_address) else "") as listener:
        _exchange_handshakes(True, secret, listener.getsockname()[1], own_address.encode())
        listener.settimeout(JOIN_SECONDS)
        while len(links) < jax.process_count() - 1:
            link = listener.accept()[0]
            link.settimeout(SILENCE_SECONDS)
            with suppress(OSError), link.makefile("rb") as stream:
                if secrets.compare_digest(stream.read(len(secret)), secret):
                    links.append(_with_keepalive(link))
                    continue
            link.close()
    return Leader(links)


def _listen(host: str) -> socket.socket:
    """Listen on a free port of `host`, or of every interface if `host` is empty."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, dualstack_ipv6=both)


def _exchange_handshakes(*own: Any) -> tuple[Any, ...]:
    """All-gather every host's handshake, and return the leader's."""
    everyone = map(_HANDSHAKE.unpack, all_gather_bytes(_HANDSHAKE.pack(*own)))
    if len(leaders := [handshake for handshake in everyone if handshake[0]]) != 1:
        raise StartupError(f"{len(leaders)} hosts count as worker 0; set --process-id on each")
    return leaders[0]


def _with_keepalive(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 5, "USER_TIMEOUT": 1000 * SILENCE_SECONDS}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):  # only Linux has them all
            link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
