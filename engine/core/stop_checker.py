"""Decides whether a sampled token ends its sequence.

Stops are checked in this order: end token, stop id or string, length, repetition.
"""

import numpy as np

from ...sampling.ops.sampler import Failure
from ..errors import GenerationError
from ..messages import Ending
from ..scheduler.sequence import Sequence
from ..scheduler.slots import Rows
from ..tokenizer.tokenizer import Tokenizer


class StopChecker:
    """Most tokens only add their text. `screen` finds the others, which the rest examine."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        special = sorted(tokenizer.special_ids) if tokenizer else []
        self._is_special = np.zeros(max(special, default=0) + 2, bool)
        self._is_special[special] = True

    def screen(self, tokens: np.ndarray, lengths: np.ndarray, rows: Rows) -> np.ndarray:
        """Marks the tokens to examine. `lengths` are their sequences', once they have joined."""
        return (
            (tokens < 0)
            | (lengths >= rows.max_length)
            | (lengths <= rows.examined_until)
            | (rows.stop_ids == tokens).any(axis=0)
            | self._is_special.take(tokens, mode="clip")
        )

    def ending_instead(self, sequence: Sequence, token: int) -> Ending | None:
        """How the sequence ends, if the token is not to join it. It raises for a failure."""
        matcher = sequence.matcher
        if sequence.request.max_tokens == 0:
            return Ending("length")
        if token == Failure.NO_TOKEN_LEFT and matcher and matcher.complete:  # end tokens are banned
            return Ending("stop")
        if token < 0:
            raise _explain(Failure(token), sequence)
        return None

    def examine(self, sequence: Sequence, token: int) -> tuple[bytes, bool, Ending | None]:
        """Shows the grammar a token that is about to join its sequence.

        Returns its bytes in the text, whether they may complete a stop string, and its own stop.
        """
        request, matcher, tokenizer = sequence.request, sequence.matcher, self._tokenizer
        params, prepared, ending = request.params, request.prepared, None
        # Under min_tokens the sampler masks stop tokens, but stop strings must be ignored here.
        may_stop = sequence.output_length >= params.min_tokens
        if token in prepared.end_ids:
            ending = Ending("stop")
        elif token in prepared.stop_ids and (matcher is None or (matcher.complete and may_stop)):
            ending = Ending("stop", token)
        elif matcher:
            matcher.advance(token)
        shows_stop_token = params.include_stop_str_in_output and matcher is None
        if tokenizer is None or (ending and not shows_stop_token):
            return b"", False, ending
        piece, may_stop = tokenizer.piece(token), may_stop and not ending
        needed = matcher or (request.keep_marker_tokens and token in tokenizer.marker_ids)
        if needed or not (params.skip_special_tokens and token in tokenizer.special_ids):
            return piece, may_stop, ending
        if may_stop and piece.decode() in params.stop:  # a stop string names this hidden token
            ending = Ending("stop", piece.decode())
        return b"", False, ending

    def ending_after(self, sequence: Sequence, stop_string: str | None) -> Ending | None:
        """How the sequence ends, if its last token was no stop itself."""
        request, detector, length = sequence.request, sequence.detector, sequence.output_length
        if stop_string is not None:
            return Ending("stop", stop_string)
        if length >= request.max_tokens:
            return Ending("length")
        if detector and detector.add(sequence.tokens[-1]) and length >= request.params.min_tokens:
            return Ending("repetition", "repetition_detected")
        return None


def _explain(failure: Failure, sequence: Sequence) -> Exception:
    where = f" at output token {sequence.output_length + 1}"
    if failure == Failure.NON_FINITE_LOGITS:
        return GenerationError(f"the model produced non-finite logits (NaN or infinity){where}")
    return sequence.request.prepared.no_token_left(where)
