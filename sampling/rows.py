"""Turns a request's options into the arrays that the sampler reads. Runs on the host."""

import copy
import hashlib
import logging
import reprlib
import secrets
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from . import bitmask
from .checks import check_token_ids
from .errors import FieldPath, InvalidRequestError, invalid
from .params import (
    BAN,
    MAX_BAD_WORD_TOKENS,
    MAX_BIAS_ENTRIES,
    ResolvedParams,
)
from .shapes import Array, Float, Int, UInt

logger = logging.getLogger(__name__)

Encode = Callable[[str], Sequence[int]]

GREEDY_BELOW = 1e-5
# A repetition penalty is clamped to this factor, which changes no ranking and keeps logits finite.
PENALTY_LIMIT = 1e20


class Logprobs(IntEnum):
    NONE = 0
    RAW = 1
    PROCESSED = 2


class BadWords(NamedTuple):
    """Every bad word's tokens, end to end, with the state of a shift-and matcher over them."""

    size: Int[Array, "rows"]
    tokens: Int[Array, "rows limit"]
    is_first: Int[Array, "rows limit"]
    is_last: Int[Array, "rows limit"]
    armed: Int[Array, "rows limit"]  # the output ends with all of this word's earlier tokens


class Rows(NamedTuple):
    """The sampler's inputs for each request, but for its token counts. All elements have 32 bits.

    Options are data and never shapes, so no mix of requests compiles a new program.
    """

    position: Int[Array, "rows"]  # of the next token, counting the prompt
    key: UInt[Array, "rows 2"]
    temperature: Float[Array, "rows"]  # 0 is greedy
    top_k: Int[Array, "rows"]  # 0 is off
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    repetition_penalty: Float[Array, "rows"]
    frequency_penalty: Float[Array, "rows"]
    presence_penalty: Float[Array, "rows"]
    prompt_mask: Int[Array, "rows words"]
    bias_size: Int[Array, "rows"]
    bias_ids: Int[Array, "rows limit"]
    bias_values: Float[Array, "rows limit"]
    allowed_mask: Int[Array, "rows words"]
    stop_mask: Int[Array, "rows words"]
    first_stop_position: Int[Array, "rows"]  # the prompt's length plus min_tokens
    bad_words: BadWords
    logprobs: Int[Array, "rows"]  # a `Logprobs`


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the width of the model's logits
    usable: int  # the ids below this are known to the tokenizer
    end_ids: frozenset[int] = frozenset()


