"""Turns prompts and options into requests for the engine. HTTP and Python both come through it."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ...sampling.checks import check_text, check_token_ids
from ...sampling.constraints import GrammarSource, ReplyStructure
from ...sampling.errors import ContextLengthError, FieldPath, InvalidRequestError, invalid, refuse
from ...sampling.params import ResolvedParams, SamplingParams, resolve
from ...sampling.rows import PreparedParams
from ..client import EngineClient
from ..messages import CompileGrammar, EngineRequest
from ..tokenizer.tokenizer import Tokenizer

_PROMPT = FieldPath("prompt")


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """What a route decides about its requests, besides the sampling options."""

    add_special_tokens: bool = True
    single_bos: bool = False  # a text that starts with BOS gets no special tokens
    default_max_tokens: int | None = None  # `None` is the rest of the context
    clamp_max_tokens: bool = False  # a max_tokens that does not fit is cut, and not refused
    truncate_prompt_tokens: int | None = None  # keeps the last so many; -1 keeps what fits
    structure: ReplyStructure = field(default_factory=ReplyStructure)
    keep_marker_tokens: bool = False


_PLAIN = InputOptions()


class InputProcessor:
    """Its methods raise `InvalidRequestError` for bad input, before the engine sees any of it."""

    def __init__(self, client: EngineClient, tokenizer: Tokenizer | None) -> None:
        self._client, self._info, self.tokenizer = client, client.info(), tokenizer

    def prepare(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams | None],
        options: InputOptions = _PLAIN,
    ) -> Iterator[EngineRequest]:
        """Yields a request for each prompt and its params. `compile_grammars` must follow."""
        request = None
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            checked = request.prepared if request and own is params[index - 1] else None
            try:
                request = self._prepare_one(prompt, own, options, checked)
            except InvalidRequestError as error:
                error.prompt_index = index if len(prompts) > 1 else None
                raise
            yield request

    def compile_grammars(self, requests: Sequence[EngineRequest]) -> list[EngineRequest]:
        """Returns the requests, ready to submit. It blocks while their grammars compile."""
        with self._compiling(requests) as futures:
            return [
                replace(request, grammar=future.result()) if future else request
                for request, future in zip(requests, futures, strict=True)
            ]

    async def compile_grammars_async(
        self, requests: Sequence[EngineRequest]
    ) -> list[EngineRequest]:
        """It holds no thread while it waits, so slow grammars cannot use up a shared pool."""
        with self._compiling(requests) as futures:
            return [
                replace(request, grammar=await asyncio.wrap_future(future)) if future else request
                for request, future in zip(requests, futures, strict=True)
            ]

    def tokenize(
        self, prompt: Any, options: InputOptions, max_tokens: int, wanted: int | None = None
    ) -> list[int]:
        """Makes a prompt's ids, cut as `options` say for a reply of `wanted` tokens.

        Uncut, a text far longer than `max_tokens` is refused before all of it is tokenised.
        """
        keep = options.truncate_prompt_tokens
        if keep is not None:
            most = self._info.max_model_len if keep < 0 else min(keep, max_tokens + 1)
            ids = self._ending(prompt, options.add_special_tokens, most)
            return ids if keep > 0 else ids[-self.room_for_prompt(len(ids), wanted, options) :]
        return self._whole(prompt, options.add_special_tokens, max_tokens)

    def count_up_to_context(self, text: str) -> int:
        """A chat prompt's tokens, but at most the context's."""
        return len(self._ending(text, False, self._info.max_model_len))

    def room_for_prompt(self, prompt_tokens: int, wanted: int | None, options: InputOptions) -> int:
        """How many tokens a prompt may keep, if it is to be cut to fit.

        A reply with no limit of its own takes what room there is, so a prompt that leaves any stays
        whole. Any other makes room for an eighth of the context.
        """
        context = self._info.max_model_len
        if wanted is not None and (cap := self._info.defaults.max_new_tokens) is not None:
            wanted = min(wanted, cap)
        if wanted is not None and 0 <= wanted < context and not options.clamp_max_tokens:
            return context - wanted
        if prompt_tokens < context:
            return context - 1
        return context - max(1, min(options.default_max_tokens or context, context // 8))

    def _ending(self, prompt: Any, add_special_tokens: bool, tokens: int) -> list[int]:
        if isinstance(prompt, str) and self.tokenizer is not None:
            text = check_text("prompt", prompt)
            prompt = self.tokenizer.encode_ending(
                text, tokens, add_special_tokens=add_special_tokens
            )
        return self._whole(prompt, add_special_tokens, tokens)[-tokens:]

    def _whole(self, prompt: Any, add_special_tokens: bool, max_tokens: int) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                parts = "this model has no tokenizer; send ", _PROMPT, " as ids"
                raise InvalidRequestError("prompt", parts)
            text = check_text("prompt", prompt)
            if self.tokenizer.surely_exceeds(text, max_tokens):
                reason = (
                    f" ({len(text):,} characters) is more than {max_tokens:,} tokens; shorten it"
                )
                raise ContextLengthError("prompt", (_PROMPT, reason)).sized(
                    max_tokens + 1, 0, max_tokens
                )
            prompt = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(check_token_ids("prompt", prompt, self._info.vocabulary.usable))

    def _prepare_one(
        self, prompt: Any, params: Any, options: InputOptions, checked: PreparedParams | None
    ) -> EngineRequest:
        """`checked` holds these same params, if an earlier prompt had them."""
        resolved = checked.params if checked else self._resolve(params)
        is_empty_text = isinstance(prompt, str) and not prompt  # BOS alone is no prompt
        if options.single_bos and isinstance(prompt, str) and (tokenizer := self.tokenizer):
            options = replace(options, add_special_tokens=not tokenizer.starts_with_bos(prompt))
        ids = self.tokenize(prompt, options, self._info.max_model_len, resolved.max_tokens)
        if is_empty_text or not ids:
            raise invalid("prompt", " is empty")
        max_tokens = self._max_tokens(len(ids), resolved, options)
        if checked:
            prepared = checked.for_another_prompt()
        else:
            encode = self.tokenizer and self.tokenizer.encode
            prepared = PreparedParams(resolved, self._info.vocabulary, encode)
            prepared.check_first_token()
        return EngineRequest(
            prompt=ids,
            prepared=prepared,
            max_tokens=max_tokens,
            structure=options.structure,
            keep_marker_tokens=options.keep_marker_tokens,
        )

    def _resolve(self, params: Any) -> ResolvedParams:
        if not isinstance(params, SamplingParams | None):
            raise refuse("params", "SamplingParams or None", params)
        resolved = resolve(params or SamplingParams(), self._info.defaults.params)
        for name in "stop", "structured_outputs":
            if getattr(resolved, name) and self.tokenizer is None:
                raise invalid(name, " needs a tokenizer, and this model has none")
        return resolved

    def _max_tokens(self, prompt_tokens: int, params: ResolvedParams, options: InputOptions) -> int:
        room, max_tokens = self._info.max_model_len - prompt_tokens, params.max_tokens
        if max_tokens is None or (options.clamp_max_tokens and max_tokens > room):
            self._check_room(prompt_tokens, "min_tokens", params.min_tokens)
            self._check_room(prompt_tokens, "max_tokens", 1)
            max_tokens = min(room, max(options.default_max_tokens or room, params.min_tokens))
        if (cap := self._info.defaults.max_new_tokens) is not None:
            if params.min_tokens > cap:
                raise refuse("min_tokens", f"at most the server's cap of {cap}", params.min_tokens)
            max_tokens = min(max_tokens, cap)
        self._check_room(prompt_tokens, "max_tokens", max_tokens)
        return max_tokens

    def _check_room(self, prompt_tokens: int, field: str, wanted: int) -> None:
        if prompt_tokens + wanted <= (context := self._info.max_model_len):
            return
        if prompt_tokens >= context:
            field, fault = "prompt", ("leaves no room in",)
        else:
            fault = "plus ", FieldPath(field), f" ({wanted:,}) exceeds"
        remedy = "ask for less, or raise --max-model-len and --kv-cache-tokens"
        limit = f" the context of {context:,}; {remedy}"
        parts = _PROMPT, f" ({prompt_tokens:,} tokens) ", *fault, limit
        raise ContextLengthError(field, parts).sized(prompt_tokens, wanted, context)

    @contextmanager
    def _compiling(
        self, requests: Sequence[EngineRequest]
    ) -> Iterator[list[Future[GrammarSource] | None]]:
        """Starts every request's compile, and abandons those that are unfinished on leaving."""
        futures = [
            self._client.call(CompileGrammar(constraint, request.structure))
            if (constraint := request.params.structured_outputs)
            else None
            for request in requests
        ]
        try:
            yield futures
        finally:
            for future in filter(None, futures):
                future.cancel()
