"""Runs the server process: takes the port, starts the engine, and hands over to uvicorn."""

import asyncio
import gc
import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

import uvicorn
from fastapi import FastAPI

from ..engine.config import EngineConfig
from ..engine.errors import StartupError, first_line
from ..engine.hosts import Hosts, SliceConfig, die, join
from ..engine.loop import EngineLoop
from ..engine.startup import follow, start_engine
from .app import create_app
from .chat import Renderer
from .service import Service

logger = logging.getLogger(__name__)

GRACE_SECONDS = 25


class _Server(uvicorn.Server):
    """On SIGTERM, running requests get a while to finish. Those cut off end with an error."""

    def __init__(self, app: FastAPI, engine_loop: EngineLoop) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_level="warning",
                lifespan="off",
                timeout_graceful_shutdown=GRACE_SECONDS + 2,
            )
        )
        self._engine_loop = engine_loop
        self._grace = GRACE_SECONDS
        self.interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._grace, self.interrupted = 0, True
        # Not uvicorn's own, which raises the signal again once it has shut down.
        self.force_exit, self.should_exit = self.should_exit and sig == signal.SIGINT, True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine_loop.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down; running requests have %d seconds", self._grace)
        stop = self._engine_loop.stop
        asyncio.get_running_loop().call_later(self._grace, stop, "the server is shutting down")
        await super().shutdown(sockets)


@dataclass(frozen=True)
class ServerConfig:
    """The flags of `tokenloom serve` that are not the engine's."""

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: Sequence[str] | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"


def serve(config: EngineConfig, flags: ServerConfig, slice_config: SliceConfig) -> None:
    hosts = join(slice_config)
    try:
        if hosts.leads:
            _lead(config, flags, hosts)
        else:
            # The leader is told too, and needs this host while it drains.
            signal.signal(signal.SIGTERM, _die_unless_released)
            follow(config, hosts)
    except BaseException as error:
        if type(hosts) is Hosts:
            raise
        if not isinstance(error, StartupError | KeyboardInterrupt):
            logger.exception("This host failed")
        die(first_line(error))
    hosts.close()


def _die_unless_released(*_: object) -> None:
    timer = threading.Timer(GRACE_SECONDS + 4, die, ["SIGTERM, and the leader did not stop"])
    timer.daemon = True
    timer.start()


def _lead(config: EngineConfig, flags: ServerConfig, hosts: Hosts) -> None:
    host, port, names = flags.host, flags.port, flags.served_model_name or [config.model]
    # Bound first, so that a taken port fails at once. It listens only once the engine is warm.
    with _explaining_address(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port))
    engine = start_engine(config, hosts)
    try:
        if engine.intake.tokenizer is not None:
            logger.info("Starting the grammar compiler")
            engine.intake.grammars.warm_up()
        renderer = Renderer(engine.intake.tokenizer, flags.tool_call_parser, flags.reasoning_parser)
        app = create_app(Service(engine, names, renderer))
        gc.collect()
        gc.freeze()  # start-up's objects stay for good, so later collections need not walk them
        with _explaining_address(host, port):
            listener.listen()
        shown_host = f"[{host}]" if ":" in host else host
        logger.info(
            "Serving %s at http://%s:%d/v1", names[0], shown_host, listener.getsockname()[1]
        )
        (server := _Server(app, engine.loop)).run([listener])
    finally:
        engine.close()
        listener.close()
    if engine.loop.failure:
        die(engine.loop.failure)
    if server.interrupted:
        raise KeyboardInterrupt


@contextmanager
def _explaining_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        ) from None
