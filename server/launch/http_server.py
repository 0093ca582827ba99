"""The uvicorn server: it logs its load, drains on a signal, and exits if the engine fails."""

import logging
import resource
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ...engine.client import EngineClient
from ...engine.messages import Stop
from ...engine.stats import EngineStats
from ..app.middleware import SHUTTING_DOWN, AdmissionMiddleware
from ..config import ServerConfig

logger = logging.getLogger(__name__)

REPORT_SECONDS = 10
FAILURE_SECONDS = 2  # /health is answered for this long after the engine fails
FLUSH_SECONDS = 2  # the last errors get this long to reach their clients
UNREAD_SECONDS = 120  # a client that reads nothing for this long is dropped
OPEN_FILES = 65_535


def _raise_open_file_limit() -> None:
    """Each waiting client has a socket, and the usual 1,024 would run out long before the queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Server(uvicorn.Server):
    """The port stays open while it drains, so that /health can fail and say why."""

    def __init__(
        self, middleware: AdmissionMiddleware, engine: EngineClient, flags: ServerConfig
    ) -> None:
        super().__init__(
            uvicorn.Config(
                _with_cors(middleware, flags),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=75,  # longer than load balancers keep an idle connection
                timeout_graceful_shutdown=FLUSH_SECONDS,
            )
        )
        self._middleware, self._engine = middleware, engine
        self._drain_seconds = flags.drain_seconds
        self._deadline: float | None = None
        self._reported = time.monotonic(), EngineStats()
        self._terminated = False
        self.interrupted = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _raise_open_file_limit()
        # Only Linux has this option. Connections inherit it, and the kernel drops stuck ones.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            for listener in sockets or ():
                with suppress(OSError):
                    listener.setsockopt(socket.IPPROTO_TCP, option, 1000 * UNREAD_SECONDS)
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig == signal.SIGINT
        self._terminated = self._middleware.draining = True

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        now = time.monotonic()
        if now - self._reported[0] >= REPORT_SECONDS:
            self._report(now)
        if self._deadline is None and self._engine.stats().failure:
            self._deadline = now + FAILURE_SECONDS
        elif self._deadline is None and self._terminated:
            self._deadline = now + self._drain_seconds
            if not self.interrupted:
                logger.info("Draining; running requests have %d seconds", self._drain_seconds)
        if self._deadline is None:
            return False
        if self.interrupted or now >= self._deadline or (self._terminated and not self._busy()):
            self._middleware.draining = True
            self._engine.call(Stop(SHUTTING_DOWN))
            return True
        return False

    def _busy(self) -> bool:
        """A route has ended once its reply is buffered, which may be long before it is read."""
        return self._middleware.active > 0 or any(
            connection.transport.get_write_buffer_size()
            for connection in self.server_state.connections
        )

    def _report(self, now: float) -> None:
        stats, (then, before) = self._engine.stats(), self._reported
        self._reported = now, stats
        prompt = stats.prompt_tokens - before.prompt_tokens
        output = stats.generation_tokens - before.generation_tokens
        if prompt or output or stats.running or stats.waiting:
            logger.info(
                "%.0f prompt and %.0f output tokens a second; %d running, %d waiting; "
                "cache %.0f%% used%s",
                *(prompt / (now - then), output / (now - then)),
                *(stats.running, stats.waiting, 100 * stats.cache_usage),
                _acceptance(stats, before),
            )


def _acceptance(stats: EngineStats, before: EngineStats) -> str:
    if not (drafted := stats.draft_tokens - before.draft_tokens):
        return ""
    accepted = stats.accepted_tokens - before.accepted_tokens
    return f"; {accepted} of {drafted} draft tokens accepted ({accepted / drafted:.0%})"


def _with_cors(app: ASGIApp, flags: ServerConfig) -> ASGIApp:
    if not flags.allowed_origins:
        return app
    exposed = "x-request-id", "x-ignored-fields", "retry-after"
    return CORSMiddleware(
        app, flags.allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
    )
