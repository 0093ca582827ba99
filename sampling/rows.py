"""Turns options into the arrays that the sampler reads. Runs on the host."""

import copy
import hashlib
import logging
import reprlib
import secrets
import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import bitmask
from .defaults import ResolvedParams, resolve
from .errors import InvalidRequestError, check_token_ids
from .ops.blocks import padded_size
from .ops.state import BadWords, Logprobs, Rows, SamplerState, VocabSize
from .params import BAN, MAX_BAD_WORD_TOKENS, MAX_BIAS_ENTRIES, SamplingParams

logger = logging.getLogger(__name__)

Encode = Callable[[str], Sequence[int]]

GREEDY_BELOW = 1e-5
# Far past where a penalty changes any ranking, and near enough to 1 that logits stay finite.
PENALTY_LIMIT = 1e20


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the model's logits
    usable: int  # the ids below this are known to the tokenizer
    end_ids: frozenset[int] = frozenset()
    encode: Encode | None = None


class PreparedParams:
    """A request's options, checked against a vocabulary. It can rebuild a row at any point."""

    def __init__(self, params: ResolvedParams, vocabulary: Vocabulary) -> None:
        self.params = params
        self.vocabulary = vocabulary
        self.seed = secrets.randbits(63) if params.seed is None else params.seed
        stop_ids = check_token_ids("stop_token_ids", params.stop_token_ids, vocabulary.usable)
        self.stop_ids = frozenset(stop_ids)
        # A grammar permits end tokens only once it is complete, and then they count regardless.
        guided = bool(params.structured_outputs)
        self.end_ids = vocabulary.end_ids if guided or not params.ignore_eos else frozenset()
        # Under a grammar a stop id may be a part of the text, so its guide holds those back.
        self._held_back = self.end_ids if guided else self.end_ids | self.stop_ids
        self._allowed = range(vocabulary.usable)
        if params.allowed_token_ids is not None:
            self._allowed = check_token_ids(
                "allowed_token_ids", params.allowed_token_ids, vocabulary.usable
            )
        # Long lists are packed now, on the caller's thread and not the engine's.
        is_long = len(params.allowed_token_ids or ()) + len(self.stop_ids) > 100
        self._masks = self._pack_masks() if is_long else None
        self._bad_words = _encode_bad_words(params.bad_words, vocabulary)
        self._bias = {t: b for t, b in params.logit_bias.items() if 0 <= t < vocabulary.usable}
        if ignored := [token for token in params.logit_bias if token not in self._bias]:
            logger.warning(
                "logit_bias: ignoring ids outside the vocabulary: %s", reprlib.repr(ignored)
            )

    def for_another_prompt(self) -> "PreparedParams":
        """The same options, not checked again. Without a seed, it draws its own."""
        other = copy.copy(self)
        if self.params.seed is None:
            other.seed = secrets.randbits(63)
        return other

    @property
    def uses_counts(self) -> bool:
        p = self.params
        return (p.repetition_penalty, p.frequency_penalty, p.presence_penalty) != (1, 0, 0)

    def restrictions(self) -> list[str]:
        """The options in use that rule tokens out."""
        used = {
            "structured_outputs": self.params.structured_outputs,
            "allowed_token_ids": self.params.allowed_token_ids,
            "logit_bias": BAN in self._bias.values(),
            "bad_words": self._bad_words,
            "min_tokens": self.params.min_tokens,
        }
        return [name for name, value in used.items() if value]

    def check_first_token(self) -> None:
        """Refuse options that leave nothing to draw from the start, whatever the logits."""
        banned = {token for token, amount in self._bias.items() if amount == BAN}
        banned.update(word[0] for word in self._bad_words if len(word) == 1)
        if self.params.min_tokens:
            banned |= self._held_back
        if all(token in banned for token in self._allowed):
            fields = self.restrictions()
            message = f"no token is left to draw: all are ruled out by {', '.join(fields)}"
            raise InvalidRequestError(fields[0], message)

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


def _encode_bad_words(words: Sequence[str], vocabulary: Vocabulary) -> list[tuple[int, ...]]:
    """Each word as it is spelt at the start of a text and after a space."""
    if not words:
        return []
    if vocabulary.encode is None:
        raise InvalidRequestError("bad_words", "bad_words needs a tokenizer, and there is none")
    bare = [word.lstrip(" ") for word in words if not word.isspace()]
    spellings = {*words, *bare, *(" " + word for word in bare)}
    encoded = {
        check_token_ids("bad_words", vocabulary.encode(s), vocabulary.size) for s in spellings
    }
    if (total := sum(map(len, encoded))) > MAX_BAD_WORD_TOKENS:
        raise InvalidRequestError(
            "bad_words",
            f"bad_words come to {total:,} tokens, with and without a leading space; "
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


def stack_rows(rows: Sequence[Rows], vocab_size: int) -> SamplerState:
    tables = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    counts = jnp.zeros((len(rows), padded_size(vocab_size)), jnp.int32)
    return SamplerState(jax.device_put(tables), counts, VocabSize(vocab_size))


# These shape the loop around the sampler, or its text. Accepting them here would drop them.
_LOOP_OPTIONS = (
    "max_tokens",
    "stop",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "prompt_logprobs",
    "structured_outputs",
    "repetition_detection",
    "cache_salt",
)


def make_state(
    params: Sequence[SamplingParams | None],
    prompts: Sequence[Sequence[int]],
    vocab_size: int,
    *,
    end_token_ids: Collection[int] = (),
    encode: Encode | None = None,
) -> SamplerState:
    """The state that `sample` needs for a batch: one row for each params and prompt.

    `end_token_ids` are held back under `min_tokens`. `encode` turns `bad_words` into token ids.
    """
    if len(params) != len(prompts) or not params:
        message = f"got {len(params)} params for {len(prompts)} prompts; give one for each row"
        raise InvalidRequestError("params", message)
    end_ids = frozenset(check_token_ids("end_token_ids", end_token_ids, vocab_size))
    vocabulary = Vocabulary(vocab_size, vocab_size, end_ids, encode)
    rows = []
    for given, prompt in zip(params, prompts, strict=True):
        options = given or SamplingParams()
        if (options.n or 1) > 1:
            raise InvalidRequestError("n", "n is not a sampler option; add a row for each choice")
        for name in _LOOP_OPTIONS:
            if getattr(options, name) is not None:
                raise InvalidRequestError(
                    name, f"{name} is not a sampler option; apply it in your loop"
                )
        ids = check_token_ids("prompts", prompt, vocab_size)
        rows.append(PreparedParams(resolve(options), vocabulary).row(ids))
    return stack_rows(rows, vocab_size)
