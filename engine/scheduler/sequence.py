"""The engine's records of a request. All that the device holds can be rebuilt from them."""

from ...sampling.grammar.compiler import Grammar
from ...sampling.grammar.matcher import GrammarMatcher
from ...sampling.repetition import RepetitionDetector
from ...sampling.rows import PreparedParams
from ..adapter import NO_ADAPTER, Adapter
from ..messages import EngineRequest, logprob_bytes
from ..results import WeightVersion
from ..tokenizer.detokenizer import IncrementalDetokenizer
from .slots import ALWAYS, NO_TOKEN, STOP_IDS, Column, Record
from .snapshots import StateEntries


class Request:
    """What the `n` sequences of one request share. Only the engine's thread touches it."""

    __slots__ = (
        *("id", "prefill_reported", "prompt", "arrived", "prepared", "params", "max_tokens"),
        *("keep_marker_tokens", "grammar", "adapter", "group_key", "cached_tokens"),
        "prompt_logprobs",
    )

    def __init__(
        self, message: EngineRequest, grammar: Grammar | None = None, adapter: Adapter | None = None
    ) -> None:
        self.id, self.prompt, self.arrived = message.id, message.prompt, message.arrived
        self.prepared, self.params = message.prepared, message.params
        self.max_tokens, self.keep_marker_tokens = message.max_tokens, message.keep_marker_tokens
        assert (grammar is not None) == bool(self.params.structured_outputs)
        self.grammar, self.adapter = grammar, adapter
        self.group_key = self.id if message.group is None else message.group, self.params.priority
        # These two are complete before the request's first token is sent, and go out with it.
        self.cached_tokens = 0
        self.prompt_logprobs = None if self.params.prompt_logprobs is None else bytearray()
        self.prefill_reported = False


class Sequence(Record):
    """One choice of a request. It is the unit that the scheduler admits and preempts."""

    __slots__ = (
        *("request", "choice", "weight_version", "matcher", "detokenizer", "detector", "tokens"),
        *("pending_prompt_logprobs", "slot", "adapter_slot", "pages", "state", "is_long"),
        *("page_hashes", "num_cached_pages", "admissions", "passes", "false_starts", "finished"),
    )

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
        # The prompt and then the output. The list is the request's own until admission copies it.
        self.tokens = request.prompt
        stop_ids = _stop_ids(request.prepared)
        self.row = [0] * Column.count + (stop_ids or [NO_TOKEN] * STOP_IDS)
        # A request that only scores its prompt samples one token too, and discards it.
        self.max_length = len(request.prompt) + max(1, request.max_tokens)
        self.guided = self.matcher is not None
        self.examined_until = (
            ALWAYS
            if self.matcher or self.detector or stop_ids is None
            else len(request.prompt) + max(1, params.min_tokens * bool(params.stop))
        )
        self.logprob_bytes = logprob_bytes(params.top_logprobs)  # it becomes 0 if they fail
        # Positions that await prompt logprobs. Only choice 0 has any, and the others start after
        # its prefill.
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
        self.passes = 0  # by others, while it waited for room in the cache
        self.false_starts = 0  # times it was preempted in mid-prefill
        self.finished = False

    def restart_prompt_logprobs(self) -> None:
        """Scores the prompt afresh, unless its logprobs have been sent. It must not be running."""
        request = self.request
        is_scored = self.choice == 0 and request.prompt_logprobs is not None
        if is_scored and not request.prefill_reported:
            request.prompt_logprobs = bytearray()
            self.pending_prompt_logprobs = range(1, len(request.prompt))

    @property
    def tokens_to_prefill(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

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


def _stop_ids(prepared: PreparedParams) -> list[int] | None:
    """The tokens that may end a sequence, padded for its row. None if they are too many."""
    if (spare := STOP_IDS - len(prepared.end_ids) - len(prepared.stop_ids)) < 0:
        return None
    return [*prepared.end_ids, *prepared.stop_ids, *[NO_TOKEN] * spare]
