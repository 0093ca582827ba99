"""Adds a drawn token to its generation, and decides whether that ends it."""

from ...sampling.ops.sampler import Failure
from ..errors import GenerationError
from ..scheduler.sequence import Event, Sequence
from ..tokenizer.tokenizer import Tokenizer


def accept_token(sequence: Sequence, token: int, tokenizer: Tokenizer | None) -> Event:
    """The order of stops: end token, stop id or string, length, repetition."""
    request, text, matcher = sequence.request, sequence.text, sequence.matcher
    if (
        sequence.ends_by_token_or_length
        and len(sequence.tokens) + 1 < sequence.max_length
        and tokenizer is not None
        and (piece := tokenizer.ordinary_pieces.get(token)) is not None
        and token not in request.prepared.end_ids
        and token not in request.prepared.stop_ids
    ):  # most tokens: what follows would come to the same, at twice the cost
        sequence.tokens.append(token)
        offset = text.length
        return Event(request, sequence.choice, token, text.add(piece)[0], piece, offset)
    params, prepared = request.params, request.prepared
    if request.max_tokens == 0:
        return Event(request, sequence.choice, finish_reason="length")
    if token == Failure.NO_TOKEN_LEFT and matcher and matcher.complete:  # not even an end token
        return Event(request, sequence.choice, text=text.flush(), finish_reason="stop")
    if token < 0:
        raise _explain(Failure(token), sequence)
    sequence.tokens.append(token)
    length = sequence.output_length
    event = Event(request, sequence.choice, token, offset=text.length)

    # The sampler holds stop tokens back under min_tokens; here that is left to do for strings.
    may_stop = length > params.min_tokens
    is_stop_token = token in prepared.end_ids or (
        token in prepared.stop_ids and (matcher is None or (matcher.complete and may_stop))
    )
    if matcher and not is_stop_token:
        matcher.advance(token)
    shows_stop_token = params.include_stop_str_in_output and matcher is None
    if tokenizer is not None and (shows_stop_token or not is_stop_token):
        piece, may_stop = tokenizer.piece(token), may_stop and not is_stop_token
        needed = matcher is not None or (request.shows_markers and token in tokenizer.marker_ids)
        if needed or not (params.skip_special_tokens and token in tokenizer.special_ids):
            event.piece = piece
            event.text, event.stop_reason = text.add(piece, may_stop=may_stop)
        elif may_stop and piece.decode() in params.stop:  # hidden, but named as a stop
            event.stop_reason = piece.decode()

    repeats = sequence.detector is not None and sequence.detector.add(token)
    if is_stop_token and token not in prepared.end_ids:
        event.stop_reason = token
    if is_stop_token or event.stop_reason is not None:
        event.finish_reason = "stop"
    elif length >= request.max_tokens:
        event.finish_reason = "length"
    elif repeats and length >= params.min_tokens:
        event.finish_reason, event.stop_reason = "repetition", "repetition_detected"
    if event.finish_reason:
        event.text += text.flush()
    return event


def _explain(failure: Failure, sequence: Sequence) -> Exception:
    where = f"output token {sequence.output_length + 1}"
    if failure == Failure.NON_FINITE_LOGITS:
        return GenerationError(f"the model produced non-finite logits (NaN or infinity) at {where}")
    return sequence.request.prepared.no_token_left(f" at {where}")
