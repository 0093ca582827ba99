"""Adds a drawn token to its generation, and decides whether that ends it."""

from ...sampling.errors import InvalidRequestError
from ...sampling.ops.sampler import Failure
from ..errors import GenerationError
from ..request import Event, Generation
from ..tokenizer.tokenizer import Tokenizer


def accept_token(generation: Generation, token: int, tokenizer: Tokenizer | None) -> Event:
    """The order of stops: end token, stop id or string, length, repetition."""
    request, text, guide = generation.request, generation.text, generation.guide
    if (
        generation.ends_by_token_or_length
        and len(generation.tokens) + 1 < generation.max_length
        and tokenizer is not None
        and (piece := tokenizer.ordinary_pieces.get(token)) is not None
        and token not in request.recipe.end_ids
        and token not in request.recipe.stop_ids
    ):  # most tokens: what follows would come to the same, at twice the cost
        generation.tokens.append(token)
        offset = text.length
        return Event(request, generation.choice, token, text.add(piece)[0], piece, offset)
    params, recipe = request.params, request.recipe
    if request.max_tokens == 0:
        return Event(request, generation.choice, finish_reason="length")
    if token == Failure.NO_TOKEN_LEFT and guide and guide.complete:  # not even an end token
        return Event(request, generation.choice, text=text.flush(), finish_reason="stop")
    if token < 0:
        raise _explain(Failure(token), generation)
    generation.tokens.append(token)
    length = generation.output_length
    event = Event(request, generation.choice, token, offset=text.length)

    # The sampler holds stop tokens back under min_tokens; here that is left to do for strings.
    may_stop = length > params.min_tokens
    is_stop_token = token in recipe.end_ids or (
        token in recipe.stop_ids and (guide is None or (guide.complete and may_stop))
    )
    if guide and not is_stop_token:
        guide.advance(token)
    shows_stop_token = params.include_stop_str_in_output and guide is None
    if tokenizer is not None and (shows_stop_token or not is_stop_token):
        piece, may_stop = tokenizer.piece(token), may_stop and not is_stop_token
        needed = guide is not None or (request.shows_markers and token in tokenizer.marker_ids)
        if needed or not (params.skip_special_tokens and token in tokenizer.special_ids):
            event.piece = piece
            event.text, event.stop_reason = text.add(piece, may_stop=may_stop)
        elif may_stop and piece.decode() in params.stop:  # hidden, but named as a stop
            event.stop_reason = piece.decode()

    repeats = generation.detector is not None and generation.detector.add(token)
    if is_stop_token and token not in recipe.end_ids:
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


def _explain(failure: Failure, generation: Generation) -> Exception:
    where = f"output token {generation.output_length + 1}"
    if failure == Failure.NON_FINITE_LOGITS:
        return GenerationError(f"the model produced non-finite logits (NaN or infinity) at {where}")
    fields = generation.request.recipe.restrictions() or ["prompt"]
    message = f"no token is left to draw at {where}: all are ruled out by {', '.join(fields)}"
    return InvalidRequestError(fields[0], message)
