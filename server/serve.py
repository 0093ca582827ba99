"""Runs the server process: takes the port, starts the engine, and hands over to uvicorn."""

import gc
import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from ..engine.config import EngineConfig
from ..engine.errors import StartupError
from ..engine.startup import start_engine
from .app import create_app
from .service import Service

logger = logging.getLogger(__name__)


def serve(config: EngineConfig, host: str, port: int, names: Sequence[str]) -> None:
    # Bound first, so that a taken port fails at once. It listens only once the engine is warm.
    with _explaining_address(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port))
    engine = start_engine(config)
    try:
        app = create_app(Service(engine, names))
        gc.collect()
        gc.freeze()  # start-up's objects stay for good, so later collections need not walk them
        with _explaining_address(host, port):
            listener.listen()
        shown_host = f"[{host}]" if ":" in host else host
        logger.info(
            "Serving %s at http://%s:%d/v1", names[0], shown_host, listener.getsockname()[1]
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    finally:
        engine.loop.close()
        listener.close()


@contextmanager
def _explaining_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        ) from None
