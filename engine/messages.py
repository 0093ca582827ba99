"""The messages between a front end and the engine.

They are plain data that can be pickled, and requests are keyed by id. Neither side changes a
message once it has been sent.
"""

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..sampling.constraints import GrammarSource, ReplyStructure
from ..sampling.params import CONFIGURABLE, ResolvedParams, SamplingParams, resolve
from ..sampling.rows import PreparedParams, Vocabulary
from .results import FinishReason, TokenLogprob

RequestId = int
_next_request_id = itertools.count().__next__


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineRequest:
    """A checked prompt and its options. It has `params.n` choices."""

    id: RequestId = field(default_factory=_next_request_id)
    prompt: list[int]
    prepared: PreparedParams
    max_tokens: int
    structure: ReplyStructure = field(default_factory=ReplyStructure)
    grammar: GrammarSource | None = None  # the answer to `CompileGrammar`, if it is constrained
    keep_marker_tokens: bool = False  # the text keeps special tokens that a reply parser needs
    arrived: float = field(default_factory=time.monotonic)

    @property
    def params(self) -> ResolvedParams:
        return self.prepared.params


@dataclass(slots=True)
class OutputToken:
    id: int
    # The text that may be shown now. It lags while a character or a stop string is unfinished.
    text: str = ""
    piece: bytes = b""  # the token's own bytes; empty if it is hidden
    offset: int = 0  # where those start in the choice's text, in characters
    logprob: TokenLogprob | None = None
    drafted: bool = False  # it was a draft, which the sampler then drew


class PrefillOutput(NamedTuple):
    cached_tokens: int
    prompt_logprobs: list[TokenLogprob | None] | None


@dataclass(slots=True)
class EngineOutput:
    """New tokens of one choice. A choice's last output has a finish reason, and may have none."""

    request_id: RequestId
    choice: int
    tokens: list[OutputToken]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    final_text: str = ""  # text that was held back for a stop string which never came
    error: Exception | None = None  # set if the finish reason is "error"
    prefill: PrefillOutput | None = None  # comes with the request's first output
    request_finished: bool = False  # this is the last output of any of the request's choices


@dataclass(frozen=True)
class CompileGrammar:
    """Checks and compiles a constraint. The answer is a `GrammarSource` for the request."""

    constraint: Mapping[str, Any]
    structure: ReplyStructure = field(default_factory=ReplyStructure)


@dataclass(frozen=True)
class Stop:
    """Fails all requests, now and later, with `reason`."""

    reason: str


Call = CompileGrammar | Stop


@dataclass(frozen=True)
class SamplingDefaults:
    """The operator's sampling defaults, and where each came from."""

    params: SamplingParams = field(default_factory=SamplingParams)
    sources: Mapping[str, str] = field(default_factory=dict)  # for values that are not built in
    max_new_tokens: int | None = None  # a cap on every request
    end_token_ids: frozenset[int] = frozenset()  # from the generation config that was read

    def describe(self) -> dict[str, dict[str, Any]]:
        values = vars(resolve(self.params)) | {"max_new_tokens": self.max_new_tokens}
        return {
            key: {"value": values[key], "source": self.sources.get(key, "built-in")}
            for key in (*CONFIGURABLE, "max_new_tokens", "logprobs_mode")
        }


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What a front end must know to prepare requests. It is fixed once the engine has started."""

    vocabulary: Vocabulary
    max_model_len: int
    max_num_seqs: int
    defaults: SamplingDefaults
