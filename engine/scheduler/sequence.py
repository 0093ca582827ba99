"""The records of a request. They are the truth: all that the device holds is rebuilt from them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...sampling.grammar.compiler import Grammar
from ...sampling.grammar.matcher import GrammarMatcher
from ...sampling.grammar.spec import ReplyStructure
from ...sampling.params import ResolvedParams
from ...sampling.repetition import RepetitionDetector
from ...sampling.rows import PreparedParams
from ..results import FinishReason, TokenLogprob
from ..tokenizer.detokenizer import IncrementalDetokenizer


@dataclass(eq=False, slots=True)
class Request:
    """A checked prompt and its options, shared by its `n` choices."""

    prompt: list[int]
    prepared: PreparedParams
    max_tokens: int
    grammar: Grammar | None = None
    # A chat route sets these two before the grammar is attached.
    frame: ReplyStructure = field(default_factory=ReplyStructure)
    shows_markers: bool = False
    arrived: float = field(default_factory=time.monotonic)
    # These two are complete before the request's first event is sent.
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprob | None] | None = None

    @property
    def params(self) -> ResolvedParams:
        return self.prepared.params


@dataclass(slots=True)
class Event:
    """One step of one choice. Every protocol, and the Python API, is a view of these."""

    request: Request
    choice: int
    token_id: int | None = None
    text: str = ""  # may lag behind the tokens
    piece: bytes = b""  # what this token adds to the text; nothing, if it is hidden
    offset: int = 0  # where that starts, in characters
    logprob: TokenLogprob | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: Exception | None = None


# Takes all of a step's events for one listener, on any thread. It must not block.
Sink = Callable[[list[Event]], None]


class Sequence:
    """One choice of a request, as the scheduler sees it. Only the engine's thread touches it."""

    def __init__(self, request: Request, choice: int) -> None:
        self.request = request
        self.choice = choice
        params = request.params
        assert (request.grammar is not None) == bool(params.structured_outputs)
        self.matcher = request.grammar and GrammarMatcher(request.grammar, request.prepared)
        self.text = IncrementalDetokenizer(
            params.stop,
            include_stop=params.include_stop_str_in_output,
            may_end_at=self.matcher and self.matcher.may_end_at,
        )
        detection = params.repetition_detection
        self.detector = (
            RepetitionDetector(**detection) if detection.get("max_pattern_size") else None
        )
        self.ends_by_token_or_length = not (self.matcher or params.stop or self.detector)
        # The prompt, then the output. Until it is admitted, this is the request's own list.
        self.tokens = request.prompt
        # Scoring alone draws one token too, and discards it.
        self.max_length = len(request.prompt) + max(1, request.max_tokens)
        self.in_flight = 0  # 1 while a drawn token is still on the device
        self.num_computed_tokens = 0  # tokens whose keys and values have been dispatched
        # The first choice scores the prompt: it is admitted first and preempted last.
        scores_prompt = choice == 0 and params.prompt_logprobs is not None
        self.unscored = range(1, len(request.prompt) if scores_prompt else 1)
        self.slot: int | None = None
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []  # of the full pages in `tokens`, as far as needed yet
        self.published = 0  # leading pages offered to the prefix cache
        self.admissions = 0
        self.missed_draw = False  # its mask came too late for the last step it took part in
        self.finished = False
        self.top_logprobs = params.top_logprobs  # None too once they have failed
        self.last_token_time: float | None = None

    @property
    def paused(self) -> bool:
        return self.missed_draw and self.matcher is not None and self.matcher.mask is None

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)
