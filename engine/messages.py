"""The messages between a front end and the engine.

They are plain data that can be pickled, and requests are keyed by id. Neither side changes a
message once it has been sent.
"""

import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from ..sampling.checks import OneOf, check_integer, check_text
from ..sampling.constraints import GrammarSource, ReplyStructure
from ..sampling.errors import invalid, refuse
from ..sampling.params import CONFIGURABLE, ResolvedParams, SamplingParams, resolve
from ..sampling.rows import PreparedParams, Vocabulary
from .results import FinishReason, WeightVersion
from .settings import TEXT

RequestId = int
# What becomes of earlier requests: they finish first, end with the finish reason "abort", or stop
# where they are, to be computed again when the engine goes on.
PauseMode = Literal["wait", "abort", "keep"]
_MODES = OneOf(get_args(PauseMode))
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
    lora: str | None = None  # the name of a loaded adapter
    # Requests that were submitted together share their slots. This is the id of the first.
    group: RequestId | None = None
    arrived: float = field(default_factory=time.monotonic)

    def with_lora(self, name: str | None) -> "EngineRequest":
        return self if name is None else replace(self, lora=name)

    @property
    def params(self) -> ResolvedParams:
        return self.prepared.params


def logprob_bytes(alternatives: int | None) -> int:
    """A token's logprobs travel packed, in words of 32 bits.

    Its own comes first, and then each alternative's id and logprob, best first.
    """
    return 0 if alternatives is None else 4 + 8 * alternatives


class PrefillOutput(NamedTuple):
    cached_tokens: int
    prompt_logprobs: bytes | None  # packed, for each token but the first


class Ending(NamedTuple):
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    error: Exception | None = None  # set if the finish reason is "error"


class EngineOutput(NamedTuple):
    """One token of one choice. A choice's last output has an ending, and may have no token."""

    request_id: RequestId
    choice: int
    token_id: int | None = None
    # The text that may be shown now. It lags while a character or a stop string is unfinished.
    text: str = ""
    piece: bytes = b""  # the token's own bytes; empty if it is hidden
    offset: int = 0  # where those start in the choice's text, in characters
    packed_logprobs: bytes = b""
    drafted: bool = False  # it was a draft, which the sampler then drew
    weight_version: WeightVersion = 0  # of the weights that made the choice's latest token
    prefill: PrefillOutput | None = None  # comes with the request's first output
    ending: Ending | None = None


# It takes all fields as one tuple, and is twice as quick as the constructor.
to_output: Callable[[tuple[Any, ...]], EngineOutput] = partial(tuple.__new__, EngineOutput)


@dataclass(frozen=True)
class CompileGrammar:
    """Checks and compiles a constraint. The answer is a `GrammarSource` for the request."""

    constraint: Mapping[str, Any]
    structure: ReplyStructure = field(default_factory=ReplyStructure)


@dataclass(frozen=True)
class Stop:
    """Fails all requests, now and later, with `reason`."""

    reason: str


@dataclass(frozen=True)
class AbortRequests:
    """Ends these requests, or all, with the finish reason "abort". The answer is their number."""

    request_ids: Sequence[RequestId] | None = None


@dataclass(frozen=True)
class UpdateWeights:
    """Replaces the model's weights. The answer is their version."""

    source: Any  # a checkpoint's path, or a mapping from transformers' names to arrays
    mode: PauseMode = "wait"
    version: WeightVersion | None = None

    def __post_init__(self) -> None:
        _MODES.check("mode", self.mode)
        if isinstance(source := self.source, Mapping):
            source = dict(source)
        elif not (isinstance(source, str | os.PathLike) and (source := os.fspath(source))):
            raise refuse("source", "a path, or a mapping from names to arrays", source)
        object.__setattr__(self, "source", source)
        if not isinstance(self.version, str | None):
            object.__setattr__(self, "version", check_integer("version", self.version, 0))


@dataclass(frozen=True)
class Pause:
    """Runs no step until `Resume`. Later requests queue."""

    mode: PauseMode = "wait"


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class Sleep:
    """Frees the cache, and at level 2 the weights too. Later requests are refused."""

    level: int = 1
    mode: PauseMode = "wait"

    def __post_init__(self) -> None:
        check_integer("level", self.level, 1, 2)
        _MODES.check("mode", self.mode)


@dataclass(frozen=True)
class WakeUp:
    pass


@dataclass(frozen=True)
class ResetPrefixCache:
    pass


@dataclass(frozen=True)
class LoadLora:
    name: str
    path: Any
    replace: bool = False  # the name may be loaded already

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", TEXT.check("path", self.path))
        for name in "name", "path":
            if not check_text(name, getattr(self, name)):
                raise invalid(name, " is empty")


@dataclass(frozen=True)
class UnloadLora:
    name: str

    def __post_init__(self) -> None:
        check_text("name", self.name)


# These take effect between steps, in their order among themselves and among the requests. One
# that must download files takes its place when it has them.
Operation = (
    UpdateWeights | Pause | Resume | Sleep | WakeUp | ResetPrefixCache | LoadLora | UnloadLora
)
Call = CompileGrammar | Stop | AbortRequests | Operation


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
    max_num_seqs: int  # of all replicas together
    defaults: SamplingDefaults
