"""Starts the server process: joins the slice, takes the port, and starts the engine."""

import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...engine.config import EngineConfig, SliceConfig
from ...engine.distributed.devices import set_gpu_share
from ...engine.distributed.multihost import Hosts, exit_now
from ...engine.distributed.rendezvous import join
from ...engine.engine import follow, start_engine
from ...engine.errors import StartupError, first_line
from ...engine.stream import is_backed_up
from ..app.app import create_app
from ..config import ReplicaConfig, ServerConfig
from .engines import Backend, RemoteEngines, needs_processes, started_pool
from .http_server import FLUSH_SECONDS, Server

logger = logging.getLogger(__name__)

# While a thread reads a large body, the event loop waits this long after each system call.
SWITCH_SECONDS = 0.001


def serve(
    config: EngineConfig, flags: ServerConfig, slice_config: SliceConfig, replicas: ReplicaConfig
) -> None:
    if not needs_processes(replicas):
        _serve_in_this_process(config, flags, slice_config)
        return
    with started_pool(config, replicas, slice_config, flags.enable_admin_routes) as pool:
        if pool.is_leader():
            with _bind(flags) as listener:
                _listen(listener, RemoteEngines(pool, config), config.model, flags)
        else:
            _outlast_the_leader(flags)
            pool.wait_until_started()


def _serve_in_this_process(
    config: EngineConfig, flags: ServerConfig, slice_config: SliceConfig
) -> None:
    set_gpu_share(config)  # joining opens the devices
    hosts = join(slice_config)
    try:
        if hosts.is_leader:
            _lead(config, flags, hosts)
        else:
            _outlast_the_leader(flags)
            follow(config, hosts, expects_updates=flags.enable_admin_routes)
    except BaseException as error:
        if type(hosts) is Hosts:
            raise
        if not isinstance(error, StartupError | KeyboardInterrupt):
            logger.exception("This host failed")
        exit_now(first_line(error))
    hosts.close()


def _outlast_the_leader(flags: ServerConfig) -> None:
    """Delays a follower's exit on SIGTERM, since the leader needs it while it drains."""
    seconds = flags.drain_seconds + 2 * FLUSH_SECONDS

    def exit_later(*_: object) -> None:
        timer = threading.Timer(seconds, exit_now, ["SIGTERM came, and the leader did not stop"])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, exit_later)


def _lead(config: EngineConfig, flags: ServerConfig, hosts: Hosts) -> None:
    # The port is bound first, so a taken one fails at once. It listens once the engine is warm.
    with (
        _bind(flags) as listener,
        closing(start_engine(config, hosts, expects_updates=flags.enable_admin_routes)) as engine,
    ):
        engine.start_grammar_compiler()
        engine.client.must_wait = is_backed_up
        _listen(listener, engine, config.model, flags)


def _listen(listener: socket.socket, engine: Backend, model: str, flags: ServerConfig) -> None:
    server = Server(create_app(engine.client, engine.tokenizer, model, flags), engine.client, flags)
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # start-up's objects stay for good, so later collections need not walk them
    for each in signal.SIGINT, signal.SIGTERM:  # uvicorn takes them over only once it runs
        signal.signal(each, server.handle_exit)
    with _explaining_address(flags):
        listener.listen(server.config.backlog)
    host = f"[{flags.host}]" if ":" in flags.host else flags.host
    url, name = f"http://{host}:{listener.getsockname()[1]}", [*flags.served_model_name, model][0]
    logger.info("Serving %s at %s/v1; the playground is on %s/", name, url, url)
    server.run([listener])
    if failure := engine.client.stats().failure:
        exit_now(failure)
    if server.interrupted:
        raise KeyboardInterrupt


def _bind(flags: ServerConfig) -> socket.socket:
    with _explaining_address(flags):
        family, kind, protocol, _, address = socket.getaddrinfo(
            flags.host, flags.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], flags.port))
    if not flags.api_key and not ipaddress.ip_address(address[0]).is_loopback:
        if flags.enable_admin_routes:
            listener.close()
            raise StartupError(
                f"--enable-admin-routes would let anyone who can reach {flags.host} replace the "
                "model; set --api-key"
            )
        logger.warning("Anyone who can reach %s may use this server; set --api-key", flags.host)
    return listener


@contextmanager
def _explaining_address(flags: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(
            f"cannot listen on {flags.host}:{flags.port}: {reason}; choose another --port or --host"
        ) from None
