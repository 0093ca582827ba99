"""What `LLM` and `AsyncLLM` share: the engine's life, and the checks of a call's input."""

import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from ...sampling.checks import check_list
from ...sampling.errors import InvalidRequestError, refuse
from ...sampling.params import SamplingParams
from ..chat.config import ChatConfig
from ..chat.parser import ReplyFormat
from ..chat.renderer import Renderer
from ..config import EngineConfig
from ..distributed.multihost import Hosts
from ..engine import Engine, start_engine
from ..errors import StartupError
from ..inputs.processor import InputOptions, InputProcessor
from ..messages import EngineRequest
from ..results import WeightVersion
from ..runner.layout import ModelLayout
from ..settings import settings_of
from .chat import ChatOptions, Conversations, conversation_reader, list_conversations
from .prompts import Prompts, list_prompts

Params = SamplingParams | Sequence[SamplingParams | None] | None
Lora = str | Sequence[str | None] | None


class BaseLLM:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        devices: Sequence[Any] | None = None,
        **settings: Any,
    ) -> None:
        """Load and warm up `model`, a hub id or a folder. Raises `StartupError`.

        `settings` are the engine's and chat's flags of `tokenloom serve`, with underscores.
        `devices` are those of `jax.local_devices()` that it may use; by default, all.
        """
        self._chat_config = _take_chat_config(settings)
        config = EngineConfig.from_settings(model, settings)
        self._engine = _start(config, Hosts(_check_devices(devices)))
        self._client = self._engine.client
        self._inputs = InputProcessor(self._client, self._engine.tokenizer)
        # This also runs at exit, where a thread left inside JAX would abort the process.
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def weight_version(self) -> WeightVersion:
        """That of the weights that are loaded now."""
        return self._client.stats().weight_version

    @property
    def is_sleeping(self) -> bool:
        return self._client.stats().sleeping

    def close(self) -> None:
        """Stop the engine and free its memory. Calls still waiting raise `GenerationError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._engine.tokenizer, **vars(self._chat_config))

    def _prepare(self, prompts: Prompts, params: Params, lora: Lora = None) -> list[EngineRequest]:
        """Checks every prompt first, so that bad input raises before any work is spent."""
        each_prompt = list_prompts(prompts)
        each_params, each_lora = self._for_each(len(each_prompt), params, lora)
        try:
            requests = self._inputs.prepare(each_prompt, each_params, InputOptions(single_bos=True))
            return [each.with_lora(name) for each, name in zip(requests, each_lora, strict=True)]
        except InvalidRequestError as error:
            if (index := error.prompt_index) is None:
                raise
            raise InvalidRequestError(error.field, f"prompts[{index}]: {error}") from None

    def _prepare_chat(
        self, conversations: Conversations, params: Params, lora: Lora, options: ChatOptions
    ) -> tuple[list[EngineRequest], list[ReplyFormat]]:
        read, entries = conversation_reader(options), list_conversations(conversations)
        requests, formats = [], []
        each = zip(entries, *self._for_each(len(entries), params, lora), strict=True)
        for index, (messages, own, name) in enumerate(each):
            with _naming_conversation(index if len(entries) > 1 else None):
                chat = self._renderer.prepare(
                    read(messages), getattr(own, "structured_outputs", None)
                )
                if chat.tool_constraint and isinstance(own, SamplingParams | None):
                    own = replace(own or SamplingParams(), structured_outputs=chat.tool_constraint)
                inputs = InputOptions(**chat.input_options)
                (request,) = self._inputs.prepare([chat.text], [own], inputs)
                requests.append(request.with_lora(name))
                formats.append(chat.expected)
        return requests, formats

    def _for_each(self, count: int, params: Params, lora: Lora) -> tuple[Any, Any]:
        """The params and the adapter of each of `count` prompts."""
        each_params = _repeated("params", params, SamplingParams, count)
        each_lora, loaded = _repeated("lora", lora, str, count), self._client.stats().adapters
        for name in each_lora:
            if name is not None and name not in loaded:
                raise refuse("lora", f"the name of a loaded adapter, one of {list(loaded)}", name)
        return each_params, each_lora


def layout_of(llm: BaseLLM) -> ModelLayout:
    """What start-up chose for an engine. It is for our own tools, and not exported."""
    return llm._engine.layout


def _check_devices(devices: Sequence[Any] | None) -> list[Any]:
    if devices is None:
        return []
    given = list(np.ravel(np.array(devices, object)))
    if not given or len(set(given) & set(jax.local_devices())) < len(given):
        raise StartupError(f"devices must be distinct ones of jax.local_devices(), got {given}")
    return given


def _start(config: EngineConfig, hosts: Hosts) -> Engine:
    start = functools.partial(
        start_engine, config, hosts, shares_process=True, expects_updates=True
    )
    if jax.sharding.get_abstract_mesh().empty:
        return start()
    # A trainer has set its mesh. That holds only for its thread, and programs are compiled for it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(start).result()


def _repeated(field: str, value: Any, single: type, count: int) -> Sequence[Any]:
    entries = [value] * count if isinstance(value, single | None) else check_list(field, value)
    if len(entries) != count:
        raise InvalidRequestError(field, f"{field} has {len(entries)} entries for {count} prompts")
    return entries


def _take_chat_config(settings: dict[str, Any]) -> ChatConfig:
    declared = settings_of(ChatConfig)
    given = {name: value for name in declared if (value := settings.pop(name, None)) is not None}
    try:
        checked: Any = {name: declared[name].type.check(name, given[name]) for name in given}
    except InvalidRequestError as error:
        raise StartupError(error.message) from None
    return ChatConfig(**checked)


@contextmanager
def _naming_conversation(index: int | None) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if index is None:
            raise
        raise InvalidRequestError(error.field, f"conversations[{index}]: {error}") from None
