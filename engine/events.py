"""What `LLM` and `AsyncLLM` share: prompts in, and events out as results."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..sampling.checks import check_list
from ..sampling.errors import InvalidRequestError
from ..sampling.params import SamplingParams
from .errors import EngineStoppedError
from .inputs.processor import InputProcessor
from .results import Choice, Delta, Result
from .scheduler.sequence import Event, Request

Prompts = str | Sequence[str | Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams | None] | None


def prepare_all(intake: InputProcessor, prompts: Prompts, params: Params) -> list[Request]:
    """Checks everything first, so that bad input raises before any work is spent."""
    each_prompt = (prompts,) if isinstance(prompts, str) else check_list("prompts", prompts)
    if isinstance(params, SamplingParams | None):
        params = [params] * len(each_prompt)
    each_params = check_list("params", params)
    if len(each_params) != len(each_prompt):
        message = f"params has {len(each_params)} entries for {len(each_prompt)} prompts"
        raise InvalidRequestError("params", message)
    requests = []
    for index, (prompt, options) in enumerate(zip(each_prompt, each_params, strict=True)):
        try:
            requests.append(intake.prepare(prompt, options))
        except InvalidRequestError as error:
            if len(each_prompt) == 1:
                raise
            raise InvalidRequestError(error.field, f"prompts[{index}]: {error}") from None
    return requests


def by_choice(
    requests: Sequence[Request], events: Iterable[Event]
) -> dict[Request, list[list[Event]]]:
    grouped = {request: [[] for _ in range(request.params.n)] for request in requests}
    for event in events:
        grouped[event.request][event.choice].append(event)
    return grouped


def to_results(requests: Sequence[Request], events: Iterable[Event]) -> list[Result]:
    return [
        Result(
            prompt_token_ids=request.prompt,
            prompt_logprobs=request.prompt_logprobs,
            cached_tokens=request.cached_tokens,
            choices=[Choice(**_join(events)) for events in choices],
        )
        for request, choices in by_choice(requests, events).items()
    ]


def to_delta(event: Event) -> Delta:
    return Delta(**_join([event]))


def has_logprobs(events: Sequence[Event]) -> bool:
    """They were asked for, and none failed."""
    return events[0].request.params.top_logprobs is not None and all(
        event.logprob is not None or event.token_id is None for event in events
    )


def _join(events: list[Event]) -> dict[str, Any]:
    last = events[-1]
    if isinstance(last.error, EngineStoppedError):
        raise last.error
    return {
        "index": last.choice,
        "text": "".join(event.text for event in events),
        "token_ids": [event.token_id for event in events if event.token_id is not None],
        "logprobs": [e.logprob for e in events if e.logprob] if has_logprobs(events) else None,
        "finish_reason": last.finish_reason,
        "stop_reason": last.stop_reason,
        "error": last.error and str(last.error),
    }
