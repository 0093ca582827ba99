"""Appends a sampled token to its sequence, and decides whether that ends the sequence."""

from ...sampling.ops.sampler import Failure
from ..errors import GenerationError
from ..messages import EngineOutput, OutputToken
from ..scheduler.sequence import Sequence
from ..tokenizer.tokenizer import Tokenizer


def append_token(sequence: Sequence, token: int, tokenizer: Tokenizer | None) -> EngineOutput:
    """Stops are checked in this order: end token, stop id or string, length, repetition."""
    request, text, matcher = sequence.request, sequence.detokenizer, sequence.matcher
    params, prepared = request.params, request.prepared
    if (
        sequence.ends_by_token_or_length
        and len(sequence.tokens) + 1 < sequence.max_length
        and tokenizer is not None
        and (piece := tokenizer.ordinary_pieces.get(token)) is not None
        and token not in prepared.end_ids
        and token not in prepared.stop_ids
    ):  # Fast path for a token that cannot end the sequence. The rest costs twice as much.
        sequence.tokens.append(token)
        offset = text.length
        new = OutputToken(token, text.add(piece)[0], piece, offset)
        return EngineOutput(request.id, sequence.choice, [new])
    if request.max_tokens == 0:
        return EngineOutput(request.id, sequence.choice, [], "length")
    if token == Failure.NO_TOKEN_LEFT and matcher and matcher.complete:  # end tokens are banned
        return EngineOutput(request.id, sequence.choice, [], "stop", final_text=text.flush())
    if token < 0:
        raise _explain(Failure(token), sequence)
    sequence.tokens.append(token)
    length = sequence.output_length
    new = OutputToken(token, offset=text.length)
    output = EngineOutput(request.id, sequence.choice, [new])

    # Under min_tokens the sampler masks stop tokens, but stop strings must be ignored here.
    may_stop = length > params.min_tokens
    is_stop_token = token in prepared.end_ids or (
        token in prepared.stop_ids and (matcher is None or (matcher.complete and may_stop))
    )
    if matcher and not is_stop_token:
        matcher.advance(token)
    shows_stop_token = params.include_stop_str_in_output and matcher is None
    if tokenizer is not None and (shows_stop_token or not is_stop_token):
        piece, may_stop = tokenizer.piece(token), may_stop and not is_stop_token
        needed = matcher is not None or (
            request.keep_marker_tokens and token in tokenizer.marker_ids
        )
        if needed or not (params.skip_special_tokens and token in tokenizer.special_ids):
            new.piece = piece
            new.text, output.stop_reason = text.add(piece, may_stop=may_stop)
        elif may_stop and piece.decode() in params.stop:  # a stop string names this hidden token
            output.stop_reason = piece.decode()

    repeats = sequence.detector is not None and sequence.detector.add(token)
    if is_stop_token and token not in prepared.end_ids:
        output.stop_reason = token
    if is_stop_token or output.stop_reason is not None:
        output.finish_reason = "stop"
    elif length >= request.max_tokens:
        output.finish_reason = "length"
    elif repeats and length >= params.min_tokens:
        output.finish_reason, output.stop_reason = "repetition", "repetition_detected"
    if output.finish_reason:
        output.final_text = text.flush()
    return output


def _explain(failure: Failure, sequence: Sequence) -> Exception:
    where = f" at output token {sequence.output_length + 1}"
    if failure == Failure.NON_FINITE_LOGITS:
        return GenerationError(f"the model produced non-finite logits (NaN or infinity){where}")
    return sequence.request.prepared.no_token_left(where)
