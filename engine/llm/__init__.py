"""The Python API: `LLM`, which blocks, and `AsyncLLM`, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self, Unpack

from ...sampling.errors import InvalidRequestError
from ...sampling.params import SamplingParams
from ..chat.parser import ReplyFormat
from ..events import RequestState
from ..messages import (
    EngineOutput,
    EngineRequest,
    LoadLora,
    Operation,
    PauseMode,
    ResetPrefixCache,
    Sleep,
    UnloadLora,
    UpdateWeights,
    WakeUp,
)
from ..results import Delta, Result, WeightVersion
from ..stream import EventStream
from .base import BaseLLM, Lora, Params
from .base import layout_of as layout_of
from .chat import ChatOptions, Conversations
from .collect import Collector, choice_fields
from .prompts import Prompt, Prompts

Path = str | os.PathLike[str]


class LLM(BaseLLM):
    """A model in this process. Calls from several threads share its batches."""

    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        lora: Lora = None,
        use_tqdm: bool | None = None,
    ) -> list[Result]:
        """One result for each prompt: text, token ids, or what `apply_chat_template` returns.

        `params` and `lora`, an adapter's name, are each one for all or one for each. Bad input
        raises `InvalidRequestError` before anything runs. A choice that fails later has the finish
        reason "error", and the others are unharmed.
        """
        return self._run(self._prepare(prompts, params, lora), (), use_tqdm)

    def chat(
        self,
        conversations: Conversations,
        params: Params = None,
        *,
        lora: Lora = None,
        use_tqdm: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """As `generate`, for a list of messages or a list of such lists.

        Each choice also has a `message`, with its reasoning and its tool calls parsed.
        """
        return self._run(*self._prepare_chat(conversations, params, lora, options), use_tqdm)

    def update_weights(
        self,
        source: Path | Mapping[str, Any],
        *,
        mode: PauseMode = "wait",
        version: WeightVersion | None = None,
    ) -> WeightVersion:
        """Replace all weights with a checkpoint's, or with arrays under transformers' names.

        Earlier requests finish first ("wait"), end ("abort"), or go on under the new weights
        ("keep"). Returns the new version: `version`, or else the number of updates so far. A source
        that does not fit raises `InvalidRequestError`, and changes nothing.
        """
        return self._call(UpdateWeights(source, mode, version))

    def sleep(self, level: int = 1, *, mode: PauseMode = "wait") -> None:
        """Free the cache's memory. Level 2 frees the weights too, so an update must follow."""
        self._call(Sleep(level, mode))

    def wake_up(self) -> None:
        self._call(WakeUp())

    def reset_prefix_cache(self) -> None:
        self._call(ResetPrefixCache())

    def load_lora(self, name: str, path: Path, *, replace: bool = False) -> None:
        """Load an adapter that peft saved, from a folder or the hub. It needs `enable_lora`."""
        self._call(LoadLora(name, path, replace))

    def unload_lora(self, name: str) -> None:
        """Requests that already use the adapter finish with it."""
        self._call(UnloadLora(name))

    def _call(self, operation: Operation) -> Any:
        answer = self._client.call(operation)
        try:
            return answer.result()
        finally:
            answer.cancel()

    def _run(
        self, requests: list[EngineRequest], formats: Sequence[ReplyFormat], use_tqdm: bool | None
    ) -> list[Result]:
        requests = self._inputs.compile_grammars(requests)
        unfinished = {request.id: RequestState(request) for request in requests}
        mailbox: SimpleQueue[list[EngineOutput]] = SimpleQueue()
        with Collector([*unfinished.values()], use_tqdm) as collector:
            try:
                self._client.submit(requests, mailbox.put)
                while unfinished:
                    events = []
                    for output in mailbox.get():
                        request = unfinished[output.request_id]
                        events.append(request.to_event(output))
                        if not request.unfinished_choices:
                            del unfinished[request.id]
                    collector.add(events)
            finally:
                if unfinished:
                    self._client.abort(list(unfinished))
        return collector.results(formats)


class AsyncLLM(BaseLLM):
    """A model in this process, for asyncio. Cancelling a call stops its work.

    Its methods are those of `LLM`, and `stream`. The constructor blocks while the model loads;
    `asyncio.to_thread` keeps an event loop free.
    """

    async def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        lora: Lora = None,
        use_tqdm: bool | None = False,
    ) -> list[Result]:
        requests = await asyncio.to_thread(self._prepare, prompts, params, lora)
        return await self._run(requests, (), use_tqdm)

    async def chat(
        self,
        conversations: Conversations,
        params: Params = None,
        *,
        lora: Lora = None,
        use_tqdm: bool | None = False,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        prepared = await asyncio.to_thread(self._prepare_chat, conversations, params, lora, options)
        return await self._run(*prepared, use_tqdm)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, lora: str | None = None
    ) -> AsyncGenerator[Delta, None]:
        """A delta for each token of each choice. Closing the generator stops the work."""
        requests = await asyncio.to_thread(self._prepare, [prompt], [params], [lora])
        if requests[0].params.prompt_logprobs is not None:
            message = "deltas carry no prompt_logprobs; use generate"
            raise InvalidRequestError("prompt_logprobs", message)
        requests = await self._inputs.compile_grammars_async(requests)
        with EventStream(self._client, requests) as stream:
            while batch := await stream.read():
                for event in batch:
                    yield Delta(**choice_fields([event]))

    async def update_weights(
        self,
        source: Path | Mapping[str, Any],
        *,
        mode: PauseMode = "wait",
        version: WeightVersion | None = None,
    ) -> WeightVersion:
        return await self._call(UpdateWeights(source, mode, version))

    async def sleep(self, level: int = 1, *, mode: PauseMode = "wait") -> None:
        await self._call(Sleep(level, mode))

    async def wake_up(self) -> None:
        await self._call(WakeUp())

    async def reset_prefix_cache(self) -> None:
        await self._call(ResetPrefixCache())

    async def load_lora(self, name: str, path: Path, *, replace: bool = False) -> None:
        await self._call(LoadLora(name, path, replace))

    async def unload_lora(self, name: str) -> None:
        await self._call(UnloadLora(name))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _call(self, operation: Operation) -> Any:
        return await asyncio.wrap_future(self._client.call(operation))

    async def _run(
        self, requests: list[EngineRequest], formats: Sequence[ReplyFormat], use_tqdm: bool | None
    ) -> list[Result]:
        requests = await self._inputs.compile_grammars_async(requests)
        with (
            EventStream(self._client, requests) as stream,
            Collector(stream.requests, use_tqdm) as collector,
        ):
            while batch := await stream.read():
                collector.add(batch)
        return collector.results(formats)