class PreparedParams:
    """A request's options, checked against the vocabulary and tokenised. It is plain data.

    It can build the request's sampler row at any point of the output, as preemption needs.
    """

    def __init__(
        self, params: ResolvedParams, vocabulary: Vocabulary, encode: Encode | None = None
    ) -> None:
        self.params = params
        self.vocabulary = vocabulary
        self.seed = secrets.randbits(63) if params.seed is None else params.seed
        stop_ids = check_token_ids("stop_token_ids", params.stop_token_ids, vocabulary.usable)
        self.stop_ids = frozenset(stop_ids)
        # A grammar permits end tokens only once it is complete, and then they count regardless.
        guided = bool(params.structured_outputs)
        self.end_ids = vocabulary.end_ids if guided or not params.ignore_eos else frozenset()
        # Under a grammar a stop id may be a part of the text, so its matcher masks those.
        self._held_back = self.end_ids if guided else self.end_ids | self.stop_ids
        self._allowed = range(vocabulary.usable)
        if params.allowed_token_ids is not None:
            self._allowed = check_token_ids(
                "allowed_token_ids", params.allowed_token_ids, vocabulary.usable
            )
        # Long lists are packed now, on the caller's thread and not the engine's.
        is_long = len(params.allowed_token_ids or ()) + len(self.stop_ids) > 100
        self._masks = self._pack_masks() if is_long else None
        self._bad_words = _encode_bad_words(params.bad_words, vocabulary.size, encode)
        self._bias = {t: b for t, b in params.logit_bias.items() if 0 <= t < vocabulary.usable}
        if ignored := [token for token in params.logit_bias if token not in self._bias]:
            logger.warning(
                "logit_bias: ignoring ids outside the vocabulary: %s", reprlib.repr(ignored)
            )

    def for_another_prompt(self) -> "PreparedParams":
        """A copy for another prompt, with a random seed of its own if the options set none."""
        return self.with_default_seed(secrets.randbits(63))

    def with_default_seed(self, seed: int) -> "PreparedParams":
        """A copy that draws from `seed`, unless the options set their own."""
        other = copy.copy(self)
        if self.params.seed is None:
            other.seed = seed
        return other

    @property
    def uses_counts(self) -> bool:
        p = self.params
        return (p.repetition_penalty, p.frequency_penalty, p.presence_penalty) != (1, 0, 0)

    def no_token_left(self, where: str = "") -> InvalidRequestError:
        """The error for a step with every token masked. It names the options that mask tokens."""
        used = {
            "structured_outputs": self.params.structured_outputs,
            "allowed_token_ids": self.params.allowed_token_ids,
            "logit_bias": BAN in self._bias.values(),
            "bad_words": self._bad_words,
            "min_tokens": self.params.min_tokens,
        }
        first, *others = [name for name, value in used.items() if value] or ["prompt"]
        lead = f"no token is left to draw{where}: all are ruled out by "
        return InvalidRequestError(first, (lead, FieldPath(first), *(f", {o}" for o in others)))

    def check_first_token(self) -> None:
        """Refuse options that leave nothing to draw from the start, whatever the logits."""
        banned = {token for token, amount in self._bias.items() if amount == BAN}
        banned.update(word[0] for word in self._bad_words if len(word) == 1)
        if self.params.min_tokens:
            banned |= self._held_back
        if all(token in banned for token in self._allowed):
            raise self.no_token_left()

    def _pack_masks(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.vocabulary.size
        return bitmask.pack(self._allowed, size), bitmask.pack(self._held_back, size)

    def row(self, prompt: Sequence[int], output: Sequence[int] = (), choice: int = 0) -> Rows:
        """The row of a request that has produced `output` so far, as NumPy leaves."""
        p, size = self.params, self.vocabulary.size
        key = hashlib.sha256(struct.pack("<qq", self.seed, choice)).digest()[:8]
        bias = [-np.inf if amount == BAN else amount for amount in self._bias.values()]
        logprobs = Logprobs.RAW if p.logprobs_mode == "raw_logprobs" else Logprobs.PROCESSED
        allowed_mask, stop_mask = self._masks or self._pack_masks()
        leaves: dict[str, Any] = {
            "position": np.int32(len(prompt) + len(output)),
            "key": np.frombuffer(key, "<u4"),
            "temperature": np.float32(0 if p.temperature < GREEDY_BELOW else p.temperature),
            "top_k": np.int32(p.top_k if 0 < p.top_k < size else 0),
            "top_p": np.float32(p.top_p),
            "min_p": np.float32(p.min_p),
            "repetition_penalty": np.float32(
                min(max(p.repetition_penalty, 1 / PENALTY_LIMIT), PENALTY_LIMIT)
            ),
            "frequency_penalty": np.float32(p.frequency_penalty),
            "presence_penalty": np.float32(p.presence_penalty),
            "prompt_mask": bitmask.pack(prompt if p.repetition_penalty != 1 else (), size),
            "bias_size": np.int32(len(bias)),
            "bias_ids": _padded(list(self._bias), MAX_BIAS_ENTRIES, np.int32),
            "bias_values": _padded(bias, MAX_BIAS_ENTRIES, np.float32),
            "allowed_mask": allowed_mask,
            "stop_mask": stop_mask,
            "first_stop_position": np.int32(min(len(prompt) + p.min_tokens, 2**31 - 1)),
            "bad_words": _bad_word_row(self._bad_words, output),
            "logprobs": np.int32(Logprobs.NONE if p.top_logprobs is None else logprobs),
        }
        return Rows(**leaves)


def _padded(values: Sequence[float], size: int, dtype: type) -> Any:
    array = np.zeros(size, dtype)
    array[: len(values)] = values
    return array


def _encode_bad_words(
    words: Sequence[str], vocab_size: int, encode: Encode | None
) -> list[tuple[int, ...]]:
    """Tokenises each word twice: as at the start of a text, and as after a space."""
    if not words:
        return []
    if encode is None:
        raise invalid("bad_words", " needs a tokenizer, and there is none")
    bare = [word.lstrip(" ") for word in words if not word.isspace()]
    spellings = {*words, *bare, *(" " + word for word in bare)}
    encoded = {check_token_ids("bad_words", encode(s), vocab_size) for s in spellings}
    if (total := sum(map(len, encoded))) > MAX_BAD_WORD_TOKENS:
        raise invalid(
            "bad_words",
            f" come to {total:,} tokens, with and without a leading space; "
            f"the limit is {MAX_BAD_WORD_TOKENS:,}",
        )
    return sorted(tokens for tokens in encoded if tokens)


def _bad_word_row(words: list[tuple[int, ...]], output: Sequence[int]) -> BadWords:
    places = [(word, i) for word in words for i in range(len(word))]
    columns = (
        [word[i] for word, i in places],
        [i == 0 for _, i in places],
        [i == len(word) - 1 for word, i in places],
        [i == 0 or tuple(output[-i:]) == word[:i] for word, i in places],
    )
    size: Any = np.int32(len(places))
    return BadWords(size, *(_padded(c, MAX_BAD_WORD_TOKENS, np.int32) for c in columns))
