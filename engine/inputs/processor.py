"""Checks a prompt and its options against the model, before the engine's thread sees them."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ...sampling.checks import check_text, check_token_ids
from ...sampling.errors import InvalidRequestError, refuse
from ...sampling.grammar.compiler import Grammar, GrammarCompiler
from ...sampling.grammar.spec import GrammarError
from ...sampling.params import SamplingParams, resolve
from ...sampling.rows import PreparedParams, Vocabulary
from ..errors import GenerationError
from ..scheduler.sequence import Request
from ..tokenizer.tokenizer import Tokenizer
from .generation_config import Defaults

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputProcessor:
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    context: int
    defaults: Defaults
    grammars: GrammarCompiler

    def prepare(
        self,
        prompt: Any,
        params: SamplingParams | None,
        *,
        add_special_tokens: bool = True,
        default_max_tokens: int | None = None,
        clamp_max_tokens: bool = False,
        like: Request | None = None,
    ) -> Request:
        """Raises `InvalidRequestError`. `default_max_tokens` is a route's own default.

        `like` is an earlier request with these `params`, which saves checking them again.
        """
        if not isinstance(params, SamplingParams | None):
            raise refuse("params", "SamplingParams or None", params)
        resolved = resolve(params or SamplingParams(), self.defaults.params)
        for name in "stop", "structured_outputs":
            if getattr(resolved, name) and self.tokenizer is None:
                raise InvalidRequestError(
                    name, f"{name} needs a tokenizer, and this model has none"
                )
        add_special_tokens &= not isinstance(prompt, str) or bool(prompt)  # BOS alone is no prompt
        if not (ids := self.token_ids(prompt, add_special_tokens, self.context)):
            raise InvalidRequestError("prompt", "prompt is empty")

        room, max_tokens = self.context - len(ids), resolved.max_tokens
        if max_tokens is None or (clamp_max_tokens and max_tokens > room):
            self._check_room(len(ids), "min_tokens", resolved.min_tokens)
            self._check_room(len(ids), "one output token", 1)
            max_tokens = min(room, max(default_max_tokens or room, resolved.min_tokens))
        if (cap := self.defaults.max_new_tokens) is not None:
            if resolved.min_tokens > cap:
                raise refuse(
                    "min_tokens", f"at most the server's cap of {cap}", resolved.min_tokens
                )
            max_tokens = min(max_tokens, cap)
        self._check_room(len(ids), "max_tokens", max_tokens)
        prepared = (
            like.prepared.for_another_prompt()
            if like
            else PreparedParams(resolved, self.vocabulary, self.tokenizer and self.tokenizer.encode)
        )
        request = Request(ids, prepared, max_tokens)
        if resolved.prompt_logprobs is not None:
            request.prompt_logprobs = [None]
        return request

    def attach_grammars(self, requests: Sequence[Request]) -> None:
        """The last step before submitting. Blocks while grammars compile."""
        with self._compiling(requests) as futures:
            for request, future in futures:
                request.grammar = future.result()

    async def attach_grammars_async(self, requests: Sequence[Request]) -> None:
        """Holds no thread while it waits, so slow grammars cannot use up a shared pool."""
        with self._compiling(requests) as futures:
            for request, future in futures:
                waiting = asyncio.wrap_future(future)
                waiting.add_done_callback(asyncio.Future.exception)  # so asyncio logs no orphan
                request.grammar = await asyncio.shield(waiting)

    @contextmanager
    def _compiling(
        self, requests: Sequence[Request]
    ) -> Iterator[list[tuple[Request, Future[Grammar]]]]:
        with ExitStack() as stack:
            try:
                yield [
                    (r, stack.enter_context(self.grammars.compiling(constraint, r.frame)))
                    for r in requests
                    if (constraint := r.params.structured_outputs)
                ]
            except GrammarError as error:  # it may be cached, and raised often
                raise error.with_traceback(None).for_request() from None
            except Exception as error:
                logger.exception("The grammar compiler failed")  # its text may hold a path
                message = f"the grammar compiler failed ({type(error).__name__})"
                raise GenerationError(message) from error

    def token_ids(self, prompt: Any, add_special_tokens: bool, most: int) -> list[int]:
        """A text far longer than `most` tokens is refused before all of it is tokenised."""
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise InvalidRequestError(
                    "prompt", "this model has no tokenizer; send prompt as ids"
                )
            text = check_text("prompt", prompt)
            if self.tokenizer.surely_exceeds(text, most):
                message = f"prompt ({len(text):,} characters) is more than {most:,} tokens"
                raise InvalidRequestError("prompt", message + "; shorten it")
            prompt = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(check_token_ids("prompt", prompt, self.vocabulary.usable))

    def _check_room(self, prompt_tokens: int, field: str, wanted: int) -> None:
        if prompt_tokens + wanted <= self.context:
            return
        if prompt_tokens >= self.context:
            field, extra = "prompt", "leaves no room in"
        else:
            extra = f"plus {field} ({wanted:,}) exceeds"
        raise InvalidRequestError(
            field,
            f"prompt ({prompt_tokens:,} tokens) {extra} the context of {self.context:,}; ask for "
            "less, or raise --max-model-len and --kv-cache-tokens",
        )
