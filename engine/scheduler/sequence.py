"""The engine's records of a request. All that the device holds can be rebuilt from them."""

from ...sampling.grammar.compiler import Grammar
from ...sampling.grammar.matcher import GrammarMatcher
from ...sampling.repetition import RepetitionDetector
from ..adapter import NO_ADAPTER, Adapter
from ..messages import EngineRequest
from ..results import TokenLogprob, WeightVersion
from ..tokenizer.detokenizer import IncrementalDetokenizer
from .snapshots import StateEntries


class Request:
    """What the `n` sequences of one request share. Only the engine's thread touches it."""

    def __init__(
        self, message: EngineRequest, grammar: Grammar | None = None, adapter: Adapter | None = None
    ) -> None:
        self.id, self.prompt, self.arrived = message.id, message.prompt, message.arrived
        self.prepared, self.params = message.prepared, message.params
        self.max_tokens, self.keep_marker_tokens = message.max_tokens, message.keep_marker_tokens
        assert (grammar is not None) == bool(self.params.structured_outputs)
        self.grammar, self.adapter = grammar, adapter
        # These two are complete before the request's first token is sent, and go out with it.
        self.cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprob | None] | None = (
            None if self.params.prompt_logprobs is None else [None]
        )
        self.prefill_reported = False


class Sequence:
    """One choice of a request. It is the unit that the scheduler admits and preempts."""

    def __init__(self, request: Request, choice: int, weight_version: WeightVersion = 0) -> None:
        self.request = request
        self.choice = choice
        self.weight_version = weight_version  # that of its latest token
        params = request.params
        self.matcher = request.grammar and GrammarMatcher(request.grammar, request.prepared)
        self.detokenizer = IncrementalDetokenizer(
            params.stop,
            include_stop=params.include_stop_str_in_output,
            may_end_at=self.matcher and self.matcher.may_end_at,
        )
        detection = params.repetition_detection
        self.detector = (
            RepetitionDetector(**detection) if detection.get("max_pattern_size") else None
        )
        self.ends_by_token_or_length = not (self.matcher or params.stop or self.detector)
        # The prompt and then the output. The list is the request's own until admission copies it.
        self.tokens = request.prompt
        # A request that only scores its prompt samples one token too, and discards it.
        self.max_length = len(request.prompt) + max(1, request.max_tokens)
        # The most tokens that a step which is still on the device may add: one, and its drafts.
        self.in_flight = 0
        # Tokens whose keys and values have been dispatched, if all drafts in flight are accepted.
        self.num_computed_tokens = 0
        self.decoding = False  # it has been sampled since its admission, so it may have drafts
        # Positions that await prompt logprobs. Only choice 0 has any: it is admitted first and
        # preempted last.
        scores_prompt = choice == 0 and params.prompt_logprobs is not None
        self.pending_prompt_logprobs = range(1, len(request.prompt) if scores_prompt else 1)
        self.slot: int | None = None
        self.adapter_slot = NO_ADAPTER
        # One list for each page table. The reserved page stands in for those that left a window.
        self.pages: list[list[int]] = []
        self.state: StateEntries | None = None  # while it runs, in a model with recurrent layers
        self.is_long = False  # it is beyond LongRoPE's switch, so all its tokens rotate otherwise
        self.page_hashes: list[bytes] = []  # for the full pages of `tokens`, computed on demand
        self.num_cached_pages = 0  # leading pages that have been offered to the prefix cache
        self.admissions = 0
        self.mask_was_late = False  # its last hidden state is kept on the device, to sample from
        self.finished = False
        self.top_logprobs = params.top_logprobs  # becomes None if its logprobs fail
        self.last_token_time: float | None = None

    def restart_prompt_logprobs(self) -> None:
        """Scores the prompt afresh, unless its logprobs have been sent. It must not be running."""
        request = self.request
        if self.choice == 0 and request.prompt_logprobs and not request.prefill_reported:
            request.prompt_logprobs = [None]
            self.pending_prompt_logprobs = range(1, len(request.prompt))

    @property
    def waits_for_mask(self) -> bool:
        return self.mask_was_late and self.matcher is not None and self.matcher.mask is None

    @property
    def drafts_in_flight(self) -> int:
        return max(self.in_flight - 1, 0)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)
