"""The asyncio Python API."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from ..sampling.errors import InvalidRequestError
from ..sampling.params import SamplingParams
from .events import Params, Prompts, prepare_all, to_delta, to_results
from .owner import EngineOwner
from .results import Delta, Result
from .stream import EventStream


class AsyncLLM(EngineOwner):
    """A model in this process, for asyncio. Cancelling a call stops its work.

    The constructor blocks while the model loads; `asyncio.to_thread` keeps an event loop free.
    """

    async def generate(self, prompts: Prompts, params: Params = None) -> list[Result]:
        """As `LLM.generate`."""
        requests = await asyncio.to_thread(prepare_all, self._engine.intake, prompts, params)
        await self._engine.intake.attach_grammars_async(requests)
        with EventStream(self._engine.loop, requests) as stream:
            events = [event async for batch in stream.batches() for event in batch]
        return to_results(requests, events)

    async def stream(
        self, prompt: str | Sequence[int], params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """A delta for each token of each choice. Closing the generator stops the work."""
        request = await asyncio.to_thread(self._engine.intake.prepare, prompt, params)
        if request.params.prompt_logprobs is not None:
            raise InvalidRequestError(
                "prompt_logprobs", "deltas carry no prompt_logprobs; use generate"
            )
        await self._engine.intake.attach_grammars_async([request])
        with EventStream(self._engine.loop, [request]) as stream:
            async for batch in stream.batches():
                for event in batch:
                    yield to_delta(event)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
