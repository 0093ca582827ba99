"""The routes without a socket, for the commands that run a model themselves."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.types import Message

from ...engine.config import EngineConfig, SliceConfig
from ...engine.engine import start_engine
from ..app.app import create_app
from ..config import ReplicaConfig, ServerConfig
from .engines import RemoteEngines, started_pool


class LocalRoutes:
    def __init__(
        self, config: EngineConfig, flags: ServerConfig, replicas: ReplicaConfig | None = None
    ) -> None:
        """A lone engine stays in this process unless `replicas` insist, since it joins no slice."""
        with ExitStack() as stack:
            if replicas and (replicas.data_parallel_size > 1 or replicas.engine_process):
                pool = stack.enter_context(started_pool(config, replicas, SliceConfig(), False))
                engine = RemoteEngines(pool, config)
            else:
                engine = stack.enter_context(closing(start_engine(config)))
            self.client = engine.client
            # The caller is the only client, and paces itself.
            flags = replace(flags, api_key=(), max_waiting_requests=2**31)
            self._app = create_app(self.client, engine.tokenizer, config.model, flags)
            self.close = stack.pop_all().close

    def call(self, path: str, body: bytes, on_line: Callable[[bytes], None]) -> None:
        """As `RemoteClient.call`, but a refusal is passed on as a line."""

        failures: list[Exception] = []

        async def read() -> None:
            task = asyncio.current_task()
            assert task is not None

            def on_part(part: bytes) -> None:
                try:
                    for line in part.splitlines():
                        on_line(line)
                except Exception as error:  # it is the caller's, so the route sees a hang-up
                    failures.append(error)
                    task.cancel()

            await self.post(path, body, on_part)

        try:
            asyncio.run(read())
        finally:
            if failures:
                raise failures[0] from None

    async def post(
        self, path: str, body: bytes, on_part: Callable[[bytes], None]
    ) -> tuple[int, Headers]:
        """Returns the status and headers, and passes on the body's parts. Cancelling hangs up."""
        unsent, start = [body], {}

        async def receive() -> Message:
            if not unsent:
                await asyncio.Event().wait()
            return {"type": "http.request", "body": unsent.pop()}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            on_part(message.get("body", b""))

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await self._app(
            scope | {"headers": [(b"content-type", b"application/json")]}, receive, send
        )
        return start["status"], Headers(raw=start["headers"])
