"""The reply of /generate."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ....engine.events import Event, RequestState, by_choice, has_logprobs
from ....engine.results import TokenLogprob
from ...http.encoding import lean_list
from ...http.errors import ApiError, error_body
from ...http.event_log import EventLog
from ...http.responses import DONE, LOGPROB_FLOOR, data_frame
from .body import GenerateBody


class GenerateWriter:
    """A flat chunk holds what is new. A nested one holds all so far, as SGLang's clients expect."""

    def __init__(self, wire: GenerateBody, requests: Sequence[RequestState]) -> None:
        self._wire = wire
        self._is_list = wire.prompts()[2] or requests[0].params.n > 1
        self._so_far: defaultdict[int, list[Event]] = defaultdict(list)
        self._id, self._rids = uuid.uuid4().hex, wire.rids()

    def body(self, log: EventLog) -> Any:
        results = (self._result(each, each, scores_prompt=True) for each in log.choices())
        return lean_list(results, at_once=1) if self._is_list else next(results)

    def frames(self, events: list[Event]) -> Iterator[bytes]:
        for request, choices in by_choice(
            [*dict.fromkeys(e.request for e in events)], events
        ).items():
            for new in filter(None, choices):
                so_far = self._so_far[request.first_choice + new[0].choice]
                nested = self._wire.is_nested
                # Sending the prompt's logprobs in every chunk would make the reply quadratic.
                scores_prompt = not so_far or (nested and new[-1].finish_reason is not None)
                so_far += new
                yield data_frame(self._result(so_far if nested else new, so_far, scores_prompt))

    def closing_frames(self) -> list[bytes]:
        return [DONE]

    def error_frames(self, error: ApiError) -> list[bytes]:
        return [data_frame(error_body(error)), DONE]

    def _result(
        self, shown: list[Event], so_far: list[Event], scores_prompt: bool
    ) -> dict[str, Any]:
        last = shown[-1]
        request, index = last.request, last.request.first_choice + last.choice
        count = len(so_far) - (last.token_id is None)  # only a last event can lack a token
        rids = self._rids[request.index] if self._rids else [f"{self._id}-{index}"]
        meta = {
            "id": rids[last.choice % len(rids)],
            "prompt_tokens": len(request.prompt),
            "completion_tokens": count,
            "cached_tokens": request.cached_tokens,
            "finish_reason": self._finish_reason(last, count),
            "weight_version": last.weight_version,
        }
        if self._wire.return_logprob:
            scored = [own for event in shown if (own := event.logprob)]
            meta |= self._logprobs("output", scored if has_logprobs(shown) else None, [])
        if scores_prompt and (start := self._wire.scores_prompt_from) is not None:
            scored = request.read_prompt_logprobs()
            meta |= self._logprobs("input", scored and scored[start:], request.prompt)
        return {
            "text": "".join(event.text for event in shown),
            "output_ids": [event.token_id for event in shown if event.token_id is not None],
            "meta_info": meta,
            **({"index": index} if self._is_list else {}),
        }

    def _finish_reason(self, last: Event, count: int) -> dict[str, Any] | None:
        if last.finish_reason is None:
            return None
        reason: dict[str, Any] = {"type": last.finish_reason}
        if self._wire.is_nested and last.finish_reason == "length":
            reason["length"] = count
        elif self._wire.is_nested and last.finish_reason == "stop":
            reason["matched"] = last.token_id if last.stop_reason is None else last.stop_reason
        return reason

    def _logprobs(
        self, side: str, scored: Sequence[TokenLogprob | None] | None, prompt: list[int]
    ) -> dict[str, Any]:
        """The fields are null if the logprobs failed. A prompt's first token has none."""

        def entry(token: int, logprob: float | None) -> list[Any]:
            value = logprob if logprob is None else max(logprob, LOGPROB_FLOOR)
            return [value, token, None] if self._wire.is_nested else [value, token]

        own = scored and lean_list(
            entry(s.token_id, s.logprob) if s else entry(prompt[0], None) for s in scored
        )
        fields: dict[str, Any] = {f"{side}_token_logprobs": own}
        if self._wire.top_logprobs_num:
            top = scored and lean_list(
                s and [entry(*item) for item in s.top.items()] for s in scored
            )
            fields[f"{side}_top_logprobs"] = top
        return fields
